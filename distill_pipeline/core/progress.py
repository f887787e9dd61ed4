"""Report the progress of a long job: a progress bar on a terminal, and periodic log lines elsewhere."""

import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Self

# The display label of each stored status. The stored names are Tablassert's.
STATUS_LABELS = {
    "MAPPED": "passed",
    "SKIPPED": "wrong answer",
    "FAILED": "error",
    "UNGRADED": "not graded",
    "SUPERSEDED": "superseded",
    "RUNNING": "running",
    "PENDING": "waiting",
}
_COUNTABLE_LABELS = ("wrong answer", "error")
# The interval between log lines doubles each time, so that the log of a long job stays short.
INITIAL_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 15, 300
_MAX_RATE_SAMPLES, _MIN_RATE_SAMPLES = 200, 6


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_status_counts(statuses: Mapping[str, int]) -> str:
    """Format the counts in `statuses` as, for example, "3 passed, 1 wrong answer"."""
    counts_by_label = {
        STATUS_LABELS.get(status, status.lower()): statuses.get(status, 0) for status in STATUS_LABELS | dict(statuses)
    }
    parts = [
        format_count(count, label) if label in _COUNTABLE_LABELS else f"{count:,} {label}"
        for label, count in counts_by_label.items()
        if count
    ]
    return ", ".join(parts) or "none"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class ProgressReporter(ExitStack):
    """A context manager that reports progress. It limits its own output, so call `update` on every change."""

    def __init__(
        self, description: str, log: Callable[[str], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__()
        self._description, self._log, self._clock = description, log, clock
        self._samples: deque[tuple[float, int]] = deque(maxlen=_MAX_RATE_SAMPLES)
        self._interval = INITIAL_INTERVAL_SECONDS
        self._next_log_time = clock() + self._interval
        self._update_bar: Callable[[int, int, str], None] | None = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._update_bar = self._open_bar()
        return self

    def update(self, done: int, total: int, note: str = "") -> None:
        now = self._clock()
        if done > (self._samples[-1][1] if self._samples else 0):
            self._samples.append((now, done))
        if not self._update_bar and now < self._next_log_time:
            return
        remaining_seconds = self._estimate_remaining_seconds(total, now)
        note = "; ".join(
            filter(None, [note, f"about {format_duration(remaining_seconds)} left" if remaining_seconds else ""])
        )
        if self._update_bar:
            self._update_bar(done, total, note)
        else:
            self._interval = min(2 * self._interval, MAX_INTERVAL_SECONDS)
            self._next_log_time = now + self._interval
            self._log(f"{self._description}: {done:,} of {total:,}" + (f" ({note})" if note else ""))

    def _estimate_remaining_seconds(self, total: int, now: float) -> float | None:
        """Extrapolate the rate since the first result, which excludes startup. Return None while it is unstable."""
        if len(self._samples) < _MIN_RATE_SAMPLES:
            return None
        (start, first), (middle, half), (_, done) = (
            self._samples[0],
            self._samples[len(self._samples) // 2],
            self._samples[-1],
        )
        earlier, later = (middle - start) / (half - first), (now - middle) / (done - half)
        is_stable = earlier <= 2 * later and later <= 2 * earlier
        return (total - done) * (now - start) / (done - first) if is_stable else None

    def _open_bar(self) -> Callable[[int, int, str], None]:
        from rich import console, progress  # slow to import, and only a terminal needs it

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(" of "),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        task = bar.add_task(self._description, total=None, note="")
        self.enter_context(bar)
        return lambda done, total, note: bar.update(task, completed=done, total=total, note=note)
