"""The current tasks with their stored runs: which runs must be revalidated, and which attempts are pending."""

import itertools
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from distill_pipeline.core import identity
from distill_pipeline.core.outcomes import FAILED, MAPPED, SKIPPED, SUPERSEDED, Outcome, read_outcomes
from distill_pipeline.core.records import CallRecord
from distill_pipeline.core.settings import Settings
from distill_pipeline.errors import InputError
from distill_pipeline.migration.attempts import CurrentTask, upgrade_attempts
from distill_pipeline.rollout.agent_loader import find_agent_path
from distill_pipeline.rollout.agents.articles import ArticleSupport
from distill_pipeline.rollout.directory import RolloutDirectory
from distill_pipeline.rollout.generation.agreement import apply_agreement
from distill_pipeline.rollout.generation.selection import find_input_columns, require_evidence, select_usable_tasks
from distill_pipeline.rollout.planning.call_index import CallIndex
from distill_pipeline.rollout.planning.jobs import (
    AttemptJob,
    RevalidationJob,
    TaskState,
    is_round_student_pass,
    is_unfinished,
)
from distill_pipeline.rollout.planning.matching import match_runs
from distill_pipeline.rollout.planning.scheduler import AttemptScheduler
from distill_pipeline.rollout.planning.versions import (
    DependencyChecker,
    SettingsVersions,
    compute_settings_versions,
    compute_teacher_versions,
    get_task_kind,
)
from distill_pipeline.rollout.task_columns import compute_column_hashes
from distill_pipeline.rollout.tool_records import ToolCallRecord
from distill_pipeline.rollout.workers.pool import build_worker_environment
from distill_pipeline.rollout.workers.protocol import RevalidationSteps
from distill_pipeline.tasks import Task, load_tasks, select_tasks
from distill_pipeline.tasks.generated import list_generated_tasks, read_writer_calls
from distill_pipeline.tasks.task import GENERATED_ID_PREFIX

RECENT_RUN_COUNT = 200


class AttemptPlanner:
    def __init__(self, settings: Settings) -> None:
        """Read the tasks and the stored runs. Nothing is written."""
        self._settings = settings
        state_directory, tasks = RolloutDirectory(settings.state_dir), load_tasks(settings)
        if settings.agent and tasks:
            find_agent_path(settings.agent)
        self.articles = ArticleSupport(settings, tasks)
        model_ids = (teacher.model_id for teacher in settings.teachers)
        self.teachers = dict(zip(compute_teacher_versions(settings), model_ids, strict=True))
        self._versions: dict[object, SettingsVersions] = {}
        writer_calls = read_writer_calls(state_directory)
        tasks = [task for task in tasks if not task.is_generated] + list_generated_tasks(writer_calls)
        # The runs of every task are revalidated, but only the selected tasks get new attempts.
        self.states = self.selected_states = self._create_states(tasks)
        self.all_states = self.states  # those of other shards too
        by_id = {state.task.id: state for state in self.states}
        if settings.task_ids:
            self.selected_states = [by_id[task.id] for task in select_tasks(tasks, settings.task_ids)]
        if not settings.agent:
            _require_expected([state.task for state in self.selected_states if not state.task.is_generated])

        self.calls = CallIndex(state_directory.records, state_directory.call_index, CallRecord, is_needed=bool(tasks))
        self.tool_calls = CallIndex(
            state_directory.tool_calls, state_directory.tool_call_index, ToolCallRecord, is_needed=bool(tasks)
        )
        self._outcomes, superseded = read_outcomes(state_directory.outcomes) if tasks else ({}, set())

        def describe_task(task_id: str) -> CurrentTask | None:
            if not (state := by_id.get(task_id)):
                return None
            versions, column_hashes = state.versions, compute_column_hashes(state.task)
            return CurrentTask(state.task, state.key, column_hashes, versions.agent, versions.grader, state.grading_key)

        vocabulary = self.articles.vocabulary
        upgraded = upgrade_attempts(self._outcomes, self.calls, settings, vocabulary, self.teachers, describe_task)
        self._outcomes |= {run.run_id: run for run in upgraded}
        own_runs = [run for run in self._outcomes.values() if run.attempt]
        # Lines that follow from the files alone, such as for a renumbered or edited task. `plan_batch` appends them.
        matched, unmatched = match_runs(self.states, own_runs, superseded)
        self.corrections = [run for run in upgraded if run.run_id not in superseded] + matched
        self._removed_states = [state for run in unmatched if (state := self._create_removed_state(run))]
        if writer_calls:
            self.corrections += self.apply_agreement(self.states)
        if writer_calls and not settings.task_ids:
            given = [state for state in self.states if not state.task.is_generated]
            generated = select_usable_tasks(settings, writer_calls, given)[: settings.generated_task_count]
            self.selected_states = given + [by_id[task.id] for task in generated]
            if generated:
                require_evidence(settings)
        checker = DependencyChecker(build_worker_environment(settings), own_runs)
        self.scheduler = AttemptScheduler(settings, self.teachers, self._outcomes, self.calls, checker)

    def keep_only(self, is_kept: Callable[[Task], bool]) -> None:
        self.states, self.selected_states, self._removed_states = (
            [state for state in states if is_kept(state.task)]
            for states in (self.states, self.selected_states, self._removed_states)
        )

    def save_indexes(self) -> None:
        self.calls.save()
        self.tool_calls.save()

    def find_revalidations(self) -> list[RevalidationJob]:
        jobs = [self._find_revalidation(state, run, False) for state in self.states for run in state.runs]
        jobs += [self._find_revalidation(state, run, True) for state in self._removed_states for run in state.runs]
        return list(filter(None, jobs))

    def take_jobs(self, teacher: int, is_generated: bool = False) -> list[AttemptJob]:
        """Return the pending jobs of `teacher` for the given tasks, or for the generated ones."""
        states = [state for state in self.selected_states if state.task.is_generated == is_generated]
        jobs = [job for state in states for job in self.scheduler.take_jobs(state, teacher)]
        # Retries go last, so that they cannot starve new tasks.
        return sorted(jobs, key=lambda job: job.is_resumed)

    def take_all_jobs(self) -> list[AttemptJob]:
        """Return the jobs of every teacher, except those that depend on the results of these."""
        rounds = itertools.product((False, True), range(len(self.teachers)))
        return [job for is_generated, teacher in rounds for job in self.take_jobs(teacher, is_generated)]

    def deselect_incomplete_tasks(self) -> list[str]:
        """Deselect the generated tasks that lack a column which the agent has now read. Return those columns."""
        columns = find_input_columns([state for state in self.states if not state.task.is_generated])
        missing = {state: columns - state.task.fields.keys() for state in self.states if state.task.is_generated}
        names = {name for state in self.selected_states for name in missing.get(state, ())}
        self.selected_states = [state for state in self.selected_states if not missing.get(state)]
        return sorted(names)

    def apply_agreement(self, states: list[TaskState]) -> list[Outcome]:
        """Grade the runs of generated tasks by their votes. Return the lines that outcomes.ndjson lacks."""
        lines: list[Outcome] = []
        for state in states:
            if state.needs_agreement and (changed := {run.run_id: run for run in apply_agreement(state.runs)}):
                state.runs = [changed.get(run.run_id, run) for run in state.runs]
                self._outcomes |= changed
                lines += changed.values()
        return lines

    def add_result(self, state: TaskState, outcome: Outcome) -> None:
        state.open_jobs = tuple(job for job in state.open_jobs if job.outcome.run_id != outcome.run_id)
        self.scheduler.finished_run_ids.add(outcome.run_id)
        index = next((index for index, run in enumerate(state.runs) if run.run_id == outcome.run_id), len(state.runs))
        if outcome.run_status == SUPERSEDED:
            state.superseded_runs += (state.runs.pop(index),)
        else:
            state.runs[index : index + 1] = [outcome]
            self._outcomes[outcome.run_id] = outcome

    def estimate_pass_rate(self) -> float:
        """Return a low estimate of the first teacher's pass rate, from its latest first samples."""
        teacher, results = next(iter(self.teachers)), list[bool]()
        for run in reversed(self._outcomes.values()):
            attempt = run.attempt
            is_first = attempt and attempt.teacher_version == teacher and not (run.slot or attempt.is_declined)
            is_given = not (run.is_sample or run.task_id.startswith(GENERATED_ID_PREFIX))
            if is_first and is_given and run.run_status in (MAPPED, SKIPPED):
                results.append(run.run_status == MAPPED)
                if len(results) == RECENT_RUN_COUNT:
                    break
        return sum(results) / (len(results) + 2)

    def _create_states(self, tasks: list[Task]) -> list[TaskState]:
        states, key_counts = [], Counter[str]()
        for task in tasks:
            key = identity.compute_task_key(task.prompt, task.file_hashes())
            key_counts[key] = (duplicate_index := key_counts.get(key, 0)) + 1
            states.append(self._create_state(task, key, duplicate_index))
        return states

    def _create_state(self, task: Task, key: str, duplicate_index: int) -> TaskState:
        if (versions := self._versions.get(kind := get_task_kind(task))) is None:
            versions = self._versions[kind] = compute_settings_versions(self._settings, task, self.articles)
        grading_key = identity.compute_grading_key(versions.grader, task.id, task.expected, task.fields)
        needs_agreement = task.is_generated and not self._settings.judge_model
        return TaskState(task, key, duplicate_index, versions, grading_key, needs_agreement)

    def _create_removed_state(self, run: Outcome) -> TaskState | None:
        """Return the state of a task that has left its file, if the current grader is the one for that task."""
        stored = run.task
        if not stored or run.is_sample or stored.agent != self._settings.agent:
            return None
        if stored.folder and not (Path(stored.folder).is_dir() and (stored.agent or self.articles.vocabulary)):
            return None
        task = Task(stored.id, stored.prompt, stored.expected, stored.fields, stored.folder)
        state = self._create_state(task, run.get_attempt().task_key, 0)
        state.runs.append(run)
        return state

    def _find_revalidation(self, state: TaskState, run: Outcome, is_removed: bool) -> RevalidationJob | None:
        settings, scheduler, attempt = self._settings, self.scheduler, run.get_attempt()
        is_graded = attempt.answer is None or scheduler.has_current_grade(state, run)
        has_teacher = attempt.teacher_version in self.teachers
        is_compared = (
            scheduler.has_current_agent(state, run)
            or scheduler.is_outdated(state, run)
            or is_removed
            or not (has_teacher or is_round_student_pass(run))
        )
        if is_graded and is_compared and run.run_status != FAILED and not (attempt.columns_read or settings.regrade):
            return None  # fast path for the common case

        changed_columns = [] if is_removed else state.find_changed_columns(run)
        must_compare = bool(changed_columns or not is_compared)
        must_grade = attempt.answer is not None and (settings.regrade or not is_graded)
        if is_unfinished(run):
            must_grade |= run.fault == "doubt" and attempt.answer is not None and settings.allow_low_pass_rate
            if must_compare:
                return None  # it is resumed
        elif run.run_status == FAILED:
            may_retry = run.tries < settings.max_tries or settings.retry_skipped
            must_grade, must_compare = must_grade or may_retry, must_compare and (may_retry or not is_graded)
        if not (must_grade or must_compare) or not scheduler.has_required_records(run):
            return None

        basis = run.grading
        has_same_key = basis is not None and basis.key == state.grading_key
        steps = RevalidationSteps(
            must_compare=must_compare,
            must_grade=must_grade,
            may_keep_grade=has_same_key
            and bool(basis and basis.reads_state)
            and run.run_status != FAILED
            and not settings.regrade,
            changed_columns=changed_columns,
            has_teacher=has_teacher,
        )
        teacher = list(self.teachers).index(attempt.teacher_version) if has_teacher else None
        outcome = run if is_graded or is_unfinished(run) else replace(run, tries=0)
        return RevalidationJob(state, outcome, self._explain_regrade(state, run), teacher, steps, run)

    def _explain_regrade(self, state: TaskState, run: Outcome) -> str:
        if not (run.grading and run.grading.key) or self.scheduler.has_current_grade(state, run):
            return "regrade is set" if self._settings.regrade else "it has no grade of the current grader"
        stored, task = run.task, state.task
        is_edited = stored and (stored.id, stored.expected, stored.fields) != (task.id, task.expected, task.fields)
        return "the task's row changed" if is_edited else "the grader's code, data or settings changed"


def _require_expected(tasks: list[Task]) -> None:
    for task in tasks:
        if not task.folder and not task.expected:
            raise InputError(
                f"The task '{task.id}' has no 'expected' answer. Add one, name its column in `task_columns`, "
                "or set `agent` to a file with a grader."
            )
