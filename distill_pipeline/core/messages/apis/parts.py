"""Convert the message parts of OpenTelemetry, Gemini, Bedrock, Vercel's AI SDK and LlamaFactory to content blocks."""

import json
from typing import Any

from distill_pipeline.core.messages.gaps import find_unknown_field

Block = dict[str, Any]  # in Anthropic's shape, which `parsing.read_content` accepts


_PART_FIELDS = frozenset(
    {"content", "value", "name", "input", "args", "output", "result", "response", "server_tool_call", "toolUse"}
    | {"server_tool_call_response", "functionCall", "function_call", "functionResponse", "function_response"}
    | {"toolResult", "reasoningContent"}
)


def convert_parts(message: dict[str, Any]) -> dict[str, Any]:
    parts = message.get("content") or message.get("parts")
    if type(parts) is not list:
        return message
    blocks: list[Any] = []
    for part in parts:
        blocks.append(block := _to_block(part) if isinstance(part, dict) else part)
        if block is not part and (gap := find_unknown_field(part, _PART_FIELDS)):
            blocks.append(gap)
    if (role := message.get("role") or ("user" if "parts" in message else None)) is None:
        return message
    if role in ("tool", "function"):
        if not any(isinstance(block, dict) and block.get("type") == "tool_result" for block in blocks):
            return message | {"content": blocks}
        role = "user"  # the turn that may hold several results
    return message | {"role": role, "content": blocks}


def _to_block(part: dict[str, Any]) -> Block:
    match part:
        case {"type": "text" | "reasoning" | "thinking" as kind, "content": str(text)}:
            return {"type": kind, "text": text}
        case {"type": "text" | "reasoning" as kind, "value": str(text)}:  # LlamaFactory's typed blocks
            return {"type": kind, "text": text, "loss_weight": part.get("loss_weight")}
        case {"type": "tool_call", "value": str(text)}:
            return json.loads(text) | {"type": "tool_call"}
        case {"type": "text"}:
            return part
        case {"type": "server_tool_call"}:
            return _build_call_block(part.get("id"), part["name"], part.get("server_tool_call")) | {
                "type": "server_tool_use"
            }
        case {"type": "server_tool_call_response"}:
            return _build_result_block(part.get("id"), part.get("server_tool_call_response")) | {
                "type": "server_tool_result"
            }
        case {"type": "tool_call_response"}:
            return _build_result_block(part.get("id"), part.get("response", part.get("result")))
        case {"type": "tool-call"}:
            return _build_call_block(part.get("toolCallId"), part["toolName"], part.get("input", part.get("args")))
        case {"type": "tool-result", "output": {"type": str(kind), "value": value}}:
            return _build_result_block(part.get("toolCallId"), value, kind.startswith("error"))
        case {"type": "tool-result"}:
            return _build_result_block(
                part.get("toolCallId"), part.get("output", part.get("result")), part.get("isError")
            )
        case {"functionCall": dict(call)} | {"function_call": dict(call)}:
            return _build_call_block(call.get("id"), call["name"], call.get("args"))
        case {"functionResponse": dict(result)} | {"function_response": dict(result)}:
            return _build_result_block(result.get("id") or result.get("name"), result.get("response"))
        case {"toolUse": dict(call)}:
            return _build_call_block(call.get("toolUseId"), call["name"], call.get("input"))
        case {"toolResult": dict(result)}:
            pieces = list(map(_add_block_type, result.get("content") or []))
            return _build_result_block(result.get("toolUseId"), pieces, result.get("status") == "error")
        case {"reasoningContent": dict(reasoning)}:
            return {"type": "reasoning", "text": (reasoning.get("reasoningText") or {}).get("text", "")}
    return part


def _add_block_type(piece: dict[str, Any]) -> Block:
    return next(({"type": kind} | piece for kind in ("text", "image") if kind in piece), piece)


def _build_call_block(call_id: Any, name: Any, arguments: Any) -> Block:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _build_result_block(call_id: Any, content: Any, is_error: Any = None) -> Block:
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error or None}
