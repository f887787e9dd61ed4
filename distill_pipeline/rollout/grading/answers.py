"""Store an agent's answer, so that a later grader receives the same value with the same type."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from distill_pipeline.core.outcomes import MAX_NOTE_CHARS, Answer

MAX_LITERAL_CHARS = 100_000
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_LITERAL_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def format_answer(answer: Any) -> str:
    if isinstance(answer, dict | list):
        return json.dumps(answer, ensure_ascii=False, default=str, skipkeys=True)
    return str(answer)


def to_literal(value: Any, max_chars: int = MAX_LITERAL_CHARS) -> str:
    """Return Python source that evaluates to `value`, or "" if there is none of at most `max_chars`."""
    with suppress(*_LITERAL_ERRORS):
        if _has_builtin_types(value) and len(literal := repr(value)) <= max_chars:
            return literal if type(value) is str or ast.literal_eval(literal) == value else ""
    return ""


def to_stable_text(text: str) -> str:
    """Remove the object addresses from `text`, which differ between processes."""
    return _ADDRESS.sub("", text)


def store_answer(answer: Any) -> Answer:
    return Answer(format_answer(answer)[:MAX_NOTE_CHARS], to_literal(answer))


def is_same_answer(answer: Any, stored: Answer) -> bool:
    if stored.literal or isinstance(answer, set):  # the order of a printed set can differ
        return _has_builtin_types(answer) and answer in list_possible_values(stored)
    text = format_answer(answer)[:MAX_NOTE_CHARS]
    return stored.text is not None and to_stable_text(text) == to_stable_text(stored.text)


def list_possible_values(stored: Answer) -> list[Any]:
    """Return the stored value. If its type was not stored, return each value that its text can mean: 8 and "8"."""
    if stored.literal:
        return [ast.literal_eval(stored.literal)]
    if not stored.may_be_text or stored.text is None or len(stored.text) >= MAX_NOTE_CHARS:
        return []
    for parse in (json.loads, ast.literal_eval):
        with suppress(*_LITERAL_ERRORS):
            return [parse(stored.text), stored.text]
    return [stored.text]


def _has_builtin_types(value: Any) -> bool:
    """Compare exact types, because a subclass can print like its base and behave differently."""
    kind = type(value)
    if kind is dict:
        return all(map(_has_builtin_types, value.items()))
    if kind in (list, tuple, set):
        return all(map(_has_builtin_types, value))
    return value is None or kind in (str, int, float, bool, bytes)
