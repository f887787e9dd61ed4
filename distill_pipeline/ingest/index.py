"""The index of the trajectory store: which chunks of which files it holds."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from distill_pipeline.core.identity import compute_code_version
from distill_pipeline.core.storage import StateDirectory, read_cache
from distill_pipeline.core.summaries import SourceSummary
from distill_pipeline.core.text import compute_digest
from distill_pipeline.errors import StateError
from distill_pipeline.ingest.chunks import Chunk, FileSignature, IndexedFile
from distill_pipeline.ingest.store import PACK_SUFFIX

MAX_LISTED_FILES = 10


class StateSnapshot(msgspec.Struct):
    """A state.json, which is parsed whole each time it changes."""

    path: str
    signature: FileSignature
    table_name: str = ""  # empty if the file is missing or not parsed yet

    @property
    def is_pending(self) -> bool:
        return not self.table_name and self.signature != FileSignature()


class IndexedSource(msgspec.Struct, omit_defaults=True):
    """One file of a source. Records also have an outcomes file and a state.json."""

    source_json: str  # the entry of `sources` that names it
    root: str
    file: IndexedFile
    outcomes: IndexedFile | None = None
    state: StateSnapshot | None = None
    is_deleted: bool = False

    @property
    def files(self) -> list[IndexedFile]:
        return [self.file, self.outcomes] if self.outcomes else [self.file]

    def summarize(self) -> SourceSummary:
        return SourceSummary(
            self.source_json,
            self.file.format,
            sum(chunk.calls for chunk in self.file.chunks),
            sum(len(chunk.invalid_lines) for file in self.files for chunk in file.chunks),
            sum(chunk.lines for chunk in self.file.chunks),
            self.file.path,
            self.root,
            self.is_deleted,
        )


class StoreIndex(msgspec.Struct):
    """Its texts are not redacted. A row's `source` is an index into `sources`, in which our own records come first."""

    code_version: str
    sources: list[IndexedSource]

    @property
    def files(self) -> list[IndexedFile]:
        return [file for source in self.sources for file in source.files]

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for file in self.files for chunk in file.chunks]

    @property
    def data_version(self) -> str:
        """A hash of the content of all files, and of how they are read."""
        sources = [
            (source.source_json, source.is_deleted, source.state and source.state.table_name) for source in self.sources
        ]
        files = [(file.path, file.parse_key, [chunk.hash for chunk in file.chunks]) for file in self.files]
        images = [image_id for chunk in self.chunks for _, image_id in chunk.image_files.values()]
        return compute_digest([self.code_version, sources, files, images])

    def list_store_files(self) -> set[str]:
        """Return the names of the files in the store's directory that this index refers to."""
        names = {source.state.table_name for source in self.sources if source.state} - {""}
        for chunk in self.chunks:
            names.add(f"{chunk.pack}{PACK_SUFFIX}")
            names.update(f"{chunk.pack}.{table}" for table in chunk.row_ranges)
        return names

    def count_skipped(self) -> Counter[str]:
        counts = Counter({"files in no known format": sum(bool(file.format_error) for file in self.files)})
        for chunk in self.chunks:
            counts.update(chunk.skipped)
        return +counts

    def list_invalid_lines(self, only: IndexedFile | None = None) -> Iterator[tuple[str, int, str]]:
        """Yield the path, the line number and the cause of each."""
        for file in [only] if only else self.files:
            lines_before = 0
            for chunk in file.chunks:
                for number, cause in chunk.invalid_lines:
                    yield file.path, lines_before + number, cause
                lines_before += chunk.lines

    def describe_corrupt_files(self, max_bad_line_share: float) -> str:
        """Return one sentence for each file whose share of invalid lines exceeds `max_bad_line_share`."""
        problems = []
        for file in self.files:
            invalid_count = sum(len(chunk.invalid_lines) for chunk in file.chunks)
            total = sum(chunk.lines - chunk.blank_lines for chunk in file.chunks)
            if invalid_count > max_bad_line_share * total:
                _, number, cause = next(self.list_invalid_lines(file))
                problems.append(
                    f"{file.path}: {invalid_count} of {total} lines are bad, more than max_bad_line_share "
                    f"({max_bad_line_share:g}). The first is line {number}: {cause}."
                )
        if len(problems) > MAX_LISTED_FILES:
            problems[MAX_LISTED_FILES:] = [f"{len(problems) - MAX_LISTED_FILES} more files exceed it too."]
        return "\n".join(problems)


def read_index(state: StateDirectory) -> StoreIndex | None:
    """Return None if the index is missing, was written by other code, or refers to a missing file."""
    index = read_cache(state.index, StoreIndex)
    if index is None or index.code_version != compute_code_version():
        return None
    return index if index.list_store_files() <= {path.name for path in state.trajectories.iterdir()} else None


def require_index(state: StateDirectory) -> StoreIndex:
    if (index := read_index(state)) is None:
        raise StateError(f"{state.root} has no index of raw records yet. Materialize raw_records first.")
    return index
