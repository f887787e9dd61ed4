"""List the files that the `sources` setting names."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from distill_pipeline.core.settings.sources import Source
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.errors import ConfigurationError, InputError
from distill_pipeline.ingest import archive
from distill_pipeline.ingest.formats import FORMATS, records

OUTCOMES_NAME, STATE_NAME = "outcomes.ndjson", "state.json"
# The files of a directory that are read. A rotated log ends in a number or a date, and any file may be compressed.
_DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|parquet|arrow|eval|traj)([.-][\d._-]+)?(\.(gz|zst|zstd))?", re.IGNORECASE)
_SAVED_DATASET_FILES = (STATE_NAME, "dataset_info.json", "dataset_dict.json")


class SourceFile(NamedTuple):
    source: Source  # the entry of `sources` that names it
    path: Path
    copy: archive.ArchivedFile | None = None  # set if the file itself was deleted


def list_source_files(
    state: StateDirectory, sources: list[Source], manifest: archive.ArchiveManifest
) -> list[SourceFile]:
    """Return our own records, and then each file once. A deleted file with a copy keeps its position."""
    own = SourceFile(Source(path=state.records, format=records.FORMAT_NAME), state.records)
    files = {os.path.realpath(own.path): own}
    tables = {os.path.realpath(source.outcomes) for source in sources if source.outcomes}
    missing = {path: copy for path, copy in manifest.files.items() if not os.path.exists(path)}  # noqa: PTH110
    for source in sources:
        if source.format not in (None, *FORMATS):
            names = ", ".join(FORMATS)
            raise ConfigurationError(f"sources: {source.path}: format '{source.format}' is none of {names}.")
        copies = {
            Path(path): copy
            for path, copy in missing.items()
            if archive.should_keep(source, copy.format) and archive.is_under(path, copy, source.path)
        }
        if not (paths := [*_list_paths(source, state.root), *copies]):
            raise InputError(_describe_empty_source(source.path))
        for path in sorted(paths, key=lambda path: (path != source.path, path.parts)):
            if (real_path := os.path.realpath(path)) not in tables or path == source.path:
                files.setdefault(real_path, SourceFile(source, path, copies.get(path)))
    return list(files.values())


def get_cost_factor(format_name: str) -> int:
    """Return the time that a byte of this format takes, relative to a byte of records, which mostly repeat."""
    return 1 if format_name == records.FORMAT_NAME else 4


def get_state_path(directory: Path) -> Path:
    """Return the state.json that goes with the records in `directory`."""
    is_nested = directory.absolute().name == "distill"
    return (Path(os.path.normpath(directory / "..")) if is_nested else directory) / STATE_NAME


def _describe_empty_source(path: Path) -> str:
    if not path.exists():
        return f"sources: {path} does not exist."
    return (
        f"sources: {path} has no distill/records.ndjson and no .jsonl, .ndjson, .json, .parquet, .arrow, .eval "
        "or .traj file."
    )


def _list_paths(source: Source, own_state_dir: Path) -> list[Path]:
    path = source.path
    if path.is_file() and path.name != STATE_NAME:
        return [path, *(related for each in FORMATS.values() for related in each.related_files(path))]
    paths = list(_walk_data_files(path.parent if path.is_file() else path, own_state_dir.resolve()))
    companions = {other.absolute() for one in paths for each in FORMATS.values() for other in each.companion_files(one)}
    return [one for one in paths if one.absolute() not in companions] if companions else paths


def _walk_data_files(root: Path, own_state_dir: Path) -> Iterator[Path]:
    for directory_name, subdirectories, names in os.walk(root):
        directory = Path(directory_name)
        if "distill" in subdirectories and any((directory / "distill").glob("*.*json*")):  # a state directory
            subdirectories[:], names = ["distill"], []
        if "dataset_info.json" in names or "dataset_dict.json" in names:
            names = [name for name in names if name not in _SAVED_DATASET_FILES and not name.startswith("cache-")]
        subdirectories[:] = [
            name for name in subdirectories if name[0] != "." and (directory / name).resolve() != own_state_dir
        ]
        has_records = "records.ndjson" in names
        for name in names:
            is_metadata = name == OUTCOMES_NAME or (has_records and name.endswith(".json"))
            if _DATA_FILE.fullmatch(name) and name[0] != "." and not is_metadata:
                yield directory / name
