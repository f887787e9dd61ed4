"""Convert the messages that pydantic-ai serializes, as `all_messages_json` does, to chat messages."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.gaps import build_gap, find_unknown_field
from distill_pipeline.core.messages.trajectory import ContextGap

_KNOWN_FIELDS = frozenset({"parts", "instructions", "failed_attempts", "history_digest", "workspace_ref"})
_PART_FIELDS = frozenset({"content", "args", "tool_name", "citations", "retry"})
_RETRY_SUFFIX = "\n\nFix the errors and try again."  # appended by pydantic-ai when it sends a retry prompt


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and "parts" in value and value.get("kind") in ("request", "response")


def to_chat_messages(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield chat messages. Every request repeats its `instructions`, which become one system message."""
    instructions = messages[0].get("instructions")
    if instructions:
        yield {"role": "system", "content": instructions}
    for message in messages:
        if not is_message(message):
            yield {"role": "user", "content": [build_gap("message kind", message.get("kind"))]}
            continue
        role = "assistant" if message["kind"] == "response" else "user"
        if gap := find_unknown_field(message, _KNOWN_FIELDS):
            yield {"role": role, "content": [gap]}
        if message.get("instructions") not in (None, instructions):
            yield {"role": role, "content": [ContextGap("instructions that changed within the conversation")]}
        finish_reason = message.get("finish_reason") if message.get("state") in (None, "complete") else message["state"]
        for part in message["parts"]:
            yield {"role": role, "finish_reason": finish_reason} | _convert_part(part)
            if gap := find_unknown_field(part, _PART_FIELDS):
                yield {"role": role, "content": [gap]}


def _convert_part(part: dict[str, Any]) -> dict[str, Any]:
    content, call_id = part.get("content"), part.get("tool_call_id")
    match part.get("part_kind"):
        case "system-prompt":
            return {"role": "system", "content": content}
        case "user-prompt" | "text":
            return {"content": content}
        case "thinking":
            return {"content": [{"type": "thinking", "thinking": content}]}
        case "file":
            return {"content": [{"type": "file"}]}
        case "tool-call" | "builtin-tool-call":
            return {"tool_calls": [{"id": call_id, "name": part["tool_name"], "arguments": part.get("args")}]}
        case "tool-return" | "builtin-tool-return":
            is_error = part.get("outcome") not in (None, "success") or None
            return {"role": "tool", "tool_call_id": call_id, "content": content, "is_error": is_error}
        case "retry-prompt" if part.get("tool_name"):
            return {"role": "tool", "tool_call_id": call_id, "content": f"{content}{_RETRY_SUFFIX}", "is_error": True}
        case "retry-prompt":
            return {"content": f"Validation feedback:\n{content}{_RETRY_SUFFIX}"}
        case kind:
            return {"content": [build_gap("part kind", kind)]}
