"""Mark a run as failed once its process has died. Dagster would show it as started indefinitely."""

import functools
import socket
from contextlib import suppress

import dagster as dg
import psutil

PROCESS_TAG = "distill/process"
_UNFINISHED_STATUSES = [dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]


@functools.lru_cache(maxsize=1)  # once per run, not per step
def track_run_process(instance: dg.DagsterInstance, run_id: str) -> None:
    """Tag the run with this process, which must execute all its steps, and fail earlier runs that were killed."""
    instance.add_run_tags(run_id, {PROCESS_TAG: get_process_signature(psutil.Process())})
    fail_killed_runs(instance)


def fail_killed_runs(instance: dg.DagsterInstance) -> None:
    for listed_run in instance.get_runs(dg.RunsFilter(statuses=_UNFINISHED_STATUSES)):
        if not _is_process_dead(listed_run.tags.get(PROCESS_TAG, "")):
            continue
        # The run may have finished just after it was listed.
        if (run := instance.get_run_by_id(listed_run.run_id)) and not run.is_finished:
            message = "Its process was killed. Finished work is kept, and the next run resumes from it."
            instance.report_run_failed(run, message)


def get_process_signature(process: psutil.Process) -> str:
    # Process ids are reused, so the program's name is included.
    return f"{socket.gethostname()} {process.pid} {process.name()}"


def _is_process_dead(signature: str) -> bool:
    hostname, _, pid_and_name = signature.partition(" ")
    if hostname != socket.gethostname():
        return False
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(pid_and_name.partition(" ")[0]))
        return process.status() == psutil.STATUS_ZOMBIE or get_process_signature(process) != signature
    return True
