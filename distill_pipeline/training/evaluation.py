"""Run a student as the agent on held-out tasks, and score it beside the teacher and the earlier students."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import msgspec

from distill_pipeline.core.outcomes import FAILED, MAPPED, SKIPPED, UNGRADED, Outcome
from distill_pipeline.core.progress import format_count
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction, StateDirectory, write_atomically
from distill_pipeline.core.text import to_json
from distill_pipeline.errors import RunError
from distill_pipeline.models.budget import CostTotals, subtract_cost
from distill_pipeline.rollout.batch import run_batch
from distill_pipeline.rollout.planning.jobs import is_unfinished
from distill_pipeline.rollout.planning.planner import AttemptPlanner
from distill_pipeline.rollout.report import BatchReport
from distill_pipeline.tasks import Task
from distill_pipeline.training.evaluation_settings import (
    build_evaluation_settings,
    build_teacher_settings,
    disable_training_methods,
)
from distill_pipeline.training.evaluation_tasks import EvaluationTasks, select_evaluation_tasks
from distill_pipeline.training.fine_tuning import find_previous_student
from distill_pipeline.training.scores import EvaluationScore
from distill_pipeline.training.students import Student, find_trained_student, read_best_student

# A student can cause these errors, as with a prompt that outgrows its context or an answer that breaks the grader.
_STUDENT_FAULTS = ("tool", "request", "agent", "grader", "worker")


def evaluate_student(
    settings: Settings, log: LogFunction = print, student: Student | None = None
) -> dict[str, EvaluationScore]:
    """Return the scores of "student", "previous_student", "best_student" and "teacher", each on the tasks it answered.

    `student` defaults to the one that was trained on the latest version. An earlier student is omitted if it does not
    exist, or has answered no task.
    """
    student = student or find_trained_student(settings)
    students = {"student": student}
    if not student.spec.served_model_id and (directory := find_previous_student(student.directory)):
        students["previous_student"] = replace(student, directory=directory)
    if (best := read_best_student(settings)) and best.directory != student.directory:
        students["best_student"] = best
    runner = _EvaluationRunner(settings, select_evaluation_tasks(settings), log)
    student.save_spec()
    distinct_students = {each.directory: each for each in students.values()}
    by_directory = {directory: runner.run_student(each) for directory, each in distinct_students.items()}
    attempts = {name: by_directory[each.directory] for name, each in students.items()}
    attempts["teacher"] = runner.run_teacher()
    return {name: EvaluationScore.from_outcomes(list(runs.values())) for name, runs in attempts.items() if runs}


def read_current_attempts(settings: Settings) -> dict[str, Outcome]:
    """Return each task's first attempt by task id, if it is of the model, the agent and the grader in `settings`."""
    planner = AttemptPlanner(settings)
    scheduler, first_teacher = planner.scheduler, next(iter(planner.teachers))
    return {
        state.task.id: run
        for state in planner.selected_states
        for run in scheduler.select_counting_runs(state)
        if _is_first_attempt(run) and run.get_attempt().teacher_version == first_teacher
        if run.run_status != UNGRADED and (scheduler.has_current_agent(state, run) or is_unfinished(run))
        if run.get_attempt().answer is None or scheduler.has_current_grade(state, run) or is_unfinished(run)
    }


def _is_first_attempt(run: Outcome) -> bool:
    """Later samples and retries would bias a comparison."""
    return run.attempt is not None and run.slot == 0 and not run.attempt.is_escalated


class _EvaluationRunner:
    """Runs the batches of one evaluation, which share one budget."""

    def __init__(self, settings: Settings, evaluation_tasks: EvaluationTasks, log: LogFunction) -> None:
        self._settings = settings
        self._evaluation_tasks = evaluation_tasks
        self._log = log
        self._spend = CostTotals()

    def run_student(self, student: Student) -> dict[str, Outcome]:
        """Return the attempts of `student` by task id. Raise `RunError` if it is available, and they are incomplete."""
        tasks, spec = self._evaluation_tasks.tasks, student.spec
        project = self._settings.model_copy(update={"student_system_prompt": spec.system_prompt})
        state_dir = student.directory / ("test-runs" if self._evaluation_tasks.is_test else "runs")
        settings = _store_tasks(build_evaluation_settings(project, student.endpoint, state_dir, spec.is_student), tasks)
        if spec.served_model_id:  # a server samples by default
            settings = settings.model_copy(update={"temperature": 0.0})
        if not student.is_available:  # its stored answers are graded again, which needs no call
            settings = settings.model_copy(update={"budget_tokens": 0})
        self._log(f"{'Scoring' if student.is_available else 'Grading the stored answers of'} {student.name}.")
        try:
            report = self._run_batch(settings, is_quiet=not student.is_available)
        except RunError as error:
            hint = " Its settings are served_api_base and served_api_key." if student.api_base else ""
            raise RunError(f"{student.name} cannot be scored.{hint} {error}") from None

        def has_result(run: Outcome) -> bool:
            is_given_up = student.is_available and run.tries >= settings.max_tries
            return run.run_status != FAILED or run.fault in _STUDENT_FAULTS or is_given_up

        runs = read_current_attempts(settings)
        attempts = {task_id: run for task_id, run in runs.items() if has_result(run)}
        if student.is_available and len(attempts) < len(tasks):
            errors = (run.reason for task_id, run in runs.items() if task_id not in attempts)
            raise RunError(
                f"{student.name} has no result for {len(tasks) - len(attempts)} of {len(tasks)} tasks, so it gets no "
                f"score. {report.problem or report.stop_reason or next(errors, '')} The next evaluation "
                + ("starts over without served_revision." if spec.served_model_id and not spec.revision else "resumes.")
            )
        error_counts = Counter(run.reason for run in attempts.values() if run.run_status == FAILED)
        for reason, _ in error_counts.most_common(1):
            count = format_count(error_counts.total(), "error")
            self._log(f"Warning: {student.name} has {count}, counted as not passed. The commonest: {reason[:300]}")
        return attempts

    def run_teacher(self) -> dict[str, Outcome]:
        """Return the teacher's attempts by task id. A task that the project has too is paid for only there."""
        tasks, project_task_ids = self._evaluation_tasks.tasks, self._evaluation_tasks.project_task_ids
        project_runs = self._run_teacher_in_project(project_task_ids.values()) if project_task_ids else {}
        runs = {
            task_id: msgspec.structs.replace(project_runs[project_task_id], task_id=task_id)
            for task_id, project_task_id in project_task_ids.items()
            if project_task_id in project_runs
        }
        if other_tasks := [task for task in tasks if task.id not in project_task_ids]:
            state_dir = StateDirectory(self._settings.state_dir).students / "teacher"
            settings = _store_tasks(build_teacher_settings(self._settings, state_dir), other_tasks)
            self._log(f"Scoring the teacher, {settings.model_id}.")
            self._run_batch(settings)
            runs |= read_current_attempts(settings)
        attempts = {task_id: _undo_judge(run) for task_id, run in runs.items() if _has_teacher_result(run)}
        if not attempts:
            raise RunError(
                "The teacher has answered none of the tasks that the student is scored on. "
                + next((run.reason for run in runs.values()), "Check budget_usd and budget_tokens.")
            )
        if len(attempts) < len(tasks):
            self._log(f"The teacher has answered {len(attempts)} of {len(tasks)} tasks. Its score is on those.")
        return attempts

    def _run_teacher_in_project(self, task_ids: Collection[str]) -> dict[str, Outcome]:
        """Make the pending attempts at `task_ids` as `agent_runs` would, so that it finds them done."""
        settings = disable_training_methods(self._settings).model_copy(update={"task_ids": list(task_ids)})
        runs = read_current_attempts(settings)
        pending_ids = [task_id for task_id in task_ids if task_id not in runs or not _has_teacher_result(runs[task_id])]
        if not pending_ids:
            return runs
        self._log(f"Scoring the teacher, {settings.model_id}, on {len(pending_ids)} of `tasks`.")
        self._run_batch(settings.model_copy(update={"task_ids": pending_ids}))
        return read_current_attempts(settings)

    def _run_batch(self, settings: Settings, is_quiet: bool = False) -> BatchReport:
        report = run_batch(subtract_cost(settings, self._spend), (lambda _: None) if is_quiet else self._log).batch
        if settings.has_budget:
            self._spend += report.total
        return report


def _store_tasks(settings: Settings, tasks: list[Task]) -> Settings:
    """Write `tasks` into `settings.state_dir`, and return the settings that select exactly those."""
    path = StateDirectory(settings.state_dir).upstream_tasks
    with write_atomically(path, is_private=True) as temporary_path:
        temporary_path.write_bytes(to_json(tasks))
    return settings.model_copy(update={"tasks": [str(path)], "task_ids": []})


def _has_teacher_result(run: Outcome) -> bool:
    """A wrong answer after a tool error is FAILED, and counts as wrong for the teacher as it does for a student."""
    return run.run_status != FAILED or run.fault == "tool"


def _undo_judge(run: Outcome) -> Outcome:
    """Return `run` with the grader's verdict alone, as a student gets it. The judge scores only what has passed."""
    is_rejected_by_judge = run.run_status == SKIPPED and run.judge_score is not None
    return msgspec.structs.replace(run, run_status=MAPPED) if is_rejected_by_judge else run
