"""Apply the rules to a text. Hyperscan finds all triggers in one pass, so Python inspects only those offsets."""

import json
import re
import threading
from collections.abc import Iterator
from functools import lru_cache, partial
from urllib.parse import quote, quote_plus

import hyperscan

from distill_pipeline.core.redaction import assignments, columns, credential_files, emails, logins, secret_patterns
from distill_pipeline.core.redaction.rule import Finding, Rule
from distill_pipeline.core.text import encode_utf8

# Of two findings with the same span, that of the earlier rule determines the kind.
RULES = [*secret_patterns.RULES, *credential_files.RULES, logins.RULE, *assignments.RULES, *columns.RULES]

TriggerMatch = tuple[int, int]  # the byte offset, and the index of the rule


class Scanner:
    def __init__(self, rules: list[Rule]) -> None:
        self._matchers = [rule.match for rule in rules]
        self._database = hyperscan.Database()
        patterns = [rule.trigger.encode() for rule in rules]
        self._database.compile(patterns, ids=list(range(len(rules))), flags=hyperscan.HS_FLAG_SOM_LEFTMOST)
        self._thread_state = threading.local()

    def find_secrets(self, text: str) -> list[Finding]:
        """Return the findings in `text`, in order. Overlapping findings are merged."""
        triggers = self.find_triggers(encode_utf8(text))
        return self.match_rules(text, triggers) if triggers else []

    def find_triggers(self, data: bytes) -> list[TriggerMatch]:
        """Return the trigger matches in `data`, sorted by offset."""
        try:
            scratch = self._thread_state.scratch
        except AttributeError:  # threads cannot share scratch space
            scratch = self._thread_state.scratch = hyperscan.Scratch(self._database)
        triggers: list[TriggerMatch] = []
        self._database.scan(data, _append_trigger, 0, triggers, scratch)
        triggers.sort()
        return triggers

    def match_rules(self, text: str, triggers: list[TriggerMatch], ignored: tuple[str, ...] = ()) -> list[Finding]:
        """Return the findings at `triggers`, except at those where one of the strings `ignored` starts."""
        matches: list[tuple[int, int, int, Finding]] = []
        last_start = last_end = 0
        for offset, rule_index in triggers if text.isascii() else _to_character_offsets(triggers, encode_utf8(text)):
            if last_start < offset < last_end or text.startswith(ignored, offset):
                continue
            for finding in self._matchers[rule_index](text, offset):
                last_start, last_end = finding.start, finding.end
                matches.append((last_start, -last_end, rule_index, finding))
        merged: list[Finding] = []
        for *_, finding in sorted(matches):
            if not merged or finding.start >= merged[-1].end:
                merged.append(finding)
            elif finding.end > merged[-1].end:
                merged[-1] = merged[-1]._replace(end=finding.end)
        return merged


@lru_cache(maxsize=16)
def get_scanner(configured_keys: frozenset[str], redact_emails: bool) -> Scanner:
    key_rules = [
        Rule("".join(f"\\x{byte:02x}" for byte in encoded[:16].encode()), partial(_match_configured_key, encoded))
        for key in sorted(configured_keys)
        for encoded in _list_encodings(key)
    ]
    return Scanner([*key_rules, *([emails.RULE] if redact_emails else []), *RULES])


def _list_encodings(key: str) -> set[str]:
    """Return `key` verbatim, URL-encoded and JSON-escaped. Dummy keys of local servers, such as "ollama", have none."""
    key = re.sub(r"(?i)^(bearer|basic|token) +", "", key.strip())
    if len(key) < (8 if key.isalpha() else 6):
        return set()
    return {key, quote(key, safe=""), quote_plus(key), json.dumps(key)[1:-1]}


def _match_configured_key(key: str, text: str, offset: int) -> Iterator[Finding]:
    if text.startswith(key, offset):
        yield Finding(offset, offset + len(key), "API_KEY")


def _append_trigger(rule_index: int, start: int, end: int, flags: int, triggers: object) -> None:
    triggers.append((start, rule_index))  # type: ignore[attr-defined]


def _to_character_offsets(triggers: list[TriggerMatch], data: bytes) -> Iterator[tuple[int, int]]:
    byte_offset = character_offset = 0
    for start, rule_index in triggers:
        character_offset += len(data[byte_offset:start].decode("utf-8", "surrogatepass"))
        byte_offset = start
        yield character_offset, rule_index
