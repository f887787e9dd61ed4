"""Spread CPU-bound jobs over the cores."""

import gc
import importlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor

from distill_pipeline.core.progress import ProgressReporter
from distill_pipeline.core.storage import LogFunction

# Memory grows with each process, and past this the disk is the limit.
MAX_PROCESSES = 8
# Starting the processes takes as long as reading this much.
MIN_PARALLEL_BYTES = 256 << 20
_ENVIRONMENT = {
    "POLARS_MAX_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Each batch needs the memory that the last one freed. Giving it back to the system costs a page fault per page.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


def map_in_processes[Job, Result](
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    what: str,
    log: LogFunction,
    work_bytes: int,
    max_processes: int = MAX_PROCESSES,
) -> Iterator[Result]:
    """Start the jobs, and return their results in order. The caller may do other work before it reads them."""
    if len(jobs) < 2 or work_bytes < MIN_PARALLEL_BYTES:
        return map(function, jobs)
    return _report_progress(_get_executor(max_processes).map(function, jobs), len(jobs), what, log)


def start_processes(module: str, work_bytes: int) -> None:
    """For work that is about to be spread: let the processes start and import its module meanwhile."""
    if work_bytes >= MIN_PARALLEL_BYTES:
        _get_executor(MAX_PROCESSES).map(_import_module, [module] * MAX_PROCESSES)


def split_into_batches[Job](jobs: Sequence[Job], size_of: Callable[[Job], int], batch_size: int) -> list[list[Job]]:
    """Small jobs together, in their order. A batch ends with the job that fills it."""
    batches: list[list[Job]] = []
    size = batch_size
    for job in jobs:
        if size >= batch_size:
            batches.append([])
            size = 0
        batches[-1].append(job)
        size += size_of(job)
    return batches


def _get_executor(max_processes: int) -> Executor:
    import loky  # unlike multiprocessing, it neither forks polars' threads nor imports Dagster again

    return loky.get_reusable_executor(
        min(loky.cpu_count(), max_processes),
        initializer=_prepare_process,
        initargs=(os.getpid(),),
        env=_ENVIRONMENT,
    )


def _import_module(module: str) -> None:
    importlib.import_module(module)


def _report_progress[Result](results: Iterator[Result], total: int, what: str, log: LogFunction) -> Iterator[Result]:
    with ProgressReporter(what, log) as progress:
        for done, result in enumerate(results, 1):
            progress.update(done, total)
            yield result


def _prepare_process(parent: int) -> None:
    gc.set_threshold(1_000_000)  # jobs make millions of small objects and hardly any cycles

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
