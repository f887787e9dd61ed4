"""Redact rows of nested dicts, lists and strings, with placeholders that are consistent within each row."""

from bisect import bisect
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
import stringzilla
from xxhash import xxh3_128_intdigest

from distill_pipeline.core.redaction.dictionary import to_word_set
from distill_pipeline.core.redaction.names import classify_name
from distill_pipeline.core.redaction.placeholders import PlaceholderTable
from distill_pipeline.core.redaction.rule import FIELD_QUOTE, Finding
from distill_pipeline.core.redaction.scanner import Scanner
from distill_pipeline.core.text import encode_utf8

MAX_PASSES = 5
MIN_HASHED_LENGTH = 500  # a text of this length is cached by its xxHash, which is much faster than hash()
# In {"name": "DB_PASSWORD", "value": ...} and in a tool's schema, the value's name is in another entry.
_VALUE_KEYS = to_word_set("value Value default const example examples")

_encode_json = msgspec.json.Encoder().encode

Transform = Callable[[Any], Any]  # takes a string, or dicts and lists of them


class _SharedPrefix(NamedTuple):
    raw: Any
    redacted: Any
    table: PlaceholderTable
    has_unredacted_secret: bool


class RedactionBatch:
    """Redacts rows one by one. Rows repeat their prompts and tools, so each distinct text is scanned once."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._findings: dict[str | int, list[Finding]] = {}
        self._clean_texts: set[str | int] = set()
        self._plain_keys: set[str] = set()  # dict keys that are clean and not secret-like
        self._clean_schemas: set[bytes] = set()
        self._shared_prefix: _SharedPrefix | None = None
        self._earlier_counts: list[dict[str, int]] = []
        self.table = PlaceholderTable()  # of the current row
        self.has_unredacted_secret = False  # the last pass over a text of the current row still found a secret

    @property
    def replacement_counts(self) -> Counter[str]:
        """The number of replaced values of each kind. A value counts once per row."""
        return sum(map(Counter, self._earlier_counts), Counter(self.table.counts))

    def begin_row(self) -> None:
        if self.table.counts:
            self._earlier_counts.append(self.table.counts)
            self.table = PlaceholderTable()
        self.has_unredacted_secret = False

    def begin_row_with(self, shared: Any) -> Any:
        """Begin a row by redacting `shared`. Consecutive rows that pass the same object get the same result object."""
        self.begin_row()
        if self._shared_prefix is None or self._shared_prefix.raw is not shared:
            redacted = self.redact_value(shared)
            self._shared_prefix = _SharedPrefix(shared, redacted, self.table.copy(), self.has_unredacted_secret)
        elif self._shared_prefix.table.counts:
            self.table = self._shared_prefix.table.copy()
        self.has_unredacted_secret = self._shared_prefix.has_unredacted_secret
        return self._shared_prefix.redacted

    def redact(self, row: Any) -> Any:
        self.begin_row()
        row = self.redact_value(row)
        return self.propagate(row) if self.table.propagated else row

    def redact_value(self, value: Any, name: str = "") -> Any:
        """Redact a part of the current row, and return `value` itself if it is clean.

        `name` is the secret-like key that `value` is under, if any. After the last part, pass each to `propagate`.
        """
        if isinstance(value, str):
            return self._redact_field(value, name) if name else self._redact_text(value)
        if isinstance(value, dict):
            return self._redact_dict(value, name)
        if isinstance(value, (list, tuple)):
            return self._redact_list(value, name)
        if name and type(value) is int and (text := self._redact_field(str(value), name)) != str(value):
            return text
        return value

    def propagate(self, value: Any) -> Any:
        """Replace in `value` the secrets and login names that were identified elsewhere in the current row."""
        if isinstance(value, str):
            for raw_value in self.table.propagated:
                if raw_value in value:
                    return self._propagate_in_text(value)
            return value
        if isinstance(value, dict):
            return {self.propagate(key): self.propagate(item) for key, item in value.items()}
        return type(value)(map(self.propagate, value)) if isinstance(value, (list, tuple)) else value

    def propagate_in_schemas(self, tools: list[Any]) -> list[Any]:
        """Apply `propagate`, but return `tools` itself if it has none of the values. Caches compare its identity."""
        encoded = _encode_json(tools)
        has_value = any(_encode_json(value)[1:-1] in encoded for value in self.table.propagated)
        return self.propagate(tools) if has_value else tools

    def find_texts_to_redact(self, texts: list[str]) -> list[int]:
        """Return the indexes of the `texts` that need `redact_value`. One scan of all is faster than one scan each.

        A text whose only finding is a known home directory is left to `propagate`.
        """
        encoded = list(map(stringzilla.Str, texts))
        if not (triggers := self._scanner.find_triggers(b"\n".join(encoded))):
            return []
        starts = [0, *accumulate([len(data) + 1 for data in encoded])]
        triggers_by_index: dict[int, list[tuple[int, int]]] = {}
        for offset, rule_index in triggers:
            index = bisect(starts, offset) - 1
            triggers_by_index.setdefault(index, []).append((offset - starts[index], rule_index))
        indexes, known_directories = [], tuple(self.table.home_directories)
        for index, text_triggers in triggers_by_index.items():
            if findings := self._scanner.match_rules(texts[index], text_triggers, known_directories):
                indexes.append(index)
                for finding in findings:
                    if finding.kind == "USER":
                        self.table.add(texts[index], finding)
                known_directories = tuple(self.table.home_directories)
        return indexes

    def has_only_plain_keys(self, entries: dict[Any, Any]) -> bool:
        return self._plain_keys.issuperset(entries)

    def _propagate_in_text(self, text: str) -> str:
        text = self.table.replace_home_directories(text)
        return text if (redacted := self.table.propagate(text)) == text else self._redact_text(redacted)

    def _redact_dict(self, entries: dict[Any, Any], name: str) -> dict[Any, Any]:
        clean_texts, plain_keys, changed = self._clean_texts, self._plain_keys, {}
        for key, item in entries.items():
            if key in plain_keys:  # the hot path
                if type(item) is str:
                    is_cached = len(item) < MIN_HASHED_LENGTH and item in clean_texts
                    if not is_cached and (redacted := self._redact_text(item)) is not item:
                        changed[key] = (key, redacted)
                elif item and (redacted := self.redact_value(item)) is not item:
                    changed[key] = (key, redacted)
            elif (entry := self._redact_entry(key, item, name or entries))[0] is not key or entry[1] is not item:
                changed[key] = entry
        return dict(changed.get(key, (key, item)) for key, item in entries.items()) if changed else entries

    def _redact_entry(self, key: Any, item: Any, parent: str | dict[Any, Any]) -> tuple[Any, Any]:
        """Redact one dict entry. `parent` is the secret-like key that the dict is under, or else the dict."""
        if type(key) is not str:
            return key, self.redact_value(item)
        name, redacted_key = key, self._redact_text(key)
        if key in _VALUE_KEYS:
            name = parent if isinstance(parent, str) else _get_name_entry(parent)
        elif redacted_key is key and not classify_name(key):
            self._plain_keys.add(key)
        return redacted_key, self.redact_value(item, name if classify_name(name) else "")

    def _redact_list(self, items: list[Any] | tuple[Any, ...], name: str) -> Any:
        # Tool schemas have many small values, so a lookup of their JSON is faster than a traversal.
        is_schema_list = items and not name and type(items[0]) is dict and "function" in items[0]
        if is_schema_list and (encoded := _encode_json(items)) in self._clean_schemas:
            return items
        redacted_items, item_name, is_changed = [], name, False
        for item in items:
            redacted = self._redact_dict(item, item_name) if type(item) is dict else self.redact_value(item, item_name)
            redacted_items.append(redacted)
            is_changed = is_changed or redacted is not item
            is_secret_flag = type(item) is str and item.startswith("--") and classify_name(item)
            item_name = item if is_secret_flag else name
        if is_schema_list and not is_changed:
            self._clean_schemas.add(encoded)
        return type(items)(redacted_items) if is_changed else items

    def _redact_field(self, text: str, name: str) -> str:
        assignment = f"{name}={FIELD_QUOTE}{text}{FIELD_QUOTE}"
        redacted = self._redact_text(assignment)
        return text if redacted is assignment else redacted.partition(FIELD_QUOTE)[2].removesuffix(FIELD_QUOTE)

    def _redact_text(self, text: str) -> str:
        if self.table.home_directories:
            text = self.table.replace_home_directories(text)
        # A placeholder can expose a secret that was adjacent to another, so a changed text is scanned again.
        for _ in range(MAX_PASSES):
            key = text if len(text) < MIN_HASHED_LENGTH else xxh3_128_intdigest(encode_utf8(text))
            if key in self._clean_texts:
                return text
            if not (findings := self._findings.get(key) or self._scanner.find_secrets(text)):
                self._clean_texts.add(key)
                return text
            self._findings[key] = findings
            pieces, copied_end = list[str](), 0
            for finding in findings:
                placeholder = self.table.add(text, finding)
                pieces += (
                    text[copied_end : finding.start],
                    f'"{placeholder}"' if finding.is_json_number else placeholder,
                )
                copied_end = finding.end
            text = "".join(pieces) + text[copied_end:]
        self.has_unredacted_secret = True
        return text


def _get_name_entry(entries: dict[Any, Any]) -> str:
    return next((name for key in ("name", "Name", "key", "Key") if type(name := entries.get(key)) is str), "")
