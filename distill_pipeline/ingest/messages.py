"""Convert a list of chat messages to a Trajectory, without the text that smolagents adds to replies."""

from collections.abc import Sequence
from typing import Any

from distill_pipeline.core.messages.apis.bodies import read_messages
from distill_pipeline.core.messages.parsing import (
    read_content,
)
from distill_pipeline.core.messages.rendering import merge_adjacent_messages
from distill_pipeline.core.messages.steps import normalize_messages
from distill_pipeline.core.messages.trajectory import Message, ModelCall, Text, ToolSchema, Trajectory
from distill_pipeline.ingest import smolagents


def read_conversation(raw_messages: list[Any], tools: list[ToolSchema], preamble: Sequence[Any] = ()) -> Trajectory:
    """Build the trajectory of `raw_messages`, after the chat messages `preamble` from other fields of the record."""
    messages = read_messages(list(preamble)) + read_messages(raw_messages)
    reply_texts = [
        part.text for message in messages if message.role == "assistant" for part in message.parts if type(part) is Text
    ]
    if not smolagents.has_framework_text("\n".join(reply_texts)):
        return Trajectory(messages=normalize_messages(messages), tools=tools)
    sent = merge_adjacent_messages(messages)
    cleaned, replies = _remove_framework_text(sent)
    calls = [ModelCall(sent, index, reply, tools, 0) for index, reply in replies.items()]
    return Trajectory(messages=normalize_messages(cleaned), tools=tools, explicit_calls=calls)


def _remove_framework_text(sent: list[Message]) -> tuple[list[Message], dict[int, Message]]:
    """Return the conversation as the model wrote it, and its replies by their index in `sent`."""
    cleaned: list[Message] = []
    replies: dict[int, Message] = {}
    for index, message in enumerate(sent):
        if message.role == "assistant":
            text, calls = smolagents.strip_framework_text(message.text)
            parts = [part for part in message.parts if type(part) is not Text] + read_content(text)
            parts += [] if message.tool_calls else calls
            reply = Message("assistant", parts, message.is_masked, is_cut_off=message.is_cut_off)
            # With nothing of the model's left, the turn stays as it is, for context.
            replies[index] = Message("assistant", message.parts, is_masked=True) if reply.is_empty else reply
            cleaned.append(replies[index])
        elif message.role == "user" and index - 1 in replies and replies[index - 1].tool_calls and message.text:
            cleaned += smolagents.split_observation(replies[index - 1], message.text, {})
        else:
            cleaned.append(message)
    return cleaned, replies
