"""Bring the trajectory store up to date with the raw files."""

import shutil
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path

import msgspec

from distill_pipeline.core.identity import compute_code_version
from distill_pipeline.core.images.store import ImageStore
from distill_pipeline.core.parallel import map_in_processes, split_into_batches, start_processes
from distill_pipeline.core.parquet import write_table
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.core.storage import LogFunction, StateDirectory, write_atomically
from distill_pipeline.core.text import compute_digest, compute_file_digest, to_json
from distill_pipeline.errors import InputError, StateError
from distill_pipeline.ingest import archive, chunks
from distill_pipeline.ingest.chunks import FileSignature, IndexedFile, read_signature
from distill_pipeline.ingest.containers import is_packed, open_lines
from distill_pipeline.ingest.detection import UnknownFormatError, detect_file_format
from distill_pipeline.ingest.formats import FORMATS, records
from distill_pipeline.ingest.images import has_current_images
from distill_pipeline.ingest.index import IndexedSource, StateSnapshot, StoreIndex, read_index
from distill_pipeline.ingest.sources import (
    OUTCOMES_NAME,
    SourceFile,
    get_cost_factor,
    get_state_path,
    list_source_files,
)
from distill_pipeline.ingest.store import sync_pack
from distill_pipeline.migration import migrate

MAX_CAUSE_CHARS = 300


def update_index(settings: Settings, log: LogFunction = print) -> StoreIndex:
    """Parse what is new in our records and in `settings.sources`."""
    state, redactor = StateDirectory(settings.state_dir), Redactor.from_settings(settings)
    with state.lock(log):
        migrate(state, log)
        manifest, previous = archive.read_manifest(state.imported), read_index(state)
        if previous is None:  # other code may have written what is there
            shutil.rmtree(state.trajectories, ignore_errors=True)
            state.trajectories.mkdir(mode=0o700, parents=True)
        files = list_source_files(state, settings.sources, manifest)
        index = StoreIndex(compute_code_version(), _IndexPlanner(previous, state).plan_sources(files))
        if index != previous or any(source.state and source.state.is_pending for source in index.sources):
            _parse_pending_files(index, files, manifest, state, log)
            _update_archive(index, manifest, state)
            _save_index(index, state, redactor)
            kept_ids = archive.read_manifest(state.imported).image_ids
            ImageStore(state).prune_imported(kept_ids.union(*(chunk.image_ids for chunk in index.chunks)))
    _report_unknown_files(index, redactor, log)
    for path, number, cause in islice(index.list_invalid_lines(), 5):
        cause = redactor.redact_text(cause)[:MAX_CAUSE_CHARS]
        log(f"Skipped {path}, line {number}: {cause}. All bad lines are listed in {state.bad_lines}.")
    return index


def forget_files(settings: Settings, path: Path) -> list[str]:
    """Delete the stored copies of the file at `path`, or of the files below it. Return their paths."""
    state = StateDirectory(settings.state_dir)
    with state.lock():
        manifest = archive.read_manifest(state.imported)
        stored = [name for name, copy in manifest.files.items() if archive.is_under(name, copy, path)]
        if not stored:
            raise InputError(f"{state.imported} has no copy of {path}.")
        forgotten = [
            name
            for name in stored
            if not Path(name).exists()
            or not any(archive.is_under(name, manifest.files[name], source.path) for source in settings.sources)
        ]
        if not forgotten:
            raise InputError(f"{path} still exists, so the next run would read it again. Delete it or move it first.")
        # The caches hold the same text, in files that other sources share.
        state.curation.unlink(missing_ok=True)
        for directory in (state.trajectories, state.search):
            shutil.rmtree(directory, ignore_errors=True)
        for name in forgotten:
            del manifest.files[name]
        manifest.forgotten_paths = sorted({*manifest.forgotten_paths, *forgotten})
        archive.write_manifest(state.imported, manifest)
        ImageStore(state).prune_imported(manifest.image_ids)  # the next run imports those of the other files again
    return forgotten


@cache
def _get_parse_settings(source: Source) -> Source:
    """Return `source` without the keys that curation applies, so that a change of those parses no file again."""
    keys = {"format", "messages", "task_id", "keep_deleted"}
    keys |= set() if source.outcomes else {"outcome", "expected", "pass_value"}
    return Source(path=source.path, **source.model_dump(include=keys))


class _IndexPlanner:
    """Builds a new index that keeps what is still valid of `previous`."""

    def __init__(self, previous: StoreIndex | None, state: StateDirectory) -> None:
        sources = previous.sources if previous else []
        self._files = {file.path: file for source in sources for file in source.files}
        self._states = {source.state.path: source.state for source in sources if source.state}
        self._copy_sizes = archive.read_copy_sizes(state.imported)
        self._list_image_ids = cache(ImageStore(state).list_ids)
        self._describe_source = cache(self._describe_source_uncached)
        self._read_siblings = cache(self._read_siblings_uncached)

    def plan_sources(self, files: list[SourceFile]) -> list[IndexedSource]:
        return [self._plan_deleted(file, file.copy) if file.copy else self._plan_existing(file) for file in files]

    @staticmethod
    def _describe_source_uncached(source: Source) -> tuple[str, str]:
        parse_settings = _get_parse_settings(source).model_dump_json(exclude={"path", "keep_deleted"})
        return source.model_dump_json(exclude_defaults=True), parse_settings

    @staticmethod
    def _read_siblings_uncached(directory: Path) -> tuple[FileSignature, FileSignature]:
        return read_signature(get_state_path(directory)), read_signature(directory / OUTCOMES_NAME)

    def _plan_existing(self, entry: SourceFile) -> IndexedSource:
        path, (source_json, parse_settings) = entry.path, self._describe_source(entry.source)
        # These are read before the calls' signature, so that no outcome is newer than the calls read with it.
        state_signature, outcomes_signature = siblings = self._read_siblings(path.parent)
        dependencies = [read_signature(other) for each in FORMATS.values() for other in each.companion_files(path)]
        file = self._plan_file(path, compute_digest([parse_settings, dependencies]), read_signature(path))
        may_be_records = siblings != (FileSignature(), FileSignature())
        if not file.format and (may_be_records or file.signature.size > chunks.CHUNK_BYTES):
            file.format = entry.source.format or _detect_unpacked_format(entry)  # else a worker detects it
        if archive.should_keep(entry.source, file.format) and not self._has_copies(file):
            file.chunks, file.is_parsed = [], not file.signature.size
        result = IndexedSource(source_json, str(entry.source.path), file)
        if file.format == records.FORMAT_NAME and may_be_records:
            result.outcomes = self._plan_file(path.with_name(OUTCOMES_NAME), "", outcomes_signature)
            result.outcomes.format = records.FORMAT_NAME
            result.state = StateSnapshot(str(get_state_path(path.parent)), state_signature)
            if (known := self._states.get(result.state.path)) and known.signature == state_signature:
                result.state.table_name = known.table_name
        return result

    def _plan_file(self, path: Path, parse_key: str, signature: FileSignature) -> IndexedFile:
        known = self._files.get(str(path))
        if known is None or known.parse_key != parse_key or not signature.size or self._has_stale_images(known):
            return IndexedFile(str(path), parse_key, signature, is_parsed=not signature.size)
        if known.signature == signature:
            return msgspec.structs.replace(known)
        valid = known.find_valid_chunks(signature)
        return IndexedFile(str(path), parse_key, signature, known.format if valid else "", valid, False, bool(valid))

    def _plan_deleted(self, entry: SourceFile, copy: archive.ArchivedFile) -> IndexedSource:
        source_json, parse_settings = self._describe_source(entry.source)
        if not all(map(self._copy_sizes.get, copy.chunk_hashes)):
            raise StateError(
                f"{entry.path} was deleted, and its stored copy is missing. Restore the state directory's imported/ "
                f"from a backup, or give up its rows with `distill-pipeline forget`."
            )
        file = IndexedFile(str(entry.path), compute_digest([parse_settings, []]), FileSignature(), copy.format)
        known = self._files.get(file.path)
        if known and known.parse_key == file.parse_key and [own.hash for own in known.chunks] == copy.chunk_hashes:
            file.chunks, file.is_parsed = known.chunks, True
        return IndexedSource(source_json, str(entry.source.path), file, is_deleted=True)

    def _has_stale_images(self, file: IndexedFile) -> bool:
        chunks_with_images = (chunk for chunk in file.chunks if chunk.image_ids or chunk.image_files)
        return not all(has_current_images(chunk, self._list_image_ids()) for chunk in chunks_with_images)

    def _has_copies(self, file: IndexedFile) -> bool:
        return all(self._copy_sizes.get(chunk.hash) == chunk.copy_size for chunk in file.chunks)


def _detect_unpacked_format(entry: SourceFile) -> str:
    with suppress(UnknownFormatError):
        if entry.path.exists() and not is_packed(entry.path):
            with open_lines(entry.path) as file:
                return detect_file_format(file, entry.source.model_copy(update={"path": entry.path}))
    return ""


def _parse_pending_files(
    index: StoreIndex,
    entries: list[SourceFile],
    manifest: archive.ArchiveManifest,
    state: StateDirectory,
    log: LogFunction,
) -> None:
    work_bytes = sum(
        (file.signature.size - (file.chunks[-1].end if file.chunks else 0) if file.signature.size else 1 << 20)
        * get_cost_factor(file.format)
        for file in index.files
        if not file.is_parsed
    )
    start_processes("distill_pipeline.ingest.scanner", work_bytes)
    # Imported here: polars is slow to load, and a run with nothing new does not need it.
    from distill_pipeline.ingest.scanner import ScanJob, scan_chunks

    jobs: list[tuple[IndexedFile, ScanJob]] = []
    for source, entry in zip(index.sources, entries, strict=True):
        for file in source.files:
            if not file.is_parsed:
                settings = _get_parse_settings(entry.source).model_copy(update={"path": Path(file.path)})
                ranges = _list_ranges(file, entry.copy, state)
                copy = manifest.files.get(file.path)
                kept_files = copy.image_files if copy and archive.should_keep(entry.source, copy.format) else {}
                jobs += [
                    (file, ScanJob(settings, entry.source.path, kept_files, path, file.format, *offsets))
                    for path, *offsets in ranges
                ]
                file.is_parsed = True
    batches = split_into_batches([job for _, job in jobs], lambda job: job.stop - job.start, chunks.CHUNK_BYTES // 4)
    scan = partial(scan_chunks, Path.cwd(), StateDirectory(state.root.absolute()))
    results = map_in_processes(scan, batches, "Reading chunks", log, work_bytes)
    for source in index.sources:
        if source.state and source.state.is_pending:
            _parse_state(source.state, state)
    pending_files = (file for file, _ in jobs)
    for batch in results:
        sync_pack(state.trajectories, batch[0].chunk.pack)
        for result, file in zip(batch, pending_files, strict=False):
            file.chunks = [*file.chunks, result.chunk]
            file.format, file.is_appendable, file.format_error = (
                result.format,
                result.is_appendable,
                result.format_error,
            )


def _list_ranges(
    file: IndexedFile, copy: archive.ArchivedFile | None, state: StateDirectory
) -> list[tuple[Path, int, int, int]]:
    """Return the input path, start offset, stop offset and input size of each chunk that must be parsed."""
    if copy:
        paths = [archive.get_copy_path(state.imported, chunk_hash) for chunk_hash in copy.chunk_hashes]
        return [(path, 0, size, size) for path in paths for size in [path.stat().st_size]]
    path, size = Path(file.path), file.signature.size
    is_divisible = size > chunks.CHUNK_BYTES and file.format and not FORMATS[file.format].read_session
    step = chunks.CHUNK_BYTES if is_divisible and not is_packed(path) else size
    starts = range(file.chunks[-1].end if file.chunks else 0, size, step)
    return [(path, start, min(start + step, size), size) for start in starts]


def _parse_state(snapshot: StateSnapshot, state: StateDirectory) -> None:
    from distill_pipeline.ingest.runs.tablassert_state import read_state_table

    path = Path(snapshot.path)
    name, table = f"{compute_file_digest(path)}.state", read_state_table(path)
    # If it changed meanwhile, it may describe calls that were not read. The next run reads it.
    if read_signature(path) == snapshot.signature:
        write_table(state.trajectories / name, table, is_private=True, compression="lz4", statistics=False)
        snapshot.table_name = name


def _update_archive(index: StoreIndex, manifest: archive.ArchiveManifest, state: StateDirectory) -> None:
    """List the copies of existing files. A deleted file whose content now has another name was only renamed."""
    existing = {
        source.file.path: archive.describe_file(source.root, source.file.format, source.file.chunks)
        for source in index.sources
        if not source.is_deleted and source.file.chunks and all(chunk.copy_size for chunk in source.file.chunks)
    }
    contents = {tuple(copy.chunk_hashes) for copy in existing.values()}
    obsolete = {
        source.file.path
        for source in index.sources
        if not source.is_deleted or tuple(manifest.files[source.file.path].chunk_hashes) in contents
    }
    index.sources = [source for source in index.sources if not (source.is_deleted and source.file.path in obsolete)]
    files = {path: copy for path, copy in manifest.files.items() if path not in obsolete} | existing
    if files != manifest.files:
        forgotten_paths = [path for path in manifest.forgotten_paths if path not in files]
        archive.write_manifest(state.imported, archive.ArchiveManifest(files, forgotten_paths))


def _save_index(index: StoreIndex, state: StateDirectory, redactor: Redactor) -> None:
    with write_atomically(state.bad_lines) as temporary, temporary.open("wb") as file:
        for path, number, cause in index.list_invalid_lines():
            line = {"file": path, "line": number, "cause": redactor.redact_text(cause)[:MAX_CAUSE_CHARS]}
            file.write(to_json(line) + b"\n")
    with write_atomically(state.index, is_private=True) as temporary:
        temporary.write_bytes(to_json(index))
    used = index.list_store_files() | {state.index.name}
    for store_file in list(state.trajectories.iterdir()):
        if store_file.name not in used and store_file.is_file():
            store_file.unlink()


def _report_unknown_files(index: StoreIndex, redactor: Redactor, log: LogFunction) -> None:
    """A directory may hold other files too. A source with no readable file is an error."""
    unknown = [source for source in index.sources if source.file.format_error]
    readable_roots = {source.root for source in index.sources if any(chunk.lines for chunk in source.file.chunks)}
    for source in unknown:
        if source.file.path == source.root or source.root not in readable_roots:
            raise InputError(f"{source.file.path} {redactor.redact_text(source.file.format_error)}.")
    for source in unknown[:3]:
        log(f"Left out {source.file.path}, which {redactor.redact_text(source.file.format_error)}.")
