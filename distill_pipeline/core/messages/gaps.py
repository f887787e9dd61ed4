"""Decide whether a field that a parser does not know could be context, and build the ContextGap that names it."""

import re
from collections.abc import Mapping, Set
from functools import lru_cache
from typing import Any, Literal

from distill_pipeline.core.messages.trajectory import ContextGap, Media, Message
from distill_pipeline.core.text import to_json

FieldKind = Literal["loss", "metadata", "context", "other"]

# A field is classified by the words of its name, in this order. A context word counts only as the last word.
_LOSS_WORDS = re.compile("truncated|omitted|dropped|elided|aborted|interrupted|incomplete|compacted|history|previous")
_METADATA_WORDS = re.compile(
    "ids?|uuid|time|timestamp|date|at|duration|latency|usage|cost|tokens|logprobs|signature|model|provider|version"
    "|cache|meta|metadata|headers?|config|options|params|format|schema|scores?|reward|labels?|tags|judge|grader|eval"
    "|rubric|critic|expected|reference|original|generation"
)
_CONTEXT_WORDS = re.compile(
    "context|content|text|message|prompt|instructions?|preamble|memory|summary|documents?|docs|passages"
    "|attachments?|files?|images?|audios?|videos?"
)
_MEDIA_COLUMNS = frozenset({"image", "images", "video", "videos", "audio", "audios"})
# A name that starts with "user" or "seed" is for the simulated user, or for the model that wrote the task.
_CONTEXT_COLUMN = re.compile(
    r"(?!user|seed)(?:\w+_)?(?:contexts?|prompt|instructions?|preamble|memory|documents?|docs|passages|attachments|history)"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PROSE = re.compile(r"\S\s+\S|[^\x00-\x7f]")


def build_gap(kind: str, name: object) -> ContextGap:
    """Build the gap for an unknown `kind` of thing, such as "line type", with the given `name`."""
    return ContextGap(f"unknown {kind} {str(name)[:40]!r}")


def build_gap_message(gap: ContextGap) -> Message:
    return Message("user", [gap])


def find_unknown_field(fields: Mapping[str, Any], known_names: Set[str]) -> ContextGap | None:
    """Return a gap for the first of `fields` that is not in `known_names` and that could be context."""
    for name, value in fields.items():
        if name not in known_names and could_be_context(name, value):
            return build_gap("field", name)
    return None


def find_context_beside(row: Mapping[str, Any], known_names: Set[Any], messages: list[Any]) -> Media | None:
    """Return a part for the first field of a dataset `row` that is context and is not in its `messages`.

    A row has many fields of prose that describe a run, so only the name of a field says that it is context.
    """
    for name, value in row.items():
        if not value or name in known_names:
            continue
        if name in _MEDIA_COLUMNS:
            return Media()
        if value is True and classify_field(name) == "loss":
            return build_gap("field", name)
        is_context = _CONTEXT_COLUMN.fullmatch(name) and classify_field(name) != "metadata"
        if is_context and (text := find_prose(value).strip()) and to_json(text)[1:-1] not in to_json(messages):
            return build_gap("field", name)
    return None


def could_be_context(name: str, value: Any) -> bool:
    """Return whether a field holds prose, is named like context, or reports lost content.

    Numbers, flags, ids and enum values under any other name cannot be text that the model saw.
    """
    if not value or type(value) in (int, float):
        return False
    match classify_field(name):
        case "loss":
            return True
        case "context":
            return value is not True
        case "other":
            return bool(find_prose(value))
    return False


@lru_cache(maxsize=4096)
def classify_field(name: str) -> FieldKind:
    words = [word.lower() for word in _WORD.findall(name)]
    if any(map(_LOSS_WORDS.fullmatch, words)):
        return "loss"
    if any(map(_METADATA_WORDS.fullmatch, words)):
        return "metadata"
    return "context" if words and _CONTEXT_WORDS.fullmatch(words[-1]) else "other"


def find_prose(value: Any) -> str:
    """Return the first string within `value` that has several words or a non-ASCII character, or ""."""
    if isinstance(value, str):
        return value if _PROSE.search(value) else ""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return next(filter(None, map(find_prose, items)), "")
