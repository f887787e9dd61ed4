"""Run periodic tasks in background threads, and interrupt the main thread when one keeps failing."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from distill_pipeline.errors import StateError


class _WatchdogInterrupt(KeyboardInterrupt):
    """asyncio and the stages already stop cleanly on a `KeyboardInterrupt`, and none treats it as a task's error."""


class PeriodicTask:
    """Calls `action` every `interval` seconds while the `with` block runs."""

    def __init__(self, action: Callable[[], object], interval: float) -> None:
        self._action, self._interval = action, interval
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self.last_success_time = time.monotonic()
        self.error: Exception | None = None  # of the latest call

    def _run(self) -> None:
        while not self._stop_event.wait(self._interval):
            try:
                self._action()
            except Exception as error:
                self.error = error
            else:
                self.error, self.last_success_time = None, time.monotonic()

    @property
    def is_failing(self) -> bool:
        return self.error is not None and not self._stop_event.is_set()

    def __enter__(self) -> PeriodicTask:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()  # no join: a request to an unresponsive store may take minutes


@contextmanager
def interrupt_on_failure(get_failure: Callable[[], str | None], interval: float) -> Iterator[None]:
    """Interrupt the block and raise `StateError` as soon as `get_failure` returns a message."""
    failures: list[str] = []
    lock, is_active = threading.Lock(), True

    def check() -> None:
        with lock:
            if is_active and not failures and (message := get_failure()):
                failures.append(message)
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def interrupt(*_: object) -> NoReturn:
        raise _WatchdogInterrupt

    previous_handler = signal.signal(signal.SIGUSR1, interrupt)
    try:
        try:
            with PeriodicTask(check, interval):
                yield
        finally:
            with lock:
                is_active = False
    except BaseException:
        if not failures:
            raise
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    if failures:
        raise StateError(failures[0])
