"""The types of a redaction rule and its result, and the regex helpers that rules share."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

QUOTE = r"\\*[\"'`]"  # escaped any number of times, as in JSON inside JSON
FIELD_QUOTE = "\x1f"  # delimits the value of a dict entry, which may contain any other quote
WHITESPACE = r"(?:\s|\\+[nrt])"
PLACEHOLDER = r"\[(?:API_KEY|EMAIL|PASSWORD|PRIVATE_KEY|SECRET|TOKEN|USER)_[0-9]+\]"
# The last character of \n, \u003c, %20 or an ANSI color code is not part of the word after it.
ESCAPE = r"\\[ntr]|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|%[0-9A-F]{2}|\[[0-9;]{1,10}m"


class Finding(NamedTuple):
    start: int
    end: int
    kind: str  # the name in the placeholder
    is_json_number: bool = False  # the placeholder needs quotes


class Rule(NamedTuple):
    """A trigger that Hyperscan finds in one pass for all rules, and a function that inspects the text around it."""

    trigger: str  # no look-around, and no + or *, which make the whole scan 4 times slower
    match: Callable[[str, int], Iterable[Finding]]  # takes the text and the trigger's start offset


@cache
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `pattern` on first use. Most processes need few of the patterns."""
    return re.compile(pattern, re.ASCII)


def is_word_start(text: str, offset: int) -> bool:
    previous = text[offset - 1 : offset]
    if not (previous.isascii() and previous.isalnum()):
        return True
    return bool(compile_pattern(rf"(?:{ESCAPE})\Z").search(text, max(0, offset - 12), offset))


def find_word_start(text: str, offset: int, characters: str) -> int:
    """Return the start of the sequence of `characters` that ends at `offset`, at most 64 characters back."""
    prefix = text[max(0, offset - 64) : offset]
    start = offset - len(prefix) + len(prefix.rstrip(characters))
    if text[start - 1 : start] in ("\\", "%", "["):
        escape = compile_pattern(ESCAPE).match(text, start - 1, offset)
        return escape.end() if escape else start
    return start


def get_line_prefix(text: str, offset: int) -> str:
    """Return up to 80 characters before `offset` on the same line. An escaped newline starts a line too."""
    return text[max(0, offset - 80) : offset].rpartition("\n")[2].rpartition("\\n")[2].rpartition(FIELD_QUOTE)[2]
