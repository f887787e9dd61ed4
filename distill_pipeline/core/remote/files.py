"""Synchronize every file under `state_dir` that is not an append-only log.

Only the lease's holder changes these. A gateway, which holds no lease, adds the images of its records.
"""

import os
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from threading import Lock

import msgspec

from distill_pipeline.core.remote import bucket as bucket_module
from distill_pipeline.core.remote.bucket import DamagedStateError, StateBucket, compute_chunk_digest, map_in_threads
from distill_pipeline.core.remote.logs import is_log
from distill_pipeline.core.remote.manifest import Chunk, FileEntry, StateManifest
from distill_pipeline.core.storage import StateDirectory, read_cache, write_json

# Locks, unfinished writes, and what belongs to one disk.
_EXCLUDED_NAMES, _EXCLUDED_SUFFIXES = ("lock", ".staging"), (".tmp", ".conflict")

FileIndex = dict[str, FileEntry]


class _FileCheckpoint(msgspec.Struct):
    index_name: str | None = None  # of the stored index that equals `files`
    files: FileIndex = {}


class _IndexChangedError(Exception):
    pass


class FileSynchronizer:
    """The caller holds the lock on the checkpoint directory."""

    def __init__(self, bucket: StateBucket, state: StateDirectory) -> None:
        self._bucket, self._state_directory = bucket, state
        self._checkpoint_path = state.checkpoints / "files.json"

    def read_index(self, manifest: StateManifest) -> FileIndex:
        if manifest.file_index is None:
            return {}
        index = msgspec.json.decode(self._bucket.download_chunk(manifest.file_index), type=FileIndex)
        for name, entry in index.items():
            if name.startswith("/") or ".." in PurePosixPath(name).parts or not _is_sibling(entry.link_target):
                raise DamagedStateError(self._bucket.url, f"the path {name!r} leads out of state_dir")
        return index

    def restore(self, manifest: StateManifest) -> None:
        """Download what is missing. If another disk has uploaded since the checkpoint, its files replace ours.

        A deletion is uploaded only if a step made it, or if it concerns the cache.
        """
        checkpoint, local_files = self._read_checkpoint(), self._scan()
        is_current = checkpoint.index_name == _get_index_name(manifest)
        index = checkpoint.files if is_current else self.read_index(manifest)
        if is_current:
            names = [name for name in index if name not in local_files and not self._is_derived(name)]
        else:
            names = [
                name
                for name in index
                if not _matches(self._state_directory.root / name, local_files.get(name), index[name])
            ]
        self.download(index, names)
        if is_current:
            return
        for name in local_files.keys() - index.keys():
            # An unannounced version may have the number of one that another disk has released since.
            path = self._state_directory.root / name
            if (
                name in checkpoint.files
                or self._is_derived(name)
                or path.is_relative_to(self._state_directory.datasets)
            ):
                path.unlink()
                with suppress(OSError):
                    os.removedirs(path.parent)
        write_json(self._checkpoint_path, _FileCheckpoint(_get_index_name(manifest), index))

    def download(self, index: FileIndex, names: list[str]) -> None:
        """Write the files `names`. All are downloaded before the first replaces its local copy."""
        root, pending_names = self._state_directory.root, set(names)
        # Versions share files by hard links, and so have the same entry.
        originals = {entry: root / name for name, entry in index.items() if name not in pending_names}
        originals = {entry: path for entry, path in originals.items() if self._is_immutable(path) and path.exists()}
        downloads, links = [], []
        for name in names:
            entry, path = index[name], root / name
            temporary_path = _prepare_temporary_path(path, root, self._state_directory.datasets)
            if entry.link_target:
                temporary_path.symlink_to(entry.link_target)
            elif self._is_immutable(path) and originals.setdefault(entry, temporary_path) != temporary_path:
                links.append((temporary_path, originals[entry]))
            else:
                downloads.append((temporary_path, entry))
        blocks = map_in_threads(self._bucket.download_chunk, [c for _, entry in downloads for c in entry.chunks])
        for temporary_path, entry in downloads:
            temporary_path.touch(0o600)
            with temporary_path.open("wb") as file:
                file.writelines(next(blocks) for _ in entry.chunks)
            temporary_path.chmod(entry.mode)
            os.utime(temporary_path, ns=(entry.mtime_ns, entry.mtime_ns))
        for temporary_path, original in links:
            temporary_path.hardlink_to(original)
        for name in sorted(names, key=lambda name: bool(index[name].link_target)):
            _get_temporary_path(root / name).replace(root / name)

    def upload(self, guard: Callable[[StateManifest], None]) -> None:
        """Upload the changes since the checkpoint in one commit. `guard` may raise to prevent the commit."""
        checkpoint, local_files = self._read_checkpoint(), self._scan()
        root, previous = self._state_directory.root, checkpoint.files
        files = {
            name: previous[name]
            for name, status in local_files.items()
            if _matches(root / name, status, previous.get(name))
        }
        if len(files) == len(local_files) == len(previous):
            return None
        return self._retry_commit(checkpoint, local_files, files, guard)

    def upload_recorded_images(self, guard: Callable[[StateManifest], None]) -> None:
        """Upload the new images of the records. They are immutable, so this needs no lease."""
        directory = self._state_directory.recorded_images
        if directory.exists():
            checkpoint, prefix = self._read_checkpoint(), directory.relative_to(self._state_directory.root).as_posix()
            names = {f"{prefix}/{path.name}" for path in directory.iterdir() if path.suffix not in _EXCLUDED_SUFFIXES}
            if not names <= checkpoint.files.keys():
                self._retry_commit(checkpoint, names | checkpoint.files.keys(), checkpoint.files, guard)

    def _retry_commit(
        self,
        checkpoint: _FileCheckpoint,
        local_files: Collection[str],
        unchanged: FileIndex,
        guard: Callable[[StateManifest], None],
    ) -> None:
        while True:
            with suppress(_IndexChangedError):  # by another shard or a gateway
                return self._bucket.run_with_manifest(partial(self._commit, checkpoint, local_files, unchanged, guard))

    def _commit(
        self,
        checkpoint: _FileCheckpoint,
        local_files: Collection[str],
        unchanged: FileIndex,
        guard: Callable[[StateManifest], None],
        manifest: StateManifest,
    ) -> None:
        is_current = checkpoint.index_name == _get_index_name(manifest)
        stored = checkpoint.files if is_current else self.read_index(manifest)
        stored_chunks = {chunk.digest: chunk for entry in stored.values() for chunk in entry.chunks}
        names = [name for name in local_files if name not in unchanged]
        entries = map_in_threads(partial(self._upload_file, dict(stored_chunks), {}), names)
        changed = {name: entry for name, entry in zip(names, entries, strict=True) if entry}
        index = {name: entry for name, entry in stored.items() if name in local_files or name not in checkpoint.files}
        index |= changed
        index_chunk = self._bucket.upload_chunk(msgspec.json.encode(index))

        def replace_index(current: StateManifest) -> None:
            guard(current)
            if current.file_index != manifest.file_index:
                raise _IndexChangedError
            current.file_index = index_chunk

        self._bucket.update_manifest(replace_index)
        write_json(self._checkpoint_path, _FileCheckpoint(index_chunk.name if is_current else "", unchanged | changed))
        self._bucket.delete_chunks({*list_chunks(stored), *filter(None, [manifest.file_index])} - {*list_chunks(index)})

    def _upload_file(self, known_chunks: dict[str, Chunk], locks: dict[str, Lock], name: str) -> FileEntry | None:
        """Upload the chunks that `known_chunks` lacks. Return None if another process has deleted the file."""
        path, chunks = self._state_directory.root / name, []
        if _is_internal_link(path):
            return FileEntry(link_target=str(path.readlink()))
        try:
            file = path.open("rb")
        except FileNotFoundError:
            return None
        with file:
            status = os.fstat(file.fileno())
            while block := file.read(bucket_module.CHUNK_BYTES):
                digest = compute_chunk_digest(block)
                with locks.setdefault(digest, Lock()):  # hard-linked files must get equal entries
                    if digest not in known_chunks:
                        known_chunks[digest] = self._bucket.upload_chunk(block)
                chunks.append(known_chunks[digest])
        return FileEntry(tuple(chunks), status.st_mtime_ns, stat.S_IMODE(status.st_mode))

    def _scan(self) -> dict[str, os.stat_result]:
        excluded_paths = set(
            map(
                str,
                (self._state_directory.checkpoints, self._state_directory.search, self._state_directory.root / "work"),
            )
        )

        def walk(directory: str, prefix: str) -> Iterator[tuple[str, os.stat_result]]:
            for item in os.scandir(directory):
                name = prefix + item.name
                if item.name in _EXCLUDED_NAMES or name.endswith(_EXCLUDED_SUFFIXES) or item.path in excluded_paths:
                    continue
                with suppress(FileNotFoundError):
                    if item.is_symlink() and _is_internal_link(Path(item.path)):
                        yield name, item.stat(follow_symlinks=False)
                    elif item.is_dir():  # also one that the user has moved to another disk and linked
                        yield from walk(item.path, f"{name}/")
                    elif item.is_file() and not is_log(name):
                        yield name, item.stat()

        return dict(walk(str(self._state_directory.root), ""))

    def _is_derived(self, name: str) -> bool:
        return name.partition("/")[0] in (self._state_directory.cache.name, self._state_directory.curated.name)

    def _is_immutable(self, path: Path) -> bool:
        return path.is_relative_to(self._state_directory.datasets)

    def _read_checkpoint(self) -> _FileCheckpoint:
        return read_cache(self._checkpoint_path, _FileCheckpoint) or _FileCheckpoint()


def list_chunks(index: FileIndex) -> list[Chunk]:
    return [chunk for entry in index.values() for chunk in entry.chunks]


def _get_index_name(manifest: StateManifest) -> str | None:
    return manifest.file_index.name if manifest.file_index else None


def _matches(path: Path, status: os.stat_result | None, entry: FileEntry | None) -> bool:
    if status is None or entry is None:
        return False
    if stat.S_ISLNK(status.st_mode):
        return str(path.readlink()) == entry.link_target
    return (status.st_size, status.st_mtime_ns) == (sum(chunk.size for chunk in entry.chunks), entry.mtime_ns)


def _is_sibling(link_target: str) -> bool:
    return "/" not in link_target and link_target != ".."


def _is_internal_link(path: Path) -> bool:
    return path.is_symlink() and _is_sibling(str(path.readlink()))


def _get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.download.tmp")


def _prepare_temporary_path(path: Path, root: Path, public_directory: Path) -> Path:
    """Create the directories of `path`. All under `root` but `public_directory` may hold unredacted text."""
    top_directory = root / path.relative_to(root).parts[0]
    if top_directory not in (path, public_directory):
        top_directory.mkdir(0o700, exist_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    _get_temporary_path(path).unlink(missing_ok=True)
    return _get_temporary_path(path)
