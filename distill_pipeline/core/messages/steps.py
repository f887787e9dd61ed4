"""Normalize the steps of a conversation. A step is a reply and its feedback: the results and user turns after it."""

import json
import re
from contextlib import suppress

from distill_pipeline.core.messages.failures import detect_invalid_reply, detect_step_failure, is_failed_result
from distill_pipeline.core.messages.rendering import enforce_role_alternation, merge_adjacent_messages
from distill_pipeline.core.messages.targets import ORPHAN_RESULT, mask_unproven_replies
from distill_pipeline.core.messages.trajectory import ContextGap, Message, Part, Text, ToolCall, ToolResult

# A reply without any of these cannot hold a tool call in a text notation.
_CALL_SYNTAX = re.compile(r"[<{\[(`]|Action")


def normalize_messages(messages: list[Message]) -> list[Message]:
    """Return the messages of a Trajectory: alternating roles, one result per `tool` turn, and the flags of each reply.

    A `tool` message in `messages` may hold any number of results. The replies are modified in place.
    """
    normalized: list[Message] = []
    reply: Message | None = None
    feedback: list[Message] = []
    for message in merge_adjacent_messages(messages):
        if message.role == "assistant":
            normalized += _normalize_step(reply, feedback, normalized)
            normalized.append(reply := message)
            feedback = []
        else:
            feedback.append(message)
    normalized = enforce_role_alternation(normalized + _normalize_step(reply, feedback, normalized))
    mask_unproven_replies(normalized)
    return normalized


def _normalize_step(reply: Message | None, feedback: list[Message], history: list[Message]) -> list[Message]:
    """Set the flags of `reply`, and return its `feedback` with the results first, in the order of the calls."""
    calls = [part for part in reply.parts if type(part) is ToolCall] if reply else []
    if reply and calls and _are_results_in_order(feedback, calls, reply):  # by far the commonest step
        return feedback
    if reply and feedback:
        is_invalid = detect_invalid_reply(feedback)
        reply.is_masked |= is_invalid
        reply.has_failed |= is_invalid or detect_step_failure(feedback)
    results = [part for message in feedback for part in message.parts if type(part) is ToolResult]
    if not (calls or results):
        return feedback

    matches = _match_results(calls, results)
    used = set(map(id, matches))
    if reply and len(results) == 1 < len(calls) and (split := _split_shared_result(results[0], len(calls))):
        matches, used = list(split), {id(results[0])}
        reply.has_failed |= any(result.is_error for result in split)
    has_orphan = any(_is_orphan(result, reply, history) for result in results if id(result) not in used)
    if len({call.id for call in calls} - {""}) < len(calls):
        for index, call in enumerate(calls):
            call.id = f"call_{len(history)}_{index}"
    turns = [
        Message("tool", [ToolResult(call.id, result.text, result.is_error)])
        for call, result in zip(calls, matches, strict=True)
        if result
    ]
    for message in feedback:
        parts: list[Part] = [
            Text(part.text) if type(part) is ToolResult else part for part in message.parts if id(part) not in used
        ]
        if parts:
            turns.append(Message("system" if message.role == "system" else "user", parts))
    if has_orphan and reply:  # the missing call was part of this reply
        reply.parts = [*reply.parts, ContextGap(ORPHAN_RESULT)]
    elif has_orphan:
        turns.append(Message("user", [ContextGap(ORPHAN_RESULT)]))
    return turns


def _are_results_in_order(feedback: list[Message], calls: list[ToolCall], reply: Message) -> bool:
    """Return whether `feedback` is exactly one `tool` turn for each of `calls`. If so, set `reply.has_failed`."""
    if len(feedback) != len(calls) or (len(calls) > 1 and len({call.id for call in calls}) < len(calls)):
        return False
    has_failed = reply.has_failed
    for turn, call in zip(feedback, calls, strict=True):
        result = turn.parts[0] if turn.role == "tool" and len(turn.parts) == 1 else None
        if type(result) is not ToolResult or not result.call_id == call.id != "":
            return False
        has_failed = has_failed or result.is_error
    reply.has_failed = has_failed
    return True


def _is_orphan(result: ToolResult, reply: Message | None, history: list[Message]) -> bool:
    """Return whether the unmatched `result` answers no call. A late or a second result of a call is no orphan."""
    if reply is None:
        return True
    if not reply.tool_calls and _CALL_SYNTAX.search(reply.text):
        return False
    earlier_calls = (call for message in reversed(history) for call in message.tool_calls)
    return not any(result.call_id in (call.id, call.name, "") for call in reply.tool_calls) and not (
        result.call_id and any(call.id == result.call_id for call in earlier_calls)
    )


def _split_shared_result(result: ToolResult, call_count: int) -> list[ToolResult]:
    """Split a `result` without an id that is a JSON array with one item per call, as in LlamaFactory's datasets."""
    with suppress(ValueError, RecursionError):
        if not result.call_id and type(items := json.loads(result.text)) is list and len(items) == call_count:
            texts = [item if type(item) is str else json.dumps(item, ensure_ascii=False) for item in items]
            return [ToolResult("", text, is_failed_result(text)) for text in texts]
    return []


def _match_results(calls: list[ToolCall], results: list[ToolResult]) -> list[ToolResult | None]:
    """Return the result of each call: by id, then by tool name, then in order if either side has no id."""
    matches: list[ToolResult | None] = [None] * len(calls)
    for key in ("id", "name"):
        pending: dict[str, list[int]] = {}
        for index in reversed(range(len(calls))):
            if matches[index] is None:
                pending.setdefault(getattr(calls[index], key), []).append(index)
        unmatched = []
        for result in results:
            if result.call_id and pending.get(result.call_id):
                matches[pending[result.call_id].pop()] = result
            else:
                unmatched.append(result)
        if not (results := unmatched):
            return matches
    # A second result for a call is not the result of another call.
    matched_ids = {match.call_id for match in matches if match}
    has_call_ids = all(call.id for call in calls)
    unassigned = (
        result for result in results if result.call_id not in matched_ids and not (has_call_ids and result.call_id)
    )
    return [match or next(unassigned, None) for match in matches]
