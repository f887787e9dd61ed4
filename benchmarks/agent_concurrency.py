"""Throughput and memory of smolagents attempts at a concurrency of 1,024, against a provider that answers in 5 s."""

import threading
from contextlib import suppress

import psutil

from benchmarks.agent_speed import AGENT_RUNS, CALLS_PER_TASK, calls_per_second, provider, with_tasks
from benchmarks.measure import measure_command, print_row

CONCURRENCY, DELAY_SECONDS, TASKS_PER_SLOT = 1024, 5, 6


def measure_memory_gb() -> float:
    """Return the proportional set size of all descendants, which counts a page that forked workers share once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e9


def main() -> None:
    task_count, sizes = CONCURRENCY * TASKS_PER_SLOT, []
    # Once, in the last round of tasks: reading it from a thousand processes takes seconds.
    timer = threading.Timer(
        (TASKS_PER_SLOT - 1) * CALLS_PER_TASK * DELAY_SECONDS, lambda: sizes.append(measure_memory_gb())
    )
    with provider(DELAY_SECONDS) as address:
        settings = {"tasks": "tasks.csv", "model_id": "teacher", "api_base": address, "concurrency": CONCURRENCY}
        timer.start()
        measure_command(AGENT_RUNS, with_tasks(task_count), should_sample_memory=False, **settings)
        rate = calls_per_second(address, CALLS_PER_TASK * task_count, DELAY_SECONDS)
    timer.join()
    print_row(f"{rate:.0f} calls/s", f"{rate * DELAY_SECONDS / CONCURRENCY:.0%} of the limit", f"{sizes[0]:.1f} GB")


if __name__ == "__main__":
    main()
