"""The lines of records.ndjson. Every line has every key, each with one type."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from distill_pipeline.core.messages.parsing import is_complete_finish_reason, read_reply, read_tool_result
from distill_pipeline.core.messages.rendering import merge_adjacent_messages
from distill_pipeline.core.messages.targets import find_first_gap
from distill_pipeline.core.messages.trajectory import ContextGap, Message, Role, Text, ToolCall, ToolResult
from distill_pipeline.core.text import to_json

FORMAT_VERSION = 3

PMC_ID = re.compile(r"PMC\d+", re.IGNORECASE)
# smolagents' own roles, and the roles that a provider receives for them.
PROVIDER_ROLES: dict[str, Role] = {"tool-call": "assistant", "tool-response": "user"}
# The `api` of a call whose history is text that smolagents rendered. Other values name an HTTP API.
SMOLAGENTS_API = "smolagents"
# The `finish_reason` of a stream that ended before its last event.
INTERRUPTED = "interrupted"
# The start of the `extra` of a turn that belongs to a retrieved example. The model saw it, and the agent did not.
EXAMPLE_MARK = '{"is_example":true'

_decode_json = msgspec.json.Decoder().decode


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def get_pmc_id(task_id: str) -> str:
    return task_id if PMC_ID.fullmatch(task_id) else ""


class RecordedMessage(msgspec.Struct, frozen=True, gc=False):
    """One turn. `extra` is empty, or a JSON object with the turn's other Chat Completions fields."""

    role: str
    content: str
    extra: str = ""


class TokenUsage(msgspec.Struct, gc=False):
    input_tokens: int = 0
    output_tokens: int = 0  # includes reasoning tokens
    cached_tokens: int = 0  # the part of input_tokens that was read from the provider's cache
    cache_write_tokens: int = 0  # the part of input_tokens that was written to it


class CallRecord(msgspec.Struct, kw_only=True):
    """One model call. Lists and objects of no fixed shape are JSON text, so that an empty one has a type too."""

    record_type: str = "record"
    format_version: int = FORMAT_VERSION
    run_id: str
    task_id: str
    pmc_id: str
    purpose: str
    call_index: int
    timestamp: str = msgspec.field(default_factory=get_timestamp)
    model_id: str
    api: str = SMOLAGENTS_API
    token_usage: TokenUsage
    cost_usd: float = 0.0  # 0 if the prices are unknown
    finish_reason: str
    is_sample: bool
    stop: str
    tools: str
    tool_calls: str  # of the reply
    reasoning: str = ""  # of the reply
    request: str = "{}"  # the other request parameters, such as the temperature
    response: str = "{}"  # the body that an HTTP client received, from which the call is replayed
    tool_results: str = "[]"  # of the tool calls that smolagents executed since the run's previous line
    user_message: str = (
        ""  # the user's latest turn after the first, which smolagents joins to the observation before it
    )
    # The prompt, then the reply. It is the last key, so that a reader can skip the bytes that a line repeats.
    messages: list[RecordedMessage]


class RecordedToolResult(msgspec.Struct):
    """An item of `tool_results`."""

    call_index: int  # of the line whose reply made the tool call
    position: int  # among that reply's tool calls
    text: str
    has_raised: bool


def to_message(role: str, content: str, extra: str = "") -> Message:
    """Convert the fields of a stored message. This is the inverse of `to_recorded_message`."""
    fields = _decode_json(extra) if extra else {}
    if role == "tool":
        message = Message("tool", [read_tool_result(fields.get("tool_call_id"), content, fields.get("is_error"))])
    elif role == "assistant":
        message = read_reply(fields | {"content": content})
    else:
        message = Message(role, [Text(content)])  # type: ignore[arg-type]
    return _apply_flags(message, fields)


def _apply_flags(message: Message, fields: dict[str, Any]) -> Message:
    message.is_masked = fields.get("weight") == 0
    if cause := fields.get("context_gap"):
        message.parts.append(ContextGap(str(cause)))
    return message


def to_reply(content: str, extra: str, reasoning: str, tool_calls: str, finish_reason: str | None) -> Message:
    """Convert a line's last message, together with the top-level keys that describe it."""
    reply = read_reply({"content": content, "reasoning": reasoning, "tool_calls": _decode_json(tool_calls)})
    reply.is_cut_off = not is_complete_finish_reason(finish_reason)
    return _apply_flags(reply, _decode_json(extra)) if extra else reply


def to_recorded_message(message: Message) -> RecordedMessage:
    """Convert `message` for storage. A `tool` message must hold one ToolResult."""
    if len(message.parts) == 1 and type(part := message.parts[0]) is Text and not message.is_masked:
        return RecordedMessage(message.role, part.text)
    fields: dict[str, Any] = {}
    if message.role == "assistant":
        fields = {"reasoning_content": message.reasoning, "tool_calls": to_chat_tool_calls(message.tool_calls)}
        fields = {name: value for name, value in fields.items() if value} | ({"weight": 0} if message.is_masked else {})
    elif message.role == "tool" and isinstance(result := message.parts[0], ToolResult):
        fields = {"tool_call_id": result.call_id, "is_error": result.is_error}
    if cause := find_first_gap([message])[1]:
        fields["context_gap"] = cause
    return RecordedMessage(message.role, message.text, to_json(fields).decode() if fields else "")


def to_example_message(message: Message) -> RecordedMessage:
    """Convert `message` as `to_recorded_message` does, and add EXAMPLE_MARK."""
    recorded = to_recorded_message(message)
    other_fields = f",{recorded.extra[1:]}" if recorded.extra else "}"
    return msgspec.structs.replace(recorded, extra=EXAMPLE_MARK + other_fields)


def is_example(message: RecordedMessage) -> bool:
    return message.extra.startswith(EXAMPLE_MARK)


def remove_examples(record: CallRecord) -> CallRecord:
    """Return `record` with the prompt that the agent sent."""
    messages = [message for message in record.messages if not is_example(message)]
    return record if len(messages) == len(record.messages) else msgspec.structs.replace(record, messages=messages)


def to_chat_tool_calls(calls: Iterable[ToolCall]) -> list[dict[str, Any]]:
    """Return `calls` in the shape of the Chat Completions API, in which `arguments` is JSON text."""
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _to_text(call.arguments)}}
        for call in calls
    ]


def _to_text(arguments: dict[str, Any] | str) -> str:
    return arguments if isinstance(arguments, str) else msgspec.json.format(to_json(arguments), indent=0).decode()


def to_provider_messages(roles_and_texts: Iterable[tuple[Any, str]]) -> list[Message]:
    """Map smolagents' roles and merge adjacent messages of one role, as smolagents does before sending."""
    return merge_adjacent_messages(
        Message(PROVIDER_ROLES.get(role, role), [Text(text)]) for role, text in roles_and_texts
    )
