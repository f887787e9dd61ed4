"""The text that smolagents writes into a conversation, and how to take it out again."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress

from stringzilla import contains

from distill_pipeline.core.images.references import list_trailing_reference_offsets, split_leading_references
from distill_pipeline.core.messages.failures import STEP_ERROR
from distill_pipeline.core.messages.parsing import read_tool_call, read_tool_result
from distill_pipeline.core.messages.trajectory import MEDIA_PREFIX, Message, Text, ToolCall, ToolResult
from distill_pipeline.core.records import RecordedToolResult

# What it tells the model after a reply that it could not parse.
_CODE_PARSE_ERROR = b"Error in code parsing:"
_CALL_PARSE_ERROR = b"Error while parsing tool call from model output"
PLAN_END = "<end_plan>"

_ECHO_START = "Calling tools:\n"
_ECHO = re.compile(r"\n?Calling tools:\n(\[\{'id': .*)\Z", re.DOTALL)
_CALL_NOTE = re.compile(r"(?:\A|\n)(?:Tool call \S+: calling|Called Tool:) '[^'\n]*' with arguments: .*\Z", re.DOTALL)
_WRAPPED_PLAN = re.compile(
    r"(?:I still need to solve the task .*?\n\n)?Here are the facts I know and [^\n]* the task:\n```\n(.*)\n```\s*\Z",
    re.DOTALL,
)
_OBSERVATION = re.compile(r"(?:Call id: \S+\n)?Observation:\n")
_ERROR = re.compile(rf"(?:Call id: \S+\n)?Error:\n.*?{STEP_ERROR}[^\n]*", re.DOTALL)
_LATER_ERROR = re.compile(r"\n(?=Error:\n)")
_APPENDED_ERROR = re.compile(r"\n(?=(?:Call id: \S+\n)?Error:\n)")
_ERROR_AFTER_RESULT = re.compile(r"\n(?=Call id: \S+\nError:\n)")


def has_parse_error(text: bytes) -> bool:
    return contains(text, _CODE_PARSE_ERROR) or contains(text, _CALL_PARSE_ERROR)


def has_framework_text(text: str) -> bool:
    return _ECHO_START in text or "' with arguments: " in text or "Here are the facts I know and " in text


def strip_framework_text(text: str) -> tuple[str, list[ToolCall]]:
    """Return a past turn as the model wrote it: its text, and the native calls that smolagents repeats as text."""
    if plan := _WRAPPED_PLAN.match(text):
        return plan[1], []
    calls: list[ToolCall] = []
    if echo := _ECHO.search(text):
        text = text[: echo.start()]
        with suppress(ValueError, SyntaxError, TypeError, LookupError, MemoryError):  # arguments that are no literals
            calls = list(map(read_tool_call, ast.literal_eval(echo[1].strip())))
    text = _CALL_NOTE.sub("", text)
    if text and calls and calls[0].name == "python_interpreter" and isinstance(calls[0].arguments, str):
        return close_block(text, "</code>"), []
    is_call_in_text = len(calls) == 1 and re.search(rf'"name"\s*:\s*"{re.escape(calls[0].name)}"', text)
    return text, [] if is_call_in_text else calls


def strip_stop_sequence(text: str) -> str:
    """Return the same text for a reply and its repetition, to which smolagents has added the closing tag."""
    if "<code>" in text:
        text = close_block(text, "</code>")
    return text.strip().removesuffix("<end_code>").removesuffix("</code>").strip()


def split_trailing_errors(text: str) -> tuple[str, str]:
    """Split `text` into an observation and the errors of later steps, whose replies the history omits."""
    error = _LATER_ERROR.search(text) if STEP_ERROR in text else None
    return (text[: error.start()], text[error.end() :]) if error else (text, "")


def find_last_error(text: str) -> int:
    """Return the index index which the last of the errors appended to `text` begins, or 0."""
    if (last_end := text.rfind(STEP_ERROR)) < 0:
        return 0
    error = _APPENDED_ERROR.search(text, max(0, text.rfind(STEP_ERROR, 0, last_end)))
    return error.end() if error else 0


def list_error_offsets(text: str) -> list[int]:
    """Return the offsets at which the last failed step in `text` may begin: at its error, or at an image before it."""
    if not (start := find_last_error(text)):
        return []
    return list(filter(None, [start, *list_trailing_reference_offsets(text[: start - 1])]))


def get_appended_error(text: str, previous_text: str) -> str:
    """Return what a failed step added to `previous_text`. The agent may have removed older images from `text`."""
    if not text.startswith(previous_text) and (offsets := list_error_offsets(text)):
        return text[offsets[-1] :]
    return text[len(previous_text) + 1 :]


def close_reply(reply: Message, closing: str) -> None:
    """Apply `close_block` to the text of `reply`, in place."""
    reply.parts = [Text(close_block(part.text, closing)) if type(part) is Text else part for part in reply.parts]


def close_block(text: str, closing: str) -> str:
    """The closing tag is a stop sequence, so a reply lacks it or has part of it. Close an open block once."""
    opened = text.rfind(closing.replace("/", "", 1))
    if opened < 0 or text.find(closing, opened) >= 0:
        return text
    if text.endswith(")\n"):  # by far the commonest end of an open block
        return text + closing
    body = text.rstrip()
    if body.endswith("}") and body.lstrip().startswith("{"):  # structured output, whose tag is inside a string
        return text
    start = body.rfind("<")
    if start > opened and closing.startswith(body[start:]):
        text = body[:start]
    return text + closing


def split_observation(reply: Message, text: str, recorded: Mapping[int, RecordedToolResult]) -> list[Message]:
    """smolagents shows one text for all the calls of a step, in the order of their ids. Give each call its own.

    `recorded` has the results by their call's position, where the recorder saw them. Whatever else the text
    holds follows as a user turn.
    """
    if text.startswith(MEDIA_PREFIX) and (split := split_leading_references(text))[0]:
        images, text = split  # those of the whole step, so they belong to no single call
        return [*(split_observation(reply, text, recorded) if text else []), Message("user", [Text(images)])]
    calls = reply.tool_calls
    by_id = sorted(range(len(calls)), key=lambda index: calls[index].id)
    results = [
        read_tool_result(call.id, recorded[index].text, recorded[index].has_raised or None)
        for index, call in enumerate(calls)
        if index in recorded
    ]
    is_recorded = len(results) == len(calls)
    if error := _ERROR.match(text):
        if not is_recorded and len(calls) > 1:  # nothing says which call it is about
            return _build_turns([], text)
        if not is_recorded:
            return _build_turns([ToolResult(calls[0].id, error[0], True)], text[error.end() :])
        raised = [index for index in range(len(calls)) if recorded[index].has_raised]
        for index in raised:
            results[index].text = f"Error:\n{recorded[index].text}"
        if (shown := next((index for index in raised if results[index].text[:200] in error[0]), None)) is None:
            return _build_turns(results, text)
        results[shown].text = error[0]
        return _build_turns(results, text[error.end() :])

    body = text[opening.end() :] if (opening := _OBSERVATION.match(text)) else text
    if is_recorded:
        joint = "\n".join(results[index].text for index in by_id).rstrip("\n")
        if f"{body}\n".startswith(f"{joint}\n"):
            return _build_turns(results, body[len(joint) :])
    body, *rest = _ERROR_AFTER_RESULT.split(body, 1)
    pieces = body.split("\n") if len(calls) > 1 else [body]
    if len(pieces) == len(calls):
        return _build_turns(
            [read_tool_result(call.id, pieces[by_id.index(index)]) for index, call in enumerate(calls)], *rest
        )
    # The results cannot be told apart. They stay one text, and the calls take the order that the model saw.
    reply.parts = [part for part in reply.parts if type(part) is not ToolCall] + [calls[index] for index in by_id]
    return _build_turns([], text)


def _build_turns(results: list[ToolResult], rest: str = "") -> list[Message]:
    turns = [Message("tool", [result]) for result in results]
    return [*turns, Message("user", [Text(rest.lstrip("\n"))])] if rest.strip() else turns
