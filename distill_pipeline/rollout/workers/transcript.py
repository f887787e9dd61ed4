"""What an HTTP agent did, as its recorded calls show it."""

from typing import Any, NamedTuple

from distill_pipeline.core.images.records import get_recorded_image_ids
from distill_pipeline.core.images.references import to_references
from distill_pipeline.core.messages.failures import detect_step_failure
from distill_pipeline.core.messages.trajectory import Message, ToolResult
from distill_pipeline.core.records import CallRecord, RecordedMessage, to_message, to_reply
from distill_pipeline.rollout.workers.context import ChatMessages
from distill_pipeline.tasks import ToolCall


class Step(NamedTuple):
    """A reply and what followed it, without the ids that differ between equal steps."""

    text: str
    calls: list[tuple[str, Any]]
    results: list[str]
    has_failed: bool


def list_steps(prompt: list[RecordedMessage]) -> list[Step]:
    groups: list[list[Message]] = []
    for recorded in prompt:  # a step that shows another screenshot is no repetition
        content = to_references(recorded.content, get_recorded_image_ids(recorded.extra))
        message = to_message(recorded.role, content, recorded.extra)
        if message.role == "assistant":
            groups.append([message])
        elif groups:
            groups[-1].append(message)
    return [
        Step(
            reply.text,
            [(call.name, call.arguments) for call in reply.tool_calls],
            [result.text for result in results],
            detect_step_failure(results),
        )
        for reply, *results in groups
    ]


def list_tool_calls(records: list[CallRecord]) -> list[ToolCall]:
    """Return the tool calls of every reply, those of sub-agents too. The result is None if no prompt has it."""
    calls: list[ToolCall] = []
    unanswered: dict[str, int] = {}  # by call id, the index in `calls`
    for record in records:
        for message in reversed(record.messages):
            if unanswered and message.role == "tool":
                result = to_message(message.role, message.content, message.extra).parts[0]
                if isinstance(result, ToolResult) and (index := unanswered.pop(result.call_id, None)) is not None:
                    calls[index] = ToolCall(calls[index].name, calls[index].arguments, result.text, result.is_error)
        for call in _to_reply(record).tool_calls:
            unanswered[call.id] = len(calls)
            arguments = call.arguments if isinstance(call.arguments, dict) else {"input": call.arguments}
            calls.append(ToolCall(call.name, arguments, None, False))
    return calls


def build_messages(records: list[CallRecord]) -> ChatMessages:
    """Return the agent's own conversation, and not a side call's, such as one for a title."""
    if not records:
        return []
    record = max(reversed(records), key=lambda record: len(record.messages))
    if record.tools != "[]":  # after a compaction, the latest call with these tools is a short one
        record = next(later for later in reversed(records) if later.tools == record.tools)
    names: dict[str, str] = {}
    return [_to_chat_message(message, names) for message in [*_to_messages(record.messages[:-1]), _to_reply(record)]]


def _to_chat_message(message: Message, tool_names: dict[str, str]) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.text}
    if calls := message.tool_calls:
        tool_names |= {call.id: call.name for call in calls}
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    elif message.role == "tool" and isinstance(result := message.parts[0], ToolResult):
        fields |= {"tool_call_id": result.call_id, "name": tool_names.get(result.call_id, "")}
    return fields


def _to_messages(messages: list[RecordedMessage]) -> list[Message]:
    return [to_message(message.role, message.content, message.extra) for message in messages]


def _to_reply(record: CallRecord) -> Message:
    last = record.messages[-1]
    return to_reply(last.content, last.extra, record.reasoning, record.tool_calls, record.finish_reason)
