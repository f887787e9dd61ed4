"""manifest.json: what a version holds, what it was made from, and what changed."""

from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from distill_pipeline.core.records import FORMAT_VERSION
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.settings.dataset import RowSettings
from distill_pipeline.core.settings.redaction import RedactionSettings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.core.summaries import GroupSize
from distill_pipeline.errors import StateError

MANIFEST_NAME = "manifest.json"
SPLITS = ("train", "validation")


class DataFile(msgspec.Struct):
    path: str
    config: str
    split: str
    hash: str
    rows: int
    lengths: dict[int, int]  # tokens, rounded up: rows
    most_tokens: int = 0  # that any tokenizer can make of one of its rows


class DatasetShard(msgspec.Struct):
    """The files made from one segment of one raw file."""

    files: list[DataFile] = []
    redacted: dict[str, int] = {}
    too_long: int = 0
    generated_count: int = 0  # rows of generated tasks
    problems: dict[str, str] = {}  # by the name of the check that fails


class InputSummary(msgspec.Struct):
    path: str
    lines: int
    bad_lines: int
    license: str


class VersionChanges(msgspec.Struct):
    since: str = ""
    added: dict[str, int] = {}  # rows by config
    removed: dict[str, int] = {}
    changed: dict[str, int] = {}
    removed_on_purpose: dict[str, int] = {}  # of the removed rows: by a reviewer, a grader or an edited task
    removed_with_files: dict[str, int] = {}  # of the removed rows, by the path of the deleted file
    removed_runs: dict[str, str] = {}  # run_id: why
    # These describe the step from the version `since`, also after `prune` has deleted that one.
    since_created: str = ""
    added_runs: list[str] = []
    changed_code: list[str] = []  # "agent" and "grader"


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    version: str
    created: str
    content_hash: str
    is_sample: bool
    inputs: list[InputSummary]
    settings: dict[str, Any]
    teachers: dict[str, int]
    article_licenses: dict[str, int]
    counts: dict[str, int]
    rejected: dict[str, int]
    redacted: dict[str, int]
    rows: dict[str, dict[str, int]]  # config: split: rows
    mix: list[GroupSize] = []
    code_versions: dict[str, list[str]] = {}
    changes: VersionChanges
    files: list[DataFile]

    @property
    def row_count(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def default_config(self) -> str:
        return next(iter(self.rows))

    def lengths(self, config: str) -> Counter[int]:
        return sum((Counter(file.lengths) for file in self.files if file.config == config), Counter())

    def percentile(self, config: str, share: float) -> int:
        lengths, seen = self.lengths(config), 0
        for length in sorted(lengths):
            seen += lengths[length]
            if seen >= share * lengths.total():
                return length
        return 0

    def max_length(self, config: str) -> int:
        """Return a length that cuts no row of the config."""
        bounds = (file.most_tokens for file in self.files if file.config == config)
        return -(-max(self.percentile(config, 1), *bounds) // 256) * 256


def get_row_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that decide the rows, once the runs are selected."""
    return settings.pick(*RowSettings.model_fields, *RedactionSettings.model_fields)


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_NAME
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        if fields.get("format_version", 0) > FORMAT_VERSION:
            raise StateError(f"{path} has format version {fields['format_version']}. Upgrade distill-pipeline.")
        return msgspec.convert(fields, Manifest, str_keys=True)
    except (OSError, msgspec.DecodeError) as error:
        raise StateError(f"{path} cannot be read: {error}") from None


def find_version(state: StateDirectory, name: str) -> Path:
    """Find a version by "latest", "v0003" or "3"."""
    versions = state.versions()
    number = name.lower().removeprefix("v")
    for directory in reversed(versions):
        if name == "latest" or (number.isdecimal() and int(directory.name[1:]) == int(number)):
            return directory
    known = ", ".join(directory.name for directory in versions) or "none"
    raise StateError(f"{state.datasets} has no version '{name}'. It has: {known}.")
