"""Redact whole trajectories, so that the rows that are built from them need no scan of their own."""

from bisect import bisect
from functools import partial
from itertools import compress, repeat
from typing import Any, TypeGuard

import stringzilla
from msgspec.structs import replace

from distill_pipeline.core.messages.trajectory import (
    Media,
    Message,
    ModelCall,
    Origin,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Trajectory,
)
from distill_pipeline.core.redaction.batch import RedactionBatch, Transform
from distill_pipeline.core.redaction.grounding import find_ungrounded_replies, is_reply_grounded

_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})


def redact_runs(batch: RedactionBatch, runs: list[Trajectory]) -> list[Trajectory]:
    """Return copies of `runs` that are redacted as one row, and have only the fields that a row can hold.

    A reply with a placeholder that its context lacks is masked.
    """
    originals = [conversation for run in runs for conversation in run.conversations]
    tools = [batch.begin_row_with(runs[0].tools), *(batch.redact_value(other.tools) for other in originals[1:])]
    indexes = [_TextIndex(original.messages, batch) for original in originals]
    copies = []
    for original, redacted_tools, index in zip(originals, tools, indexes, strict=True):
        copies.append(
            copy := Trajectory(messages=original.messages.copy(), tools=redacted_tools, origin=original.origin)
        )
        _transform_conversation(copy, index.find_messages_to_redact(), batch.redact_value)
    for copy, index in zip(copies, indexes, strict=True) if batch.table.propagated else ():
        copy.tools = batch.propagate_in_schemas(copy.tools)
        _transform_conversation(copy, index.find_messages_with_repeats(), batch.propagate)
    # The calls come last, so that the messages get the same placeholders whether or not the calls were loaded.
    for copy, original in zip(copies, originals, strict=True):
        if original.explicit_calls:
            copy.explicit_calls = _redact_calls(original, batch)
        if batch.table.placeholders:
            _mask_ungrounded_replies(copy, original, set(batch.table.placeholders.values()))

    remaining = iter(copies)
    return [replace(next(remaining), children=[next(remaining) for _ in run.children]) for run in runs]


class _TextIndex:
    """The strings of a conversation in one list, which one scan covers. Most messages then need no other work."""

    def __init__(self, messages: list[Message], batch: RedactionBatch) -> None:
        self._batch = batch
        self._candidates: set[int] = set()  # messages that need a full traversal
        texts: list[str] = []
        ends: list[int] = []  # of each message in `texts`
        for index, message in enumerate(messages):
            parts = message.parts
            # The batch has a system prompt cached from earlier runs.
            if message.role == "system" or (len(parts) > 1 and _has_split_text(parts)):
                self._candidates.add(index)
                parts = []
            for part in parts:
                if type(part) is Text or type(part) is Reasoning:
                    texts.append(part.text)
                elif type(part) is ToolResult:
                    texts += part.call_id, part.text
                elif type(part) is ToolCall and _is_flat(arguments := part.arguments, batch):
                    texts += part.id, part.name, *[value for value in arguments.values() if type(value) is str]
                else:
                    self._candidates.add(index)
            ends.append(len(texts))
        self._texts, self._ends = texts, ends

    def find_messages_to_redact(self) -> list[int]:
        return self._add_candidates(self._batch.find_texts_to_redact(self._texts))

    def find_messages_with_repeats(self) -> list[int]:
        """Return the indexes of the messages in which `propagate` may replace something."""
        texts, table, text_indexes = self._texts, self._batch.table, list[int]()
        for value, replacer in table.propagated.items():
            # A short login name is a substring of many words, so a hit needs a second look.
            hits = compress(enumerate(texts), map(stringzilla.contains, texts, repeat(value)))
            text_indexes += [index for index, text in hits if replacer(table.replace_home_directories(text)) != text]
        return self._add_candidates(text_indexes)

    def _add_candidates(self, text_indexes: list[int]) -> list[int]:
        for index in text_indexes:
            self._candidates.add(bisect(self._ends, index))
        return sorted(self._candidates)


def _is_flat(arguments: Any, batch: RedactionBatch) -> TypeGuard[dict[str, Any]]:
    """Return whether `arguments` has only scalar values and no secret-like key."""
    is_plain = type(arguments) is dict and batch.has_only_plain_keys(arguments)
    return is_plain and _SCALAR_TYPES.issuperset(map(type, arguments.values()))


def _has_split_text(parts: list[Part]) -> bool:
    """Return whether a row joins several of `parts` into one text, so that a name and its value can be in two."""
    part_types = list(map(type, parts))
    return part_types.count(Text) > 1 or part_types.count(Reasoning) > 1


def _redact_calls(conversation: Trajectory, batch: RedactionBatch) -> list[ModelCall] | None:
    calls = conversation.map_calls(partial(_transform_message, transform=batch.redact_value), batch.redact_value)
    if not batch.table.propagated:
        return calls
    redacted = replace(conversation, explicit_calls=calls)
    return redacted.map_calls(partial(_transform_message, transform=batch.propagate), batch.propagate_in_schemas)


def _mask_ungrounded_replies(conversation: Trajectory, original: Trajectory, placeholders: set[str]) -> None:
    messages = conversation.messages
    changed = [index for index, message in enumerate(original.messages) if message is not messages[index]]
    for position in find_ungrounded_replies([messages[index] for index in changed], conversation.tools, placeholders):
        messages[changed[position]] = replace(messages[changed[position]], is_masked=True)
    for call in conversation.explicit_calls or ():
        if not is_reply_grounded(call.reply, call.prompt, call.tools, placeholders):
            call.reply = replace(call.reply, is_masked=True)


def _transform_conversation(conversation: Trajectory, message_indexes: list[int], transform: Transform) -> None:
    for index in message_indexes:
        conversation.messages[index] = _transform_message(conversation.messages[index], transform)
    conversation.origin = Origin(transform(conversation.origin.path), conversation.origin.line)


def _transform_message(message: Message, transform: Transform) -> Message:
    parts = message.parts
    if len(parts) == 1 and type(part := parts[0]) is Text:  # the most frequent case
        text = transform(part.text)
        return message if text is part.text else replace(message, parts=[Text(text)])
    if _has_split_text(parts):
        parts = [Reasoning(message.reasoning), Text(message.text), *message.tool_calls]
    return replace(message, parts=[_transform_part(part, transform) for part in parts])


def _transform_part(part: Part, transform: Transform) -> Part:
    if isinstance(part, ToolResult):
        return ToolResult(transform(part.call_id), transform(part.text), part.is_error)
    if isinstance(part, ToolCall):
        return ToolCall(transform(part.id), transform(part.name), transform(part.arguments))
    return part if isinstance(part, Media) else type(part)(transform(part.text))
