"""Assign the placeholders of one row, and replace further occurrences of the values that they stand for."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Self
from urllib.parse import unquote

from distill_pipeline.core.redaction.dictionary import is_common_word
from distill_pipeline.core.redaction.rule import Finding, is_word_start

# Each of these costs one search of the row's text.
MAX_PROPAGATED_VALUES = 100
MAX_HOME_DIRECTORIES = 3
MIN_UNDELIMITED_LENGTH = 12  # a value of this length is replaced even inside a longer word

# The positions in which a common word is a login name: in a prompt, in a path, and in the output of id, env, ls and ps.
_BEFORE_LOGIN = re.compile(
    r"(?:~|\b(?:USER|USERNAME|LOGNAME)=|id=\d+\(|\bchown (?:-R )?(?:\w+:)?|[rwxst-]{9}\S? +\d+ (?:\S+)? *)\Z"
)
_LOGIN_AND_SUFFIX = re.compile(r"\w+(?:@[\w-]+[:\s]| +\d+ +\d+\.\d )")


@dataclass
class PlaceholderTable:
    """The values that were found in one row. The same value always gets the same placeholder."""

    placeholders: dict[str, str] = field(default_factory=dict)  # by normalized value
    counts: dict[str, int] = field(default_factory=dict)  # of distinct values, by kind
    home_directories: dict[str, str] = field(default_factory=dict)  # "/home/ada/": "/home/[USER_1]/"
    propagated: dict[str, Callable[[str], str]] = field(default_factory=dict)  # by value; each replaces it in a text

    def copy(self) -> Self:
        return type(self)(*map(dict.copy, vars(self).values()))

    def add(self, text: str, finding: Finding) -> str:
        """Return the placeholder for `finding` in `text`."""
        start, end, kind, _ = finding
        value = text[start:end]
        normalized = unquote(value).lower() if kind == "EMAIL" else value
        if (placeholder := self.placeholders.get(normalized)) is None:
            self.counts[kind] = self.counts.get(kind, 0) + 1
            placeholder = self.placeholders[normalized] = f"[{kind}_{self.counts[kind]}]"
            if len(self.propagated) < MAX_PROPAGATED_VALUES and (replacer := _make_replacer(kind, value, placeholder)):
                self.propagated = dict(
                    sorted([*self.propagated.items(), (value, replacer)], key=lambda item: -len(item[0]))
                )
        if kind == "USER" and value in self.propagated and len(self.home_directories) < MAX_HOME_DIRECTORIES:
            separator = text[start - 1]
            if separator != "-":
                parent = text[text.rfind(separator, 0, start - 4) : start]
                self.home_directories[f"{parent}{value}{separator}"] = f"{parent}{placeholder}{separator}"
        return placeholder

    def replace_home_directories(self, text: str) -> str:
        """Replace the known home directories without a scan. A coding agent's log has one on most lines."""
        for directory, redacted_directory in self.home_directories.items():
            text = text.replace(directory, redacted_directory)
        return text

    def propagate(self, text: str) -> str:
        """Replace the values that were identified elsewhere in the row, longest first."""
        for value, replacer in self.propagated.items():
            if value in text:
                text = replacer(text)
        return text


@lru_cache(maxsize=1024)
def _make_replacer(kind: str, value: str, placeholder: str) -> Callable[[str], str] | None:
    """Return a function that replaces `value` in a text, or None if other occurrences are likely unrelated."""
    if kind == "USER":
        is_ambiguous = len(value) < 3 or is_common_word(value)
        return _make_word_replacer(value, placeholder, _is_login_position if is_ambiguous else is_word_start)
    if kind == "EMAIL" or len(value) < (7 if value.isalpha() else 6) or _is_common_text(value):
        return None
    if len(value) >= MIN_UNDELIMITED_LENGTH:
        return lambda text: text.replace(value, placeholder)
    return _make_word_replacer(value, placeholder, is_word_start)


def _is_common_text(value: str) -> bool:
    words = value.replace("-", " ").split()
    return value in "1234567890" or (len(words) <= 2 and all(word.isalpha() and is_common_word(word) for word in words))


def _make_word_replacer(value: str, placeholder: str, is_match: Callable[[str, int], bool]) -> Callable[[str], str]:
    """Return a function that replaces each `value` that ends a word, if `is_match(text, start)`."""
    pattern = re.compile(f"{re.escape(value)}(?![A-Za-z0-9])")
    return partial(pattern.sub, lambda match: placeholder if is_match(match.string, match.start()) else value)


def _is_login_position(text: str, start: int) -> bool:
    return is_word_start(text, start) and bool(
        _LOGIN_AND_SUFFIX.match(text, start) or _BEFORE_LOGIN.search(text, max(0, start - 50), start)
    )
