"""Convert the tool definitions of any supported model API to a flat list of function schemas."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec

from distill_pipeline.core.memo import cache_last_call
from distill_pipeline.core.messages.apis.chat import read_tools
from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.messages.apis.responses import qualify_tool_name
from distill_pipeline.core.messages.trajectory import ToolSchema
from distill_pipeline.core.text import to_json

# The call of a custom tool is free text, which rows hold as the argument `input`.
_FREE_TEXT_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@cache_last_call
def read_schemas(tools: Any) -> list[ToolSchema]:
    """Convert `tools`. Equal inputs share one list, which the caller must not modify."""
    return _read_schemas(to_json(tools)) if tools else []


@lru_cache(maxsize=32)
def _read_schemas(tools_json: bytes) -> list[ToolSchema]:
    tools = decode_embedded_json(msgspec.json.decode(tools_json)) or []
    return read_tools(list(_flatten_tools([tools] if isinstance(tools, dict) else tools)))


def _flatten_tools(tools: list[Any]) -> Iterator[dict[str, Any]]:
    for tool in map(decode_embedded_json, tools):
        if not isinstance(tool, dict):
            raise ValueError("the tools are not a JSON list of objects")
        if spec := tool.get("toolSpec"):
            yield spec | {"inputSchema": spec["inputSchema"]["json"]}
        elif declarations := get_first_nonempty(tool, "functionDeclarations", "function_declarations"):
            yield from declarations
        elif tool.get("type") == "namespace":
            for member in _flatten_tools(tool["tools"]):
                yield member | {"name": qualify_tool_name(tool["name"], member["name"])}
        elif tool.get("type") == "custom" and "input_schema" not in tool:
            yield (tool.get("custom") or tool) | {"parameters": _FREE_TEXT_PARAMETERS}
        else:  # a built-in tool has only a type
            yield tool if "function" in tool or "name" in tool else {"name": tool.get("type") or min(tool)}
