"""Collect everything that is displayed of one run."""

from dataclasses import dataclass
from itertools import accumulate

from distill_pipeline.core.messages.rendering import clear_failures, remove_reasoning
from distill_pipeline.core.messages.trajectory import Trajectory
from distill_pipeline.core.redaction.runs import redact_runs
from distill_pipeline.review.conversations import (
    ConversationView,
    GradingView,
    TurnView,
    build_views,
    mark_redacted_turns,
    to_side_call_views,
)
from distill_pipeline.review.project import ReviewProject, RunTable
from distill_pipeline.review.run_store import RunRow
from distill_pipeline.review.tasks import TaskCatalog, read_stored_outcome

MAX_PAGE_CHARS, TURN_OVERHEAD_CHARS = 600_000, 1000


@dataclass
class RunDetails:
    conversation: ConversationView
    grading: GradingView
    load_error: str  # why the trajectory could not be loaded


def load_run_details(project: ReviewProject, tasks: TaskCatalog, table: RunTable, run: RunRow) -> RunDetails:
    load_error = ""
    (trajectory,) = table.trajectories.read([run])
    if isinstance(trajectory, Exception):
        load_error, trajectory = project.redactor.redact_text(str(trajectory)), Trajectory(messages=[])
    settings = table.summary.settings  # as they were at curation
    if settings["train_on_failed_steps"]:
        trajectory = clear_failures(trajectory)
    side_calls = to_side_call_views(table.trajectories.read_side_calls(run))
    grading = GradingView(trajectory.answer, trajectory.expected, run["reason"] or "", side_calls)
    if run["is_own"]:  # it has a task and an outcome line
        outcome = read_stored_outcome(project.state_directory.outcomes, run["run_id"])
        grading.answer, grading.traceback = outcome.answer, outcome.traceback
        if run["reject_reason"] != "superseded" and (task := tasks.get_configured_tasks().get(run["task_id"])):
            grading.expected = task.expected
    ((conversation, grading),) = build_views([(trajectory, grading)], project.redactor)
    if run["redacted_turns"]:
        unredacted = trajectory if settings["keep_reasoning"] else remove_reasoning(trajectory)
        mark_redacted_turns(conversation, *redact_runs(project.redactor.create_batch(), [unredacted]))
    return RunDetails(conversation, grading, load_error)


def limit_turns(turns: list[TurnView]) -> list[TurnView]:
    """Return the leading `turns` that fit in MAX_PAGE_CHARS, which a browser lays out without a delay."""
    sizes = accumulate(TURN_OVERHEAD_CHARS + sum(map(len, turn.iter_texts())) for turn in turns)
    return turns[: max(1, sum(size <= MAX_PAGE_CHARS for size in sizes))]
