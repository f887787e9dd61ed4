"""Scan released versions with today's rules and keys, which may find what those of their day did not."""

from collections import Counter
from functools import partial
from pathlib import Path

import msgspec

from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.storage import LogFunction, StateDirectory, read_cache, write_json
from distill_pipeline.dataset.release.manifest import DataFile, read_manifest

FindingCounts = dict[str, int]  # what a scan found, by kind

_KIND_LABELS = {"EMAIL": "e-mail address(es)", "USER": "login name(s)"}


class _ScanCache(msgspec.Struct):
    redactor: str
    files: dict[str, FindingCounts] = {}  # by path; it holds the file's hash, so versions share the entry
    versions: dict[str, FindingCounts] = {}


class SecretAudit:
    """Each data file is scanned once, until the rules or the keys change. Use it under the store's lock."""

    def __init__(self, state: StateDirectory, redactor: Redactor, log: LogFunction) -> None:
        self._state_directory, self._redactor, self._log = state, redactor, log
        cached = read_cache(state.scanned, _ScanCache)
        self._scanned = cached if cached and cached.redactor == redactor.version else _ScanCache(redactor.version)

    def mark_files_scanned(self, files: list[DataFile]) -> None:
        """Record that `files` are clean: this redactor has just written them, and it scans what it writes."""
        self._scanned.files |= {file.path: {} for file in files}
        self._scanned.versions = {name: counts for name, counts in self._scanned.versions.items() if not counts}
        write_json(self._state_directory.scanned, self._scanned)

    def are_clean(self, files: list[DataFile]) -> bool:
        return all(self._scanned.files.get(file.path) == {} for file in files)

    def get_warnings(self, current: str | None, is_redacted: bool, hub_repo: str | None) -> dict[str, str]:
        """Return the warnings by check. `current` is None where a check has held the new version back."""
        findings, warnings = self.find_secrets(), {}
        cause = "" if is_redacted else "`redact` is off. "
        if counts := findings.pop(current or "", None):
            warnings["no_secrets"] = f"{cause}{current} holds {format_findings(counts)}."
        elif cause and not current:
            warnings["no_secrets"] = f"{cause}The rows were not scanned, since they were not released."
        if findings:
            names = [directory.name for directory in reversed(self._state_directory.versions())]
            warnings["no_secrets_in_older_versions"] = _build_advice(
                findings, min(map(names.index, findings)), hub_repo
            )
        return warnings

    def find_secrets(self) -> dict[str, FindingCounts]:
        """Return the findings of each version that has any."""
        directories = self._state_directory.versions()
        if pending := [directory for directory in directories if directory.name not in self._scanned.versions]:
            for directory in pending:
                self._scanned.versions[directory.name] = self._scan_version(directory)
            write_json(self._state_directory.scanned, self._scanned)
        return {
            directory.name: counts for directory in directories if (counts := self._scanned.versions[directory.name])
        }

    def _scan_version(self, directory: Path) -> FindingCounts:
        manifest = read_manifest(directory)
        files, known = manifest.files, self._scanned.files
        if pending := [file for file in files if file.path not in known and (directory / file.path).exists()]:
            from distill_pipeline.core.parallel import map_in_processes

            work_bytes = 10 * sum((directory / file.path).stat().st_size for file in pending)
            scan = partial(_scan_file, self._redactor, directory.absolute())
            found = map_in_processes(scan, pending, f"Scanning {directory.name} for secrets", self._log, work_bytes)
            known.update(zip((file.path for file in pending), found, strict=True))
        stated = [manifest.inputs, manifest.settings, list(manifest.teachers), list(manifest.changes.removed_runs)]
        counts = self._redactor.count_secrets([msgspec.to_builtins(stated)])  # the card repeats these
        return dict(sum((Counter(known.get(file.path)) for file in files), counts))


def _scan_file(redactor: Redactor, directory: Path, file: DataFile) -> FindingCounts:
    from distill_pipeline.dataset.release.reading import read_batches  # pyarrow is slow to import

    return dict(sum(map(redactor.count_secrets, read_batches(directory, file)), Counter[str]()))


def format_findings(counts: FindingCounts) -> str:
    totals: Counter[str] = Counter()
    for kind, count in counts.items():
        totals[_KIND_LABELS.get(kind, "secret(s)")] += count
    return ", ".join(f"{count:,} {what}" for what, count in sorted(totals.items(), reverse=True))


def _build_advice(findings: dict[str, FindingCounts], versions_to_keep: int, hub_repo: str | None) -> str:
    lines = [f"{version} holds {format_findings(counts)}." for version, counts in findings.items()]
    if any(kind not in _KIND_LABELS for counts in findings.values() for kind in counts):
        lines.append("If a copy has left this machine, treat those secrets as leaked, and change them.")
    command = f"`distill-pipeline prune --keep {max(1, versions_to_keep)}`"
    when = "Now that" if versions_to_keep else "Once"
    lines.append(f"{when} a newer version is released, delete these with {command}, and delete their exports.")
    if hub_repo:
        lines.append(f"The history of {hub_repo} keeps what was pushed: delete its old tags, and squash it.")
    return "\n".join(lines)
