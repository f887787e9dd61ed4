"""The entry point of redaction. All raw text passes through a `Redactor` before it is published or displayed."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, Protocol, Self

from distill_pipeline.core.identity import compute_code_version
from distill_pipeline.core.redaction.batch import RedactionBatch
from distill_pipeline.core.redaction.scanner import Scanner, get_scanner
from distill_pipeline.core.text import compute_digest


class _Settings(Protocol):
    redact: bool
    redact_emails: bool

    @property
    def secrets(self) -> list[str]: ...


class Redactor:
    def __init__(self, configured_keys: Iterable[str] = (), emails: bool = True) -> None:
        self._configured_keys, self.emails = frozenset(configured_keys), emails

    @classmethod
    def from_settings(cls, settings: _Settings) -> Self:
        return cls(settings.secrets, settings.redact and settings.redact_emails)

    @property
    def version(self) -> str:
        """A hash of the rules, the configured keys and `redact_emails`. Caches of redacted text are keyed on it."""
        return compute_digest([compute_code_version(), sorted(self._configured_keys), self.emails])

    @property
    def _scanner(self) -> Scanner:
        return get_scanner(self._configured_keys, self.emails)

    def redact(self, rows: Iterable[Any]) -> list[Any]:
        """Return redacted `rows`, which are nested dicts, lists and strings. The input is not mutated."""
        return list(map(self.create_batch().redact, rows))

    def create_batch(self) -> RedactionBatch:
        return RedactionBatch(self._scanner)

    def count_secrets(self, rows: Iterable[Any]) -> Counter[str]:
        """Return the number of values that `redact` would replace in `rows`, by kind."""
        batch = self.create_batch()
        for row in rows:
            batch.redact(row)
        return batch.replacement_counts

    def may_contain_secret(self, text: str) -> bool:
        """Return False if no part of `text` would change. It is a fast prefilter for many joined texts."""
        return bool(self._scanner.find_triggers(text.encode("utf-8", "surrogatepass")))

    def redact_text(self, text: str) -> str:
        return self.create_batch().redact(text) if text and self._scanner.find_secrets(text) else text

    def redact_id(self, name: str) -> str:
        """Redact the task or run id `name`. Its placeholders have a hash, so that distinct ids stay distinct."""
        if not (findings := self._scanner.find_secrets(name)):
            return name
        digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[:12]
        for start, end, kind, _ in reversed(findings):
            name = f"{name[:start]}[{kind}_{digest}]{name[end:]}"
        return self.redact_text(name)
