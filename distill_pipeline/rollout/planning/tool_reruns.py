"""Which recorded tool calls a job executes again, so that this can be announced before it happens."""

from collections.abc import Iterable

from distill_pipeline.core.progress import format_count
from distill_pipeline.rollout.planning.jobs import AttemptJob, Job
from distill_pipeline.rollout.planning.planner import AttemptPlanner
from distill_pipeline.rollout.tool_records import ToolCallRecord, ToolReplayPolicy


def read_tool_records(job: Job, planner: AttemptPlanner) -> list[ToolCallRecord]:
    """Return the tool calls that `job` can reuse: its run's own, else those of the run that it replaces."""
    records = planner.tool_calls.read(job.outcome.run_id)
    if isinstance(job, AttemptJob) and (records or not job.previous):
        return records
    source = job.previous if isinstance(job, AttemptJob) and job.previous else job.outcome
    return (records or planner.tool_calls.read(source.run_id))[: source.get_attempt().tool_call_count]


def get_tool_policy(job: AttemptJob, records: list[ToolCallRecord]) -> ToolReplayPolicy:
    previous, ends_in_error = job.previous, bool(records and records[-1].is_error)
    return ToolReplayPolicy(
        rebuilds_state=True,
        retries_all=bool(previous and previous.fault == "doubt"),
        retries_errors=ends_in_error or bool(previous and (previous.fault == "tool" or not job.is_resumed)),
        retries_stateful=bool(previous and job.state.find_changed_columns(previous)),
    )


def describe_tool_reruns(jobs: Iterable[Job], planner: AttemptPlanner) -> str:
    """Return a sentence with an upper bound on the recorded tool calls that `jobs` execute again, or ""."""
    call_count = unrecorded_run_count = 0
    for job in jobs:
        records = read_tool_records(job, planner)
        if isinstance(job, AttemptJob):
            # Only a worker can tell which tools were edited.
            is_edited = job.previous and not planner.scheduler.has_current_agent(job.state, job.previous)
            call_count += len(records if is_edited else get_tool_policy(job, records).select_executed(records))
            continue
        steps = job.steps
        if job.outcome.get_attempt().tool_call_count is None:
            unrecorded_run_count += bool(steps.grade_needs_replay or steps.changed_columns)
        if steps.must_compare:
            call_count += len(steps.get_compare_policy().select_executed(records))
        if steps.grade_needs_replay:
            call_count += len(ToolReplayPolicy(retries_all=steps.grade_needs_state).select_executed(records))
    parts = [f"up to {format_count(call_count, 'recorded tool call')}"] if call_count else []
    if unrecorded_run_count:
        parts.append(f"the tools of {format_count(unrecorded_run_count, 'run')} without recorded tool results")
    return f"Replays will execute {' and '.join(parts)} again." if parts else ""
