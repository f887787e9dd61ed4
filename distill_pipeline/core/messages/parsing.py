"""Parse the content, reasoning and tool calls of a chat message into typed parts."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from distill_pipeline.core.images.collection import read_media
from distill_pipeline.core.messages.failures import is_failed_result
from distill_pipeline.core.messages.gaps import build_gap, find_unknown_field
from distill_pipeline.core.messages.trajectory import Media, Message, Part, Reasoning, Text, ToolCall, ToolResult

# An allowlist, because providers keep adding finish reasons for truncated replies.
_COMPLETE_FINISH_REASONS = frozenset(
    {"", "stop", "end", "end_turn", "endturn", "eos", "eos_token", "stop_sequence", "complete", "completed"}
    | {"tool_calls", "tool_call", "tool_use", "function_call", "tooluse"}
)
MAX_NESTING = 100
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "reasoning_details", "thinking_blocks")
_REASONING_TYPES = frozenset({"thinking", "reasoning", "redacted_thinking", "reasoning_text"})
# A server whose template opens the block itself returns only its end, which then borders on a line break.
_UNOPENED_THINK_END = re.compile(r"\n</think>|</think>[ \t]*\n")
_MEDIA_TYPE = re.compile("image|audio|video|file|document|screenshot|binary|blob|uri|media")
_MEDIA_FIELDS = frozenset(
    {"image", "image_url", "video", "audio", "document", "media_type", "inlineData", "inline_data", "fileData"}
    | {"file_data"}
)
_RESULT_BLOCK_TYPES = ("text", "image", "image_url", "document", "screenshot")
# The fields of text, reasoning, call and result blocks.
_BLOCK_FIELDS = frozenset(
    {"type", "text", "id", "name", "input", "tool_use_id", "content", "is_error", "thinking", "signature", "caller"}
    | {"cache_control", "citations", "annotations", "refusal", "reasoning", "summary", "data", "encrypted_content"}
    | {"arguments", "args", "parameters", "function", "call_id", "parsed", "extras", "internal", "partial_json"}
    | {"reasoning_details"}
)
_decode_json = msgspec.json.Decoder().decode


def is_complete_finish_reason(finish_reason: object) -> bool:
    """Return whether the model itself ended its reply. A `finish_reason` of None counts as complete."""
    return finish_reason is None or str(finish_reason).lower().replace("-", "_") in _COMPLETE_FINISH_REASONS


def read_reply(message: Mapping[str, Any]) -> Message:
    """Parse an assistant `message` into its reasoning, its text and its tool calls, in that order."""
    parts = read_content(message.get("content"))
    if parts and type(first := parts[0]) is Text and "think>" in first.text:
        parts[:1] = split_reasoning(first.text)
    for key in _REASONING_KEYS:  # providers repeat one text under several keys
        if key in message and (reasoning := _extract_reasoning_text(message[key]).strip()):
            if Reasoning(reasoning) not in parts:
                parts.insert(0, Reasoning(reasoning))
            break
    if calls := message.get("tool_calls") or ((call := message.get("function_call")) and [call]):
        known_ids = {part.id for part in parts if type(part) is ToolCall} if parts else ()
        for call in calls:
            call = _decode_json(call) if type(call) is str else call  # verifiers stores each call as JSON text
            if call and call.get("id") not in known_ids:
                parts.append(read_tool_call(call))
    return Message("assistant", parts)


def read_content(content: Any) -> list[Part]:
    """Parse `content` that is a string, None or a list of blocks."""
    if isinstance(content, str):
        return [Text(content)] if content else []
    if isinstance(content, list):
        parts: list[Part] = []
        for block in content:
            if type(part := _read_block(block)) is not Text or part.text:
                parts.append(part)
            if type(block) is dict and not (block.keys() <= _BLOCK_FIELDS or isinstance(part, Media)):
                parts += filter(None, [find_unknown_field(block, _BLOCK_FIELDS)])
        return parts
    if content is not None:
        raise TypeError(f"content must be text or a list of parts, not {type(content).__name__}")
    return []


def get_content_text(content: Any) -> str:
    """Return the text of `content`, with a placeholder for media."""
    if type(content) is str:
        return content
    return Message("user", list(map(_read_block, content)) if type(content) is list else read_content(content)).text


def split_reasoning(text: str) -> list[Part]:
    """Split a leading `<think>` block off `text`. An unclosed block takes all of the text."""
    if (opening := text.lstrip()).startswith("<think>"):
        reasoning, _, rest = opening.removeprefix("<think>").partition("</think>")
    elif (end := _UNOPENED_THINK_END.search(text)) and "<think>" not in text[: end.start()]:
        reasoning, rest = text[: end.start()], text[end.end() :]
    else:
        return [Text(text)]
    return [Reasoning(reasoning.strip()), *read_content(rest.lstrip())]


def read_tool_call(call: Mapping[str, Any]) -> ToolCall:
    """Parse a tool `call` in the shape of any supported API."""
    if custom := call.get("custom"):  # a tool that takes free text
        return ToolCall(str(call.get("id") or ""), str(custom["name"]), {"input": custom.get("input")})
    function = call.get("function") or call
    if isinstance(function, str):  # only the name
        function = {**call, "name": function}
    arguments = None
    for key in ("arguments", "input", "args", "parameters"):
        if key in function:
            arguments = function[key]
            break
    return ToolCall(str(call.get("id") or call.get("call_id") or ""), str(function["name"]), parse_arguments(arguments))


def parse_arguments(arguments: Any) -> dict[str, Any] | str:
    """Return the `arguments` of a call as an object. Anything that is no valid JSON object is returned as text."""
    if isinstance(arguments, str):
        try:
            value = _decode_json(arguments or "{}")
            value = _decode_json(value) if type(value) is str else value  # encoded twice
        except ValueError, RecursionError:
            return arguments
        return value if type(value) is dict else arguments
    if isinstance(arguments, dict):
        return arguments
    return {} if arguments is None else json.dumps(arguments, ensure_ascii=False)


def read_tool_result(call_id: Any, content: Any, is_error: Any = None) -> ToolResult:
    """Parse a tool result. `is_error` is the error flag of the log, or None if it has none."""
    if isinstance(content, str):
        text = content
    elif content is None or (isinstance(content, list) and content and all(map(_is_block, content))):
        text = get_content_text(content)
    else:
        text = json.dumps(content, ensure_ascii=False)
    return ToolResult(str(call_id or ""), text, is_failed_result(text, is_error))


def check_nesting(value: Any, remaining_depth: int = MAX_NESTING) -> None:
    """Raise RecursionError if `value` nests deeper than later stages and chat templates can traverse."""
    if not remaining_depth:
        raise RecursionError
    for item in value.values() if type(value) is dict else value:
        if type(item) is dict or type(item) is list:
            check_nesting(item, remaining_depth - 1)


def _is_block(item: Any) -> bool:
    """Return whether `item` of a tool result is only text or media. Any other result is kept whole, as JSON."""
    if not isinstance(item, dict) or not str(item.get("type")).endswith(_RESULT_BLOCK_TYPES):
        return False
    return len(item) == 2 or "text" not in item or find_unknown_field(item, _BLOCK_FIELDS) is None


def _read_block(block: Any) -> Part:
    if type(block) is not dict:
        if isinstance(block, Media):  # from a converter in `apis`
            return block
        return Text(block) if type(block) is str else build_gap("block type", type(block).__name__)
    kind = block.get("type")
    if kind == "tool_result":
        return read_tool_result(block.get("tool_use_id"), block.get("content"), block.get("is_error"))
    if kind in ("tool_use", "tool_call", "function_call", "toolCall"):
        return read_tool_call(block)
    if kind in _REASONING_TYPES or block.get("thought") is True:
        return Reasoning(_extract_reasoning_text(block).strip())
    if isinstance(text := block.get("refusal" if kind == "refusal" else "text"), str):
        return Text(text)
    if _MEDIA_TYPE.search(str(kind)) or any(map(block.get, _MEDIA_FIELDS)):
        return read_media(block)
    return build_gap("block type", kind or next(iter(block), None))


def _extract_reasoning_text(value: Any) -> str:
    """Return the text of reasoning that is a string, a block or a list of blocks."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(filter(None, map(_extract_reasoning_text, value)))
    if isinstance(value, dict):
        keys = ("thinking", "reasoning", "text", "content", "summary")
        return _extract_reasoning_text(next(filter(None, map(value.get, keys)), ""))
    return ""
