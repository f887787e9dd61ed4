"""The paths under state_dir, and the locks and atomic writes that keep it consistent."""

import errno
import fcntl
import io
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from distill_pipeline.core.text import to_json, to_strict_json
from distill_pipeline.errors import StateError

LogFunction = Callable[[str], None]

_LOCK_SPAN = 1 << 30


class StateDirectory:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.state = root / "state.json"
        self.records = root / "distill" / "records.ndjson"
        self.outcomes = root / "distill" / "outcomes.ndjson"
        self.imported = root / "imported"  # copies of logs that their tools rotate
        self.recorded_images = root / "distill" / "images"
        self.imported_images = self.imported / "images"
        self.articles = root / "articles"
        self.curated = root / "curated"
        self.runs = self.curated / "runs.parquet"
        self.curation_version = self.curated / "version.json"  # of the settings and reviews behind `runs`
        self.bad_lines = root / "bad_lines.ndjson"
        self.datasets = root / "datasets"
        self.latest = self.datasets / "latest"
        self.students = root / "students"
        self.rounds = root / "rounds"  # the progress of `round_count`
        self.checkpoints = root / "sync"  # what this disk shares with `state_url`
        self.pushed = root / "pushed.json"
        self.upstream_tasks = root / "upstream_tasks.json"  # the value of `tasks_asset`

        # History that the raw files do not hold. Unlike the cache, it cannot be rebuilt.
        self.remembered_outcomes = root / "memory" / "outcomes.parquet"
        self.remembered_splits = root / "memory" / "splits.parquet"
        self.former_splits = root / "memory" / "splits-of-format-1.parquet"  # until the first table after an upgrade
        self.former_identities = root / "memory" / "identities-of-format-2.json"  # until their runs are found
        self.run_id_aliases = root / "memory" / "run_ids.json"  # the published id of a run whose own id changed
        self.verdicts = root / "memory" / "verdicts.ndjson"
        self.generated_tasks = root / "memory" / "generated_tasks.ndjson"
        self.judgements = root / "memory" / "judgements.ndjson"

        self.cache = root / "cache"
        self.trajectories = self.cache / "store"  # not redacted, so only its owner can read it
        self.index = self.trajectories / "index.json"
        self.curation = self.cache / "curation.json"
        self.selection = self.cache / "selection.parquet"
        self.locations = self.cache / "locations.parquet"
        self.search = self.cache / "search"
        self.steps = self.cache / "steps"
        self.scanned = self.cache / "scanned.json"
        self.release = self.cache / "release.json"
        self.release_status = self.cache / "release_status.json"
        self.agent_spend = self.cache / "agent_spend.json"  # see `budget.save_cost`
        self.call_index = self.cache / "calls.msgpack"

    @contextmanager
    def lock(self, log: LogFunction = print, shard: int = 0, shard_count: int = 1) -> Iterator[None]:
        """Acquire the exclusive lock on the directory, and block until it is available.

        `shard` of `shard_count` locks only its byte range of the lock file. The shards of one run thus run in parallel,
        and two runs never hold the same tasks, however each is sharded. The kernel releases a killed process's lock.
        """
        self.root.mkdir(parents=True, exist_ok=True)
        start, end = (_LOCK_SPAN * edge // shard_count for edge in (shard, shard + 1))
        with (self.root / "lock").open("a") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, end - start, start)
            except BlockingIOError, PermissionError:
                log(f"Another run is using {self.root}. Waiting for it.")
                fcntl.lockf(file, fcntl.LOCK_EX, end - start, start)
            self._restrict_record_permissions()
            with translate_disk_full_error(self.root):
                yield

    def _restrict_record_permissions(self) -> None:
        """Make the unredacted text owner-only, since it holds secrets. A migration or a copy can widen its mode."""
        for path in [*self.records.parent.glob("*"), self.imported, self.trajectories]:
            with suppress(PermissionError, FileNotFoundError):  # another user's, or a writer's temporary file
                if (mode := path.stat().st_mode) & 0o077:
                    path.chmod(mode & 0o700)

    def versions(self) -> list[Path]:
        directories = [path for path in self.datasets.glob("v*") if path.name[1:].isdecimal()]
        return sorted(directories, key=lambda path: int(path.name[1:]))


@contextmanager
def translate_disk_full_error(directory: Path) -> Iterator[None]:
    """Raise `StateError` for ENOSPC and EDQUOT. Libraries wrap the `OSError`, and keep only its text."""
    try:
        yield
    except Exception as error:
        if not any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise
        raise StateError(
            f"The disk of {directory} is full. Free some space, and run again: finished work is kept."
        ) from None


@contextmanager
def write_atomically(path: Path, is_private: bool = False) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` when the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.tmp")
    try:
        if is_private:
            temporary_path.touch(0o600)
        elif path.exists():  # a private file stays private
            temporary_path.touch()
            shutil.copymode(path, temporary_path)
        yield temporary_path
        sync_to_disk(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(msgspec.json.format(to_json(value)) + b"\n")


def read_cache(path: Path, value_type: Any) -> Any:
    """Decode the JSON file `path` as `value_type`. Return None if it is missing or invalid."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=value_type)
    except FileNotFoundError, msgspec.DecodeError:
        return None


def read_state(path: Path) -> dict[str, Any]:
    """Read a state.json, ours or Tablassert's. Raise `StateError` if it is corrupt, so that nothing overwrites it."""
    if not path.exists():
        return {"records": {}}
    advice = "The file was left unchanged: repair it, or move it away."
    try:
        state = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StateError(f"{path} is corrupt: {error}. {advice}") from None
    records = state.get("records") if isinstance(state, dict) else None
    if not isinstance(records, dict) or not all(isinstance(record, dict) for record in records.values()):
        raise StateError(f"{path} is corrupt: 'records' must map each task id to an object. {advice}")
    return state


@contextmanager
def open_locked(path: Path) -> Iterator[io.FileIO]:
    """Open `path` for appending, under an exclusive lock. A new file is readable only by its owner."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with open(path, "a+b", buffering=0, opener=open_private) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else a migration replaced it while we waited
                yield file
                return


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def append_line(path: Path, line: bytes) -> None:
    """Append `line` atomically, also among concurrent writers. An empty `line` only repairs a partial last line."""
    with open_locked(path) as file:
        size = repair_partial_line(path, file.fileno())
        pending = memoryview(line + b"\n" if line else b"")
        try:
            while pending:
                pending = pending[file.write(pending) :]
        except OSError:
            file.truncate(size)
            raise


def repair_partial_line(path: Path, descriptor: int) -> int:
    """Move a partial last line, which a killed writer left, to a `.torn` file. Return the size of `path`."""
    size = start = os.fstat(descriptor).st_size
    if not size or os.pread(descriptor, 1, size - 1) == b"\n":
        return size
    tail = b""
    while start and b"\n" not in tail:
        start = max(0, size - 2 * len(tail) - 65536)
        tail = os.pread(descriptor, size - start, start)
    tail = tail.rpartition(b"\n")[2]
    try:
        to_strict_json(tail)
    except ValueError:
        with open(path.with_suffix(".torn"), "ab", opener=open_private) as torn:
            torn.write(tail + b"\n")
        os.ftruncate(descriptor, size - len(tail))
        return size - len(tail)
    return size + os.write(descriptor, b"\n")
