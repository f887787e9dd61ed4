"""The three steps of a batch: plan it, run each shard, and update state.json."""

import asyncio
import gc
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from distill_pipeline.core.outcomes import SUPERSEDED
from distill_pipeline.core.progress import format_count, format_status_counts
from distill_pipeline.core.records import get_timestamp
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction, append_line, sync_to_disk
from distill_pipeline.core.text import to_json
from distill_pipeline.errors import RunError
from distill_pipeline.migration import migrate
from distill_pipeline.rollout.abandoned_calls import collect_abandoned_calls
from distill_pipeline.rollout.directory import RolloutDirectory
from distill_pipeline.rollout.planning.jobs import Job
from distill_pipeline.rollout.planning.planner import AttemptPlanner
from distill_pipeline.rollout.planning.task_status import write_state
from distill_pipeline.rollout.report import BatchReport, RolloutSummary


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """A large plan is millions of objects and no garbage. Collecting them takes a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def run_batch(settings: Settings, log: LogFunction = print) -> RolloutSummary:
    """Run all three steps in this process."""
    settings = settings.model_copy(update={"shards": 1})
    shards, summary = plan_batch(settings, log)
    if shards:
        summary = finish_batch(settings, [run_shard(settings, 0, log)], log)
    if summary.batch.is_fatal:
        raise RunError(summary.batch.problem)
    return summary


@_pause_garbage_collector()
def plan_batch(settings: Settings, log: LogFunction) -> tuple[list[int], RolloutSummary]:
    """Return the shards that have jobs, and the tasks' current statuses."""
    state_directory = RolloutDirectory(settings.state_dir)
    with state_directory.lock(log):
        migrate(state_directory, log)
        if count := collect_abandoned_calls(state_directory.abandoned_calls):
            log(f"A terminated run abandoned {format_count(count, 'call')} in flight: maybe billed, but in no total.")
        planner = AttemptPlanner(settings)
        revalidations, attempts = planner.find_revalidations(), planner.take_all_jobs()
        stored = f", {format_count(len(revalidations), 'stored one')} to look at again" if revalidations else ""
        task_count = format_count(len(planner.selected_states), "task")
        log(f"{task_count}, {format_count(len(attempts), 'attempt')} due{stored}.")
        jobs: list[Job] = [*revalidations, *attempts]
        if jobs:
            planner.articles.validate_vocabulary()
        summary = RolloutSummary(BatchReport(), write_state(settings, planner, {job.state.task.id for job in attempts}))
        _append_corrections(state_directory, planner, log)
        if jobs:
            _repair_file_ends(state_directory)
        planner.save_indexes()
    return sorted({_get_shard(job.state.task.id, settings.shard_count) for job in jobs}), summary


def run_shard(settings: Settings, shard: int, log: LogFunction) -> BatchReport:
    from distill_pipeline.rollout.supervisor import Supervisor  # aiohttp is slow to import

    state_directory, shard_count = RolloutDirectory(settings.state_dir), settings.shard_count
    with state_directory.lock(log, shard, shard_count):
        # Planned again under the lock, because another materialization may have done the jobs since.
        with _pause_garbage_collector():
            planner = AttemptPlanner(settings)
        planner.keep_only(lambda task: _get_shard(task.id, shard_count) == shard)
        supervisor = Supervisor(settings, planner, len(range(shard, settings.concurrency, shard_count)), log)
        try:
            return asyncio.run(supervisor.run())
        except BaseException:
            if shard_count == 1:  # `finish_batch` will not run, and no other shard is writing
                write_state(settings, AttemptPlanner(settings))
            raise


@_pause_garbage_collector()
def finish_batch(settings: Settings, reports: Iterable[BatchReport], log: LogFunction) -> RolloutSummary:
    state_directory = RolloutDirectory(settings.state_dir)
    with state_directory.lock(log):
        _repair_file_ends(state_directory)
        planner = AttemptPlanner(settings)
        summary = RolloutSummary(sum(reports, BatchReport()), write_state(settings, planner))
        planner.save_indexes()
    batch = summary.batch
    if batch.revalidated_count:
        changes = f"Changed to: {format_status_counts(batch.changes)}." if batch.changes else "No grade changed."
        log(f"Looked at {format_count(batch.revalidated_count, 'stored attempt')} again. {changes}")
    if batch.rerun_tool_call_count:
        log(f"Replays executed {format_count(batch.rerun_tool_call_count, 'recorded tool call')} again.")
    statuses = f" ({format_status_counts(batch.statuses)})" if batch.attempts else ""
    log(f"{format_count(batch.attempts, 'attempt')}{statuses}: {batch.cost}.")
    for teacher in summary.tasks.teachers:
        if teacher.attempts:
            log(str(teacher))
    return summary


def _append_corrections(state_directory: RolloutDirectory, planner: AttemptPlanner, log: LogFunction) -> None:
    outcomes = {outcome.run_id + outcome.run_status: outcome for outcome in planner.corrections}.values()
    if not outcomes:
        return
    timestamp = get_timestamp()
    append_line(
        state_directory.outcomes, b"\n".join(to_json(replace(outcome, timestamp=timestamp)) for outcome in outcomes)
    )
    if superseded_count := sum(outcome.run_status == SUPERSEDED for outcome in outcomes):
        log(f"Edited tasks supersede {format_count(superseded_count, 'run')}.")


def _repair_file_ends(state_directory: RolloutDirectory) -> None:
    for path in (state_directory.records, state_directory.outcomes, state_directory.tool_calls):
        if path.exists():
            append_line(path, b"")
            sync_to_disk(path)


def _get_shard(task_id: str, shard_count: int) -> int:
    # Ranges of the hash, to match the byte ranges that StateDirectory.lock takes.
    return zlib.crc32(task_id.encode()) * shard_count >> 32
