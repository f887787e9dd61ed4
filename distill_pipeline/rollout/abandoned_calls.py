"""Count the model calls that were in flight when a materialization was terminated. They may be billed unrecorded."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distill_pipeline.core.storage import write_atomically

_TOTAL_NAME = "total"


class InFlightCounter:
    """Keeps the number of calls in flight in a file of its own in `directory`, so that it survives kill -9."""

    def __init__(self, directory: Path) -> None:
        self.count = 0
        self._path = directory / uuid.uuid4().hex
        self._descriptor: int | None = None

    @contextmanager
    def track_call(self) -> Iterator[None]:
        self._add(1)
        try:
            yield
        except Exception:  # a cancelled call is no Exception, and stays counted
            self._add(-1)
            raise
        self._add(-1)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            if not self.count:
                self._path.unlink()

    def _add(self, change: int) -> None:
        self.count += change
        if self._descriptor is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        os.pwrite(self._descriptor, b"%10d" % self.count, 0)


def count_abandoned_calls(directory: Path) -> int:
    """Return the total over all materializations."""
    return sum(int(path.read_bytes() or 0) for path in directory.glob("[!.]*"))


def collect_abandoned_calls(directory: Path) -> int:
    """Add the counters of terminated materializations to the total, and return their sum. Call it under the lock."""
    paths = [path for path in directory.glob("[!.]*") if path.name != _TOTAL_NAME]
    new_count = sum(int(path.read_bytes() or 0) for path in paths)
    if paths:
        with write_atomically(directory / _TOTAL_NAME) as temporary_path:
            temporary_path.write_text(str(count_abandoned_calls(directory)))
        for path in paths:
            path.unlink()
    return new_count
