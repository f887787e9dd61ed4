"""Synchronize the append-only NDJSON files. Lines that several machines append concurrently are all kept.

Each log has a checkpoint: the prefix that the local file and the stored one are known to share. The local lines after
it are appended to the stored log, unless it has them already. `restore` then replaces them with the stored order.
"""

import io
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash

from distill_pipeline.core.remote import bucket as bucket_module
from distill_pipeline.core.remote.bucket import StateBucket, compute_chunk_digest, map_in_threads
from distill_pipeline.core.remote.manifest import Chunk, LogEntry, StateManifest
from distill_pipeline.core.storage import (
    LogFunction,
    StateDirectory,
    open_locked,
    read_cache,
    repair_partial_line,
    write_json,
)
from distill_pipeline.errors import StateError

_LOG_DIRECTORIES, _LOG_SUFFIX = ("distill", "memory"), ".ndjson"
MERGE_COUNT = 32  # this many small chunks become one, so that the manifest stays small
_hash_line = xxhash.xxh3_128_intdigest


class _LogCheckpoint(msgspec.Struct):
    entry: LogEntry = LogEntry()
    inode: int = 0


class _RunReference(msgspec.Struct):
    run_id: str | None = None


@dataclass
class _MergeCursor:
    """How far a log that has diverged from the stored one has been compared with it."""

    local_offset: int
    remote_offset: int
    stored_hashes: set[int] = field(default_factory=set)  # of the stored lines after the checkpoint


class LogSynchronizer:
    """The caller holds the lock on the checkpoint directory."""

    def __init__(self, bucket: StateBucket, state: StateDirectory, log: LogFunction) -> None:
        self._bucket, self._state_directory, self._log = bucket, state, log
        self._checkpoint_path = state.checkpoints / "logs.json"
        self._cursors: dict[tuple[str, tuple[int, int]], _MergeCursor] = {}  # by name and checkpoint position

    def list_names(self) -> list[str]:
        """The records come last, so that an outcome is never uploaded before its calls."""
        paths = [
            path for name in _LOG_DIRECTORIES for path in (self._state_directory.root / name).glob(f"*{_LOG_SUFFIX}")
        ]
        paths.sort(key=lambda path: path == self._state_directory.records)
        return [path.relative_to(self._state_directory.root).as_posix() for path in paths]

    def upload(self, names: Collection[str], guard: Callable[[StateManifest], None] | None = None) -> None:
        """Upload the new lines of the logs `names` in one commit. `guard` may raise to prevent the commit."""
        with ExitStack() as stack:
            snapshots: dict[str, tuple[BinaryIO, int]] = {}
            for name in names:
                with open_locked(path := self._state_directory.root / name) as file:
                    snapshots[name] = stack.enter_context(path.open("rb")), repair_partial_line(path, file.fileno())
            self._bucket.run_with_manifest(partial(self._upload_snapshots, snapshots, guard))

    def _upload_snapshots(
        self,
        snapshots: dict[str, tuple[BinaryIO, int]],
        guard: Callable[[StateManifest], None] | None,
        manifest: StateManifest,
    ) -> None:
        checkpoints = self._read_checkpoints()
        additions: dict[str, LogEntry] = {}  # the new chunks; with a new generation, they replace the stored ones
        for name, (file, size) in snapshots.items():
            checkpoint, remote = checkpoints.get(name, _LogCheckpoint()), manifest.get_log(name)
            generation, blocks = remote.generation, _read_blocks(file, checkpoint.entry.size, size)
            if len(_find_matching_chunks(file, checkpoint)) < len(checkpoint.entry.chunks):
                if not _can_replace(file, size, checkpoint.entry, remote):
                    raise self._build_conflict_error(name)
                generation, blocks = generation + 1, _read_blocks(file, 0, size)
            elif remote.generation != checkpoint.entry.generation:
                raise self._build_conflict_error(name)
            elif remote.size != checkpoint.entry.size:
                blocks = self._read_missing_lines(name, file, size, checkpoint.entry, remote)
            if chunks := tuple(map_in_threads(self._bucket.upload_chunk, blocks)):
                additions[name] = LogEntry(generation, chunks)

        def commit(current: StateManifest) -> None:
            if guard:
                guard(current)
            for name, addition in additions.items():
                entry, planned = current.get_log(name), manifest.get_log(name)
                if entry.generation == planned.generation == addition.generation:
                    current.logs[name] = LogEntry(entry.generation, entry.chunks + addition.chunks)
                elif entry.position == planned.position:
                    current.logs[name] = addition
                else:
                    raise self._build_conflict_error(name)

        committed = self._bucket.update_manifest(commit) if additions else manifest
        for name, (file, size) in snapshots.items():
            shared, planned = checkpoints.get(name, _LogCheckpoint()).entry, manifest.get_log(name)
            if cursor := self._cursors.get((name, shared.position)):
                cursor.local_offset = size
            if planned.position == shared.position and committed.get_log(name).size == size:
                checkpoints[name] = _LogCheckpoint(committed.get_log(name), os.fstat(file.fileno()).st_ino)
        write_json(self._checkpoint_path, checkpoints)
        for name, addition in additions.items():
            if addition.generation != manifest.get_log(name).generation:
                self._bucket.delete_chunks(manifest.get_log(name).chunks)
            self._merge_small_chunks(name, committed.get_log(name).chunks)

    def _build_conflict_error(self, name: str) -> StateError:
        return StateError(
            f"{self._state_directory.root / name} no longer extends its copy at {self._bucket.url}. Run again."
        )

    def _read_missing_lines(
        self, name: str, file: BinaryIO, size: int, shared: LogEntry, remote: LogEntry
    ) -> Iterator[bytes]:
        """Yield blocks of the local lines after the prefix `shared` that `remote` lacks."""
        cursor = self._cursors.setdefault((name, shared.position), _MergeCursor(shared.size, shared.size))
        if cursor.local_offset == size:
            return
        for block in self._download_blocks(remote, cursor.remote_offset):
            cursor.stored_hashes.update(map(_hash_line, io.BytesIO(block)))
        cursor.remote_offset = remote.size
        for block in _read_blocks(file, cursor.local_offset, size):
            if lines := [line for line in io.BytesIO(block) if _hash_line(line) not in cursor.stored_hashes]:
                yield b"".join(lines)

    def _merge_small_chunks(self, name: str, chunks: tuple[Chunk, ...]) -> None:
        parts = chunks[-MERGE_COUNT:]
        if len(parts) < MERGE_COUNT or len({part.merge_level for part in parts}) > 1:
            return
        if sum(part.size for part in parts) > bucket_module.CHUNK_BYTES:
            return
        data = b"".join(map_in_threads(self._bucket.download_chunk, parts))
        merged = self._bucket.upload_chunk(data, parts[0].merge_level + 1)

        def replace_parts(manifest: StateManifest) -> None:
            entry, start = manifest.get_log(name), len(chunks) - MERGE_COUNT
            if entry.chunks[start : len(chunks)] == parts:  # otherwise another writer has merged them
                manifest.logs[name] = LogEntry(
                    entry.generation, (*entry.chunks[:start], merged, *entry.chunks[len(chunks) :])
                )

        chunks = self._bucket.update_manifest(replace_parts).get_log(name).chunks
        if merged in chunks:
            self._bucket.delete_chunks(parts)
            self._merge_small_chunks(name, chunks)

    def restore(self, manifest: StateManifest, may_upload: Callable[[str], bool]) -> None:
        """Make each log equal to its stored copy, after uploading its new lines.

        A log that has new lines and does not satisfy `may_upload` is left as it is.
        """
        for name, remote in manifest.logs.items():
            if not is_log(name):
                raise bucket_module.DamagedStateError(self._bucket.url, f"{name!r} is not the path of a log")
            self._discard_incompatible_content(name, remote)
        if may_upload(self._state_directory.records.relative_to(self._state_directory.root).as_posix()):
            self._discard_repeated_attempts(manifest)
        for name in manifest.logs:
            shared = self._read_checkpoints().get(name, _LogCheckpoint()).entry
            if shared.position == manifest.logs[name].position:
                continue
            with open_locked(path := self._state_directory.root / name) as file:
                remote = manifest.logs[name]
                if (size := repair_partial_line(path, file.fileno())) > shared.size:
                    with path.open("rb") as snapshot:
                        if may_upload(name):
                            self._upload_snapshots({name: (snapshot, size)}, None, manifest)
                            remote = self._bucket.run_with_manifest(lambda current: current).get_log(name)
                        elif any(self._read_missing_lines(name, snapshot, size, shared, remote)):
                            continue
                file.truncate(shared.size)
                _write_blocks(file, self._download_blocks(remote, shared.size))
                self._write_checkpoint(name, _LogCheckpoint(remote, os.fstat(file.fileno()).st_ino))

    def _discard_incompatible_content(self, name: str, remote: LogEntry) -> None:
        """Reduce a log that was truncated, or rewritten on either side, to the prefix that it shares with `remote`."""
        checkpoint = self._read_checkpoints().get(name, _LogCheckpoint())
        if not checkpoint.entry.chunks:
            self._write_checkpoint(name, _LogCheckpoint(LogEntry(remote.generation)))
            return
        with open_locked(path := self._state_directory.root / name) as file, path.open("rb") as reader:
            size, inode = repair_partial_line(path, file.fileno()), os.fstat(file.fileno()).st_ino
            matching = LogEntry(checkpoint.entry.generation, _find_matching_chunks(reader, checkpoint))
            if matching == checkpoint.entry and remote.generation == matching.generation:
                if remote.size < matching.size:
                    raise bucket_module.DamagedStateError(self._bucket.url, f"{name} is shorter than it was")
                if inode != checkpoint.inode:
                    self._write_checkpoint(name, _LogCheckpoint(matching, inode))
                return
            if _can_replace(reader, size, checkpoint.entry, remote):
                return
            self._save_conflict(path, _read_blocks(reader, matching.size, size))
            if remote.generation != matching.generation:
                matching = LogEntry(remote.generation)
            file.truncate(matching.size)
            self._write_checkpoint(name, _LogCheckpoint(matching, inode))

    def _discard_repeated_attempts(self, manifest: StateManifest) -> None:
        """Remove the new lines of each attempt that another machine has since repeated under the same `run_id`.

        Merged, the calls of one could be published with the outcome of the other.
        """
        checkpoints, root = self._read_checkpoints(), self._state_directory.root
        names = [name for name in self.list_names() if root / name != self._state_directory.verdicts]
        offsets = {name: checkpoints.get(name, _LogCheckpoint()).entry.size for name in names}
        if all(manifest.get_log(name).size == offsets[name] for name in names):
            return
        local_lines = (line for name in names for line in _read_lines(root / name, offsets[name]))
        run_ids = {_hash_line(line): _parse_run_id(line) for line in local_lines}
        stored_hashes, repeated_run_ids = set(), set()
        for name in names if run_ids else []:
            for block in self._download_blocks(manifest.get_log(name), offsets[name]):
                for line in io.BytesIO(block):
                    if (line_hash := _hash_line(line)) in run_ids:
                        stored_hashes.add(line_hash)
                    elif run_id := _parse_run_id(line):
                        repeated_run_ids.add(run_id)
        discarded = {line_hash for line_hash, run_id in run_ids.items() if run_id in repeated_run_ids} - stored_hashes
        for name in names if discarded else []:
            with open_locked(path := root / name) as file:
                lines = list(_read_lines(path, offsets[name]))
                self._save_conflict(path, iter(lines))  # all of them, so that a kill after the next line loses none
                file.truncate(offsets[name])
                _write_blocks(file, (line for line in lines if _hash_line(line) not in discarded))

    def _save_conflict(self, path: Path, blocks: Iterator[bytes]) -> None:
        if first_block := next(blocks, None):
            with open_locked(conflict_path := path.with_suffix(".conflict")) as file:
                _write_blocks(file, chain([first_block], blocks))
            self._log(f"Lines of {path} conflict with its copy at {self._bucket.url}. They are in {conflict_path}.")

    def _download_blocks(self, entry: LogEntry, offset: int) -> Iterator[bytes]:
        chunks = list(entry.chunks)
        while chunks and offset >= chunks[0].size:
            offset -= chunks.pop(0).size
        for block in map_in_threads(self._bucket.download_chunk, chunks):
            yield block[offset:]
            offset = 0

    def _read_checkpoints(self) -> dict[str, _LogCheckpoint]:
        return read_cache(self._checkpoint_path, dict[str, _LogCheckpoint]) or {}

    def _write_checkpoint(self, name: str, checkpoint: _LogCheckpoint) -> None:
        write_json(self._checkpoint_path, self._read_checkpoints() | {name: checkpoint})


def is_log(name: str) -> bool:
    return name.endswith(_LOG_SUFFIX) and name.rpartition("/")[0] in _LOG_DIRECTORIES


def _find_matching_chunks(file: BinaryIO, checkpoint: _LogCheckpoint) -> tuple[Chunk, ...]:
    """Return the leading chunks of `checkpoint` that `file` still holds. For the same inode, the last one suffices."""
    chunks, descriptor, offset = checkpoint.entry.chunks, file.fileno(), 0

    def is_at(chunk: Chunk, start: int) -> bool:
        return compute_chunk_digest(os.pread(descriptor, chunk.size, start)) == chunk.digest

    is_same_inode = os.fstat(descriptor).st_ino == checkpoint.inode
    if chunks and is_same_inode and is_at(chunks[-1], checkpoint.entry.size - chunks[-1].size):
        return chunks
    for index, chunk in enumerate(chunks):
        if not is_at(chunk, offset):
            return chunks[:index]
        offset += chunk.size
    return chunks


def _can_replace(file: BinaryIO, size: int, shared: LogEntry, remote: LogEntry) -> bool:
    """Return whether a rewritten `file`, such as a migrated one, may replace `remote`. No line may be lost."""
    if remote.position != shared.position:
        return False
    return sum(block.count(b"\n") for block in _read_blocks(file, 0, size)) >= remote.line_count


def _read_blocks(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    """Yield the bytes from `start` to `end` in blocks of whole lines."""
    file.seek(start)
    while block := file.read(max(0, min(bucket_module.CHUNK_BYTES, end - file.tell()))):
        yield block if block.endswith(b"\n") else block + file.readline()


def _write_blocks(file: io.FileIO, blocks: Iterable[bytes]) -> None:
    with open(file.fileno(), "ab", closefd=False) as writer:  # unlike `file`, it completes a partial write
        writer.writelines(blocks)


def _read_lines(path: Path, start: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        yield from file


def _parse_run_id(line: bytes) -> str | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(line, type=_RunReference).run_id
    return None
