"""Read the pass or fail label that a source's settings select from a record."""

import re
from typing import Any
from unicodedata import normalize

from distill_pipeline.core.outcomes import MAPPED, SKIPPED
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.lines import InvalidLineError
from distill_pipeline.ingest.parse_results import LogMetadata

_STATUS_WORDS = {
    MAPPED: "true yes pass passed passing success successful succeeded correct right ok good resolved solved mapped",
    SKIPPED: "false no fail failed failing failure unsuccessful incorrect wrong bad unresolved unsolved skipped",
}
_STATUS_BY_WORD = {word: status for status, words in _STATUS_WORDS.items() for word in words.split()}
# What spreadsheets, pandas and R write in a cell without a value.
_MISSING_WORDS = frozenset({"nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"})
_DECIMAL_COMMA = re.compile(r"0,\d+|-?\d+,(?:\d\d?|\d{4,})")  # "1,000" is ambiguous, and stays text
_MISSING = object()

SourceLabel = tuple[str | None, float | None]  # the status, None if there is none, and the score if it is a number


def get_field(row: Any, path: str, default: Any = _MISSING) -> Any:
    """Return the field of `row` at the dotted `path`, ignoring letter case."""
    value = row
    for name in [path] if isinstance(row, dict) and path in row else path.split("."):
        if isinstance(value, dict) and name not in value:
            name = next((key for key in value if key.strip().lower() == name.lower()), name)
        if not isinstance(value, dict) or name not in value:
            if default is _MISSING:
                raise InvalidLineError(f"wrong shape: no field '{path}'")
            return default
        value = value[name]
    return value


def get_source_label(metadata: LogMetadata, source: Source) -> SourceLabel:
    """Return the label from `source.outcome`, else from `source.all_good`, else from the format's own score."""
    if source.outcome is None or source.outcomes:  # with a table, `outcome` names its column
        return (
            (MAPPED, None)
            if source.all_good
            else parse_label(metadata.outcome, None if source.outcomes else source.pass_value)
        )
    default = _MISSING if metadata.has_fixed_fields else None
    value = get_field(metadata.fields, source.outcome, default)
    if not source.expected or value is None:
        return parse_label(value, source.pass_value)
    expected = get_field(metadata.fields, source.expected, default)
    return None if expected is None else parse_label(value, expected)[0], None


def parse_label(value: Any, expected: Any) -> SourceLabel:
    """Label `value` as passed if it equals `expected` or, without one, is true, at least 1 or a word like "pass"."""
    word, number = _normalize_value(value)
    if value is None or (word in _MISSING_WORDS and (expected is None or word == "nan" != str(expected).lower())):
        return None, None
    if expected is not None:
        expected_word, expected_number = _normalize_value(expected)
        # Two texts are compared as text: "007" is not "7".
        as_numbers = number is not None and not (isinstance(value, str) and isinstance(expected, str))
        return MAPPED if word == expected_word or (as_numbers and number == expected_number) else SKIPPED, number
    if number is not None:
        return MAPPED if number >= 1 else SKIPPED, number
    return _STATUS_BY_WORD.get(normalize("NFKC", word).rstrip(".!")) or word.upper()[:40] or None, None


def _normalize_value(value: Any) -> tuple[str, float | None]:
    word = " ".join(str(value).casefold().split())
    try:
        return word, float(word.replace(",", ".") if _DECIMAL_COMMA.fullmatch(word) else word)
    except ValueError:
        return word, None
