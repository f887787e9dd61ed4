"""The `format_version` file of a directory. It is stored inside that directory, so that a backup includes it."""

from pathlib import Path

from distill_pipeline.core.records import FORMAT_VERSION
from distill_pipeline.core.storage import read_cache, write_json
from distill_pipeline.errors import StateError

_MARKER_NAME = "format_version"


def read_format_version(directory: Path) -> int:
    """Return the format version of `directory`. Format 1 wrote no marker."""
    version = read_cache(directory / _MARKER_NAME, int) or 1
    if version > FORMAT_VERSION:
        raise StateError(f"{directory} has format version {version}. Upgrade distill-pipeline.")
    return version


def is_current(directory: Path) -> bool:
    return read_format_version(directory) == FORMAT_VERSION


def mark_current(directory: Path) -> None:
    write_json(directory / _MARKER_NAME, FORMAT_VERSION)
