"""Reduce a solved run to the turns that are shown as an example."""

from distill_pipeline.core.messages.rendering import (
    merge_adjacent_messages,
    remove_reasoning,
    to_turn,
    truncate_after_last_reply,
)
from distill_pipeline.core.messages.trajectory import Message, Text, ToolResult, Trajectory
from distill_pipeline.core.text import to_json

MAX_FEEDBACK_CHARS = 600  # of a tool result or a later user turn; the rest is cut
MAX_EXAMPLE_CHARS = 6000  # a longer example is not shown
_CUT_MARK = " [...]"
# Providers reject a tool call without a result, and an agent's last call has none.
_LAST_RESULT = "Done."


def render_example(trajectory: Trajectory, prompt: str, is_smolagents: bool) -> list[Message]:
    """Return the user turn with the task's `prompt`, then each target reply with its feedback.

    Return [] if they exceed MAX_EXAMPLE_CHARS.
    """
    messages = truncate_after_last_reply(remove_reasoning(trajectory).messages, must_be_target=True)
    if not messages:
        return []
    start = next(index for index, message in enumerate(messages) if message.is_target or message.has_failed)
    # The turns before `start` may hold the agent's own examples, or a plan.
    user_turns = [message for message in messages[:start] if message.role == "user"]
    turns = [turn for turn in user_turns if prompt.strip() in turn.text][-1:] or user_turns[:1]
    is_shown = False
    for message in messages[start:]:
        if message.role == "assistant":
            is_shown = message.is_target
        if is_shown:
            turns.append(message if message.role == "assistant" else _truncate_feedback(message))
    if is_smolagents:
        turns = _to_text_history(turns)
    else:
        turns += [Message("tool", [ToolResult(call.id, _LAST_RESULT)]) for call in turns[-1].tool_calls]
    return turns if sum(len(to_turn(turn)["content"]) for turn in turns) <= MAX_EXAMPLE_CHARS else []


def serialize_replies(turns: list[Message]) -> bytes:
    """Return a value that is equal for examples in which the model wrote the same, whatever the ids of its calls."""
    return to_json([to_turn(turn)["content"].split() for turn in turns if turn.role == "assistant"])


def _truncate_feedback(message: Message) -> Message:
    if len(text := message.text) <= MAX_FEEDBACK_CHARS:
        return message
    text, first = text[:MAX_FEEDBACK_CHARS] + _CUT_MARK, message.parts[0]
    return Message(message.role, [ToolResult(first.call_id, text) if type(first) is ToolResult else Text(text)])


def _to_text_history(turns: list[Message]) -> list[Message]:
    """smolagents sends its history as text, with the results of one step under one header in a user turn.

    A native call is shown in `<tool_call>` tags, since smolagents cannot parse an imitation of its own notation.
    """
    history = []
    for index, turn in enumerate(turns):
        header = "Observation:\n" if turn.role == "tool" != turns[index - 1].role else ""
        history.append(Message("user" if turn.role == "tool" else turn.role, [Text(header + to_turn(turn)["content"])]))
    return merge_adjacent_messages(history)
