"""Whole conversations with native tool calls, in the shape that chat templates take."""

import json
from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.parsing import read_content, read_reply
from distill_pipeline.core.messages.rendering import Turn, to_turns, truncate_after_last_reply
from distill_pipeline.core.messages.trajectory import Message, ToolCall, ToolResult, Trajectory
from distill_pipeline.dataset.configs.config import DatasetConfig, Row, SelectedRun


def _build_rows(selected: SelectedRun) -> Iterator[Row]:
    return (row for run in selected.run.conversations for row in _build_row(run))


def _build_row(run: Trajectory) -> Iterator[Row]:
    """Yield no row unless `run` has tool calls, and each call before the last turn has its result."""
    if not any(type(part) is ToolCall for message in run.messages for part in message.parts):
        return
    messages = truncate_after_last_reply(run.messages, must_be_target=True)
    objects: list[dict[str, Any]] = []
    pending_calls: list[ToolCall] = []
    has_calls = False
    for message in messages:
        fields: dict[str, Any] = {"role": message.role, "content": message.text}
        if message.role == "tool":
            call = pending_calls.pop()
            fields |= {"tool_call_id": call.id, "name": call.name}
        elif pending_calls:
            return
        elif message.role == "assistant":
            if reasoning := message.reasoning:
                fields["reasoning_content"] = reasoning
            if calls := message.tool_calls:
                pending_calls, has_calls = calls[::-1], True
                fields["tool_calls"] = [
                    {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                    for call in calls
                ]
        objects.append(fields)
    if has_calls:
        is_target = [message.is_target for message in messages]
        yield {"messages": objects, "is_target": is_target, "tools": run.tools, "source_line": run.origin.line}


def to_native_message(fields: dict[str, Any]) -> Message:
    """Convert a published turn back to a Message."""
    if fields["role"] == "assistant":
        return read_reply(fields)
    if fields["role"] == "tool":
        return Message("tool", [ToolResult(fields["tool_call_id"], fields["content"])])
    return Message(fields["role"], read_content(fields["content"]))


def encode_tool_arguments(turn: dict[str, Any]) -> dict[str, Any]:
    """Return `turn` with the arguments of its tool calls as JSON text, as on the wire."""
    calls = []
    for call in turn.get("tool_calls", []):
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return turn | {"tool_calls": calls} if calls else turn


def _render_conversations(row: Row) -> list[list[Turn]]:
    return [to_turns(list(map(to_native_message, row["messages"])), row["tools"])]


CONFIG = DatasetConfig(
    "tools",
    "one passed run with native tool calls",
    {"messages": "objects", "is_target": "flags", "tools": "objects"},
    ("kept",),
    _build_rows,
    _render_conversations,
    same_text_as="sft",
)
