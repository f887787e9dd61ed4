"""The status of every task: state.json, and the counts that a materialization reports."""

from collections import Counter
from collections.abc import Container
from functools import cache
from typing import Any

import msgspec

from distill_pipeline.core.outcomes import FAILED, MAPPED, PENDING, RUNNING, SKIPPED, UNGRADED, Outcome
from distill_pipeline.core.records import get_pmc_id
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import read_state, write_json
from distill_pipeline.core.text import compute_digest
from distill_pipeline.rollout.abandoned_calls import count_abandoned_calls
from distill_pipeline.rollout.directory import RolloutDirectory
from distill_pipeline.rollout.planning.jobs import TaskState, gives_row, may_be_invalid_task
from distill_pipeline.rollout.planning.planner import AttemptPlanner
from distill_pipeline.rollout.report import TaskStatusSummary, TeacherScore, normalize_note

_STATUS_PRECEDENCE = (MAPPED, FAILED, UNGRADED, SKIPPED)


class _TaskRow(msgspec.Struct, gc=False):
    """One task in state.json."""

    pmc_id: str
    status: str
    notes: str
    attempts: int
    score: float | None
    run_id: str
    is_sample: bool


def write_state(settings: Settings, planner: AttemptPlanner, running: Container[str] = ()) -> TaskStatusSummary:
    """Update state.json, and keep other tools' tasks and keys. `running` has the ids of the tasks that start now."""
    redactor = Redactor.from_settings(settings)
    redact = cache(redactor.redact_text)
    scores = {version: TeacherScore(model_id) for version, model_id in planner.teachers.items()}
    selected = set(planner.selected_states) if len(planner.selected_states) < len(planner.states) else None
    state_directory, rows = RolloutDirectory(settings.state_dir), {}
    given_up = ungraded = error_count = withheld_count = 0
    for task_state in planner.states:
        runs = planner.scheduler.select_counting_runs(task_state)
        if selected is not None and task_state not in selected and not runs:
            continue
        samples = planner.scheduler.count_samples(task_state, runs)
        row = rows[redactor.redact_id(task_state.task.id)] = _build_row(task_state, runs, samples)
        row.notes, row.status = redact(row.notes), RUNNING if task_state.task.id in running else row.status
        _add_to_scores(scores, runs)
        if row.status == FAILED:
            given_up += all(run.tries >= settings.max_tries for run in runs if run.run_status == FAILED)
            is_selected = selected is None or task_state in selected
            errors = [run for run in runs if run.fault not in ("", "tool", "doubt")]
            error_count += is_selected and not all(may_be_invalid_task(task_state, run) for run in errors)
        for run in task_state.runs:
            ungraded += run.run_status == UNGRADED
        if not settings.enough_passes or sum(map(gives_row, runs)) < settings.enough_passes:
            withheld_count += sum(run.fault in ("tool", "doubt") and run.tries < settings.max_tries for run in runs)
    if rows:
        _update_file(state_directory, msgspec.to_builtins(rows))
    if selected is not None:
        rows = {
            name: rows[name]
            for name in (redactor.redact_id(task_state.task.id) for task_state in planner.selected_states)
        }

    failures: Counter[str] = Counter()
    examples: dict[str, str] = {}
    notes = Counter((row.status, row.notes) for row in rows.values() if row.status in (SKIPPED, FAILED))
    for (status, note), count in notes.items():
        failures[examples.setdefault(status + normalize_note(note), f"{status}: {note}")] += count
    return TaskStatusSummary(
        task_statuses=dict(Counter(row.status for row in rows.values())),
        commonest_failures=failures.most_common(8),
        commonest_error=next((text for text, _ in failures.most_common() if text.startswith(FAILED)), ""),
        error_count=error_count,
        withheld_count=withheld_count,
        abandoned_call_count=count_abandoned_calls(state_directory.abandoned_calls),
        given_up=given_up,
        ungraded=ungraded,
        teachers=list(scores.values()),
        data_version=compute_digest(rows),
    )


def _build_row(task_state: TaskState, runs: list[Outcome], samples: int) -> _TaskRow:
    task, attempts = task_state.task, len(task_state.runs) + len(task_state.superseded_runs)
    if not runs:
        return _TaskRow(get_pmc_id(task.id), PENDING, "", attempts, None, "", task.is_sample)
    # The latest round of samples determines the task's status.
    latest = (
        runs[-1] if samples == 1 else min(runs[-samples:], key=lambda run: _STATUS_PRECEDENCE.index(run.run_status))
    )
    assert latest.attempt
    lacks_samples = latest.run_status == SKIPPED and len(runs) < samples and not latest.attempt.is_declined
    status = PENDING if lacks_samples or latest.run_status == UNGRADED else latest.run_status
    return _TaskRow(get_pmc_id(task.id), status, latest.reason, attempts, latest.score, latest.run_id, task.is_sample)


def _add_to_scores(scores: dict[str, TeacherScore], runs: list[Outcome]) -> None:
    tried, solved = [], []
    for run in runs:
        attempt = run.attempt
        if attempt is None or attempt.is_declined or attempt.teacher_version not in scores:
            continue
        score = scores[version := attempt.teacher_version]
        score.input_tokens += attempt.tokens[0]
        score.output_tokens += attempt.tokens[1]
        score.usd += attempt.usd
        if run.run_status not in (MAPPED, SKIPPED) and run.fault != "tool":
            continue
        score.attempts += 1
        if version not in tried:
            tried.append(version)
            score.tasks += 1
        if run.run_status == MAPPED:
            score.passes += 1
            if version not in solved:
                solved.append(version)
                score.solved += 1


def _update_file(state_directory: RolloutDirectory, own_rows: dict[str, dict[str, Any]]) -> None:
    state = read_state(state_directory.state)
    records = state["records"]
    if not own_rows.items() <= records.items():
        run_ids = {row["run_id"] for row in own_rows.values()} - {""}
        for name in [
            name for name, row in records.items() if name not in own_rows and str(row.get("run_id")) in run_ids
        ]:
            del records[name]  # the id that a task had before it was renumbered
        records |= own_rows
        statuses = Counter(str(record.get("status")).lower() for record in records.values())
        metrics = {status.lower(): statuses[status.lower()] for status in (MAPPED, SKIPPED, FAILED, PENDING)}
        state["pmc_ids"] = [task_id for task_id in records if get_pmc_id(task_id)]
        state["metrics"] = (state.get("metrics") or {}) | metrics
        write_json(state_directory.state, state)
