"""Parse one chat message in the shape of OpenAI, Anthropic, ShareGPT, ms-swift or smolagents."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from distill_pipeline.core.messages.failures import has_failed_status
from distill_pipeline.core.messages.gaps import build_gap, build_gap_message, find_unknown_field
from distill_pipeline.core.messages.parsing import (
    check_nesting,
    is_complete_finish_reason,
    read_content,
    read_reply,
    read_tool_call,
    read_tool_result,
)
from distill_pipeline.core.messages.trajectory import (
    ContextGap,
    Message,
    Part,
    Role,
    Text,
    ToolCall,
    ToolResult,
    ToolSchema,
)
from distill_pipeline.core.records import PROVIDER_ROLES

MISSING_ROLE = "a message without a role"

_FINISH_REASON_KEYS = ("finish_reason", "stop_reason", "finishReason", "stopReason", "done_reason")
_CALL_ROLES = ("function_call", "tool_call")  # their content is the call, as JSON
_ROLES: dict[str, Role] = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "ai", *_CALL_ROLES], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "tool_response", "function_response", "ipython"], "tool"),
    **PROVIDER_ROLES,
}
# A turn is masked when one of these is false or 0.
MASK_KEYS = (
    "weight",
    "loss",
    "loss_mask",
    "trainable",
    "train",
    "training",
    "loss_scale",
    "step_loss_mask",
    "is_target",
    "loss_weight",
)
_PLAIN_KEYS = frozenset({"role", "content", "from", "value", "name", "tool_calls", "tool_call_id", "reasoning_content"})
_KNOWN_KEYS = _PLAIN_KEYS | {
    *("text", "system_prompt", "function_call", "refusal", "error", "reasoning", "reasoning_details", "thinking"),
    *("thinking_blocks", "annotations", "parts", "additional_kwargs", "invalid_tool_calls", "tool_call_chunks"),
    # Copies of the content, and what frameworks keep beside it without sending it
    *("raw", "raw_data", "parsed", "extra", "artifact", "thought", "action", "message_type", "reasoning_items"),
    *("codex_reasoning_items", "codex_message_items", "details", "state", "country", "language"),
}
# Claude Code sends this line in the system prompt. The API removes it, and it changes with each call.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n?")


def read_message(message: Mapping[str, Any]) -> Message:
    """Parse one `message`. An unknown role, or an unknown field that could be context, adds a ContextGap."""
    if "role" not in message and "from" not in message:
        message = {key.strip().lower(): value for key, value in message.items()}
    name: Any = message.get("role") or message.get("from")
    if name not in _ROLES and (name := str(name).strip().lower()) not in _ROLES:
        if name == "none" and "type" not in message:
            return build_gap_message(ContextGap(MISSING_ROLE))
        return build_gap_message(build_gap("item type", message["type"]) if name == "none" else build_gap("role", name))
    role, content = _ROLES[name], message["content"] if "content" in message else message.get("value")
    has_other_keys = not message.keys() <= _PLAIN_KEYS
    if content is None and has_other_keys:
        content = message.get("text") or message.get("system_prompt") or message.get("refusal")
    if role == "assistant":
        parsed = _read_assistant_message(message, content, is_call=name in _CALL_ROLES)
    elif role == "tool":
        parsed = Message(role, [_read_result(message, content)])
    else:
        parsed = Message(role, read_system_content(content) if role == "system" else read_content(content))
    if has_other_keys:
        if role == "assistant":
            parsed.is_masked |= _has_mask(message) or message.get("is_demo") is True
            parsed.is_cut_off = not is_complete_finish_reason(get_finish_reason(message))
        if gap := find_unknown_field(message, _KNOWN_KEYS):
            parsed.parts.append(gap)
    return parsed


def read_system_content(content: Any) -> list[Part]:
    """Parse the `content` of a system prompt, without a billing header."""
    parts = read_content(content)
    if parts and type(first := parts[0]) is Text and (header := _BILLING_HEADER.match(first.text)):
        parts[:1] = read_content(first.text[header.end() :])
    return parts


def get_finish_reason(fields: Any) -> Any:
    """Return the finish reason in the `fields` of a choice, a message or a record, or None.

    An incomplete native reason takes precedence, because LiteLLM and OpenRouter report unknown ones as "stop".
    """
    if not isinstance(fields, Mapping):
        return None
    reason = next(filter(None, map(fields.get, _FINISH_REASON_KEYS)), None)
    if fields.get("status") == "incomplete":
        return reason or "incomplete"
    provider_fields = fields.get("provider_specific_fields")
    native = (provider_fields if isinstance(provider_fields, dict) else fields).get("native_finish_reason")
    if is_complete_finish_reason(reason) and not is_complete_finish_reason(native):
        return native
    return reason or get_finish_reason(fields.get("response_metadata"))


def _read_assistant_message(message: Mapping[str, Any], content: Any, is_call: bool) -> Message:
    if isinstance(content, (dict, int, float)):
        content = json.dumps(content, ensure_ascii=False)
    reply = read_reply(message if content is message.get("content") else {**message, "content": content})
    if is_call:
        _parse_calls_from_text(reply)
    for part in reply.parts:
        if type(part) is ToolCall and type(part.arguments) is dict:
            check_nesting(part.arguments)
    if type(content) is list:
        reply.is_masked = any(type(block) is dict and _has_mask(block) for block in content)
    return reply


def _read_result(message: Mapping[str, Any], content: Any) -> ToolResult:
    is_error = message.get("is_error", message.get("status") == "error" or None)
    if isinstance(error := message.get("error"), str) and error:  # the model sees it instead of the result
        content, is_error = error, True
    elif len(message) > 3 and (has_failed_status(message) or has_failed_status(message.get("extra"))):
        is_error = True
    call_id = message.get("tool_call_id") or (message.get("tool_call_ids") or [None])[0]  # SWE-agent has a list
    return read_tool_result(call_id or message.get("name"), content, is_error)


def read_tools(tools: Any) -> list[ToolSchema]:
    """Convert `tools`, a list of schemas of any API or its JSON text, to OpenAI's function schemas."""
    tools = json.loads(tools) if isinstance(tools, str) and tools.strip() else tools or []
    check_nesting(tools)
    return [
        tool if "function" in tool else {"type": "function", "function": _to_function_schema(tool)} for tool in tools
    ]


def _to_function_schema(tool: Mapping[str, Any]) -> dict[str, Any]:
    names = {"input_schema": "parameters", "inputSchema": "parameters", "parameters_json_schema": "parameters"}
    return {names.get(key, key): value for key, value in tool.items() if key not in ("type", "cache_control")}


def _has_mask(fields: Mapping[str, Any]) -> bool:
    values = (value for key, value in fields.items() if key.lower() in MASK_KEYS)
    return any(str(value).strip().lower() in ("0", "0.0", "false", "no") for value in values)


def _parse_calls_from_text(reply: Message) -> None:
    """Replace the text of `reply` with the calls that it holds as JSON. Any other notation stays text."""
    text = reply.text.strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
    with suppress(ValueError):
        value = json.loads(text)
        calls = value if isinstance(value, list) else [value]
        if calls and all(isinstance(call, dict) and "name" in call.get("function", call) for call in calls):
            reply.parts = [part for part in reply.parts if type(part) is not Text] + list(map(read_tool_call, calls))
