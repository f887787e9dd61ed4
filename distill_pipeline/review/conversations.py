"""Convert a trajectory to the redacted view that is displayed and searched."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from distill_pipeline.core.images.references import find_image_ids, to_placeholders
from distill_pipeline.core.messages.rendering import merge_adjacent_messages
from distill_pipeline.core.messages.trajectory import Message, ToolResult, ToolSchema, Trajectory
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.review.labels import format_value

_OBSERVATION = re.compile(
    r"(?:\s|<\|media\|>)*(Observation:|Call id:|Error:|Execution (logs|result)|<tool_response>)", re.IGNORECASE
)
# What coding agents put before the request: <environment_context>, <system-reminder>, and AGENTS.md in <INSTRUCTIONS>.
_PREAMBLE = re.compile(r"\A(?:\s*(?:# AGENTS\.md [^\n]*\n\s*)?<(\w+[_-][\w-]+|INSTRUCTIONS)>.*?</\1>)+", re.DOTALL)
# Claude Code logs a slash command as tags.
_SLASH_COMMAND = re.compile(r"<command-(?:name|args)>(.*?)</command-", re.DOTALL)
MAX_PREAMBLE_CHARS = 100_000


class ToolCallView(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | str
    result: str | None = None
    is_error: bool = False
    images: list[str] = []  # the ids of those in `result`

    def iter_arguments(self) -> Iterator[tuple[str, str]]:
        """Yield (name, text) for each argument. The name is empty if the model wrote no valid object."""
        if isinstance(self.arguments, str):
            yield "", self.arguments
        else:
            for name, value in self.arguments.items():
                yield from _flatten_argument(name, value)


class TurnView(msgspec.Struct):
    role: str  # or the purpose of a side call, such as "judge"
    text: str
    reasoning: str = ""
    calls: list[ToolCallView] = []
    is_observation: bool = False  # has the user role, but is the output of the previous turn's code
    mask_reason: str = ""  # why an assistant turn is not a target
    images: list[str] = []  # the ids of those in `text`

    def iter_texts(self) -> Iterator[str]:
        yield from (self.reasoning, self.text)
        for call in self.calls:
            yield from (call.name, *(f"{name}: {text}" for name, text in call.iter_arguments()), call.result or "")


class ConversationView(msgspec.Struct):
    system: str = ""
    turns: list[TurnView] = []
    tools: list[ToolSchema] = []
    request: str = ""  # the user's own words, if the log marks them
    children: list[ConversationView] = []  # plans, managed agents and a forced answer

    @property
    def first_user_text(self) -> str:
        return next((turn.text.removeprefix("New task:\n") for turn in self.turns if turn.role == "user"), "")

    @property
    def task(self) -> str:
        """The request, without a coding agent's preamble."""
        text = self.request or self.first_user_text
        if not (preamble := _PREAMBLE.match(text, endpos=MAX_PREAMBLE_CHARS)):
            return text
        return " ".join([*_SLASH_COMMAND.findall(preamble[0]), text[preamble.end() :].strip()]).strip() or text

    def iter_texts(self) -> Iterator[str]:
        """Yield all text but system prompts and tool schemas."""
        for conversation in (self, *self.children):
            for turn in conversation.turns:
                yield from turn.iter_texts()

    def contains_phrase(self, phrase: str) -> bool:
        return any(phrase.lower() in text.lower() for text in self.iter_texts())


class GradingView(msgspec.Struct):
    """A run's answer and grade, with the judge and reflexion calls."""

    answer: str = ""
    expected: str = ""
    note: str = ""
    side_calls: list[TurnView] = []
    traceback: str = ""


def build_views(
    runs: Iterable[tuple[Trajectory, GradingView]], redactor: Redactor
) -> list[tuple[ConversationView, GradingView]]:
    """Redact each of `runs` as one row, as the dataset does, so a secret found in one turn is replaced everywhere."""
    rows = [msgspec.to_builtins([_to_conversation_view(trajectory), grading]) for trajectory, grading in runs]
    return msgspec.convert(redactor.redact(rows), list[tuple[ConversationView, GradingView]])


def mark_redacted_turns(conversation: ConversationView, published: Trajectory) -> None:
    """Give a `mask_reason` to each turn that redaction has masked in `published`, the same run as it is released."""
    other = _to_conversation_view(published)
    for view, published_view in zip((conversation, *conversation.children), (other, *other.children), strict=True):
        for turn, published_turn in zip(view.turns, published_view.turns, strict=True):
            if published_turn.mask_reason and not turn.mask_reason:
                turn.mask_reason = "it introduces a redacted value"


def to_side_call_views(replies: list[tuple[str, Message]]) -> list[TurnView]:
    return [_to_turn_view(reply, purpose) for purpose, reply in replies]


def _flatten_argument(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Split a list or an object whose JSON has escapes, so that its strings are displayed and searched verbatim."""
    text = format_value(value)
    if isinstance(value, dict) and "\\" in text:
        for key, item in value.items():
            yield from _flatten_argument(f"{path}.{key}", item)
    elif isinstance(value, list) and "\\" in text:
        for index, item in enumerate(value):
            yield from _flatten_argument(f"{path}[{index}]", item)
    else:
        yield path, text


def _to_conversation_view(trajectory: Trajectory) -> ConversationView:
    messages = merge_adjacent_messages(trajectory.messages)
    system = messages.pop(0).text if messages and messages[0].role == "system" else ""
    conversation = ConversationView(to_placeholders(system), [], trajectory.tools, to_placeholders(trajectory.request))
    conversation.children = list(map(_to_conversation_view, trajectory.children))
    unanswered_calls: list[ToolCallView] = []
    for message in messages:
        if message.role == "tool" and unanswered_calls:
            call = unanswered_calls.pop(0)
            call.result, call.images = to_placeholders(message.text), find_image_ids(message.text)
            call.is_error = any(part.is_error for part in message.parts if type(part) is ToolResult)
        else:
            turn = _to_turn_view(message, message.role)
            turn.is_observation = bool(conversation.turns and turn.role == "user" and _OBSERVATION.match(turn.text))
            conversation.turns.append(turn)
            unanswered_calls = list(turn.calls)
    return conversation


def _to_turn_view(message: Message, role: str) -> TurnView:
    mask_reason = ""
    if role == "assistant" and not message.is_target:
        mask_reason = "its step failed" if message.has_failed else "context only"
    calls = [ToolCallView(call.name, call.arguments) for call in message.tool_calls]
    return TurnView(
        role, to_placeholders(text := message.text), message.reasoning, calls, False, mask_reason, find_image_ids(text)
    )
