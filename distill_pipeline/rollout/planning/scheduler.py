"""Which attempts are pending for a task: its samples, `enough_passes`, the stronger teachers, and retries."""

import itertools
from collections.abc import Container

from msgspec.structs import replace

from distill_pipeline.core import identity
from distill_pipeline.core.dependencies import SETTINGS_KEY, encode_dependencies
from distill_pipeline.core.outcomes import FAILED, MAPPED, SKIPPED, UNGRADED, Attempt, Outcome
from distill_pipeline.core.records import CallRecord, get_pmc_id
from distill_pipeline.core.settings import Settings
from distill_pipeline.rollout.generation.agreement import count_required_attempts
from distill_pipeline.rollout.planning.call_index import CallIndex
from distill_pipeline.rollout.planning.jobs import (
    AttemptJob,
    TaskState,
    gives_row,
    is_round_student_pass,
    is_unfinished,
)
from distill_pipeline.rollout.planning.versions import DependencyChecker
from distill_pipeline.rollout.task_columns import compute_column_hashes


class AttemptScheduler:
    def __init__(
        self,
        settings: Settings,
        teachers: dict[str, str],
        used_run_ids: Container[str],
        calls: CallIndex[CallRecord],
        dependencies: DependencyChecker,
    ) -> None:
        """`teachers` maps each teacher's version to its model_id, in order."""
        self._settings = settings
        self._teachers = teachers
        self._versions = list(teachers)
        self._has_round_student = identity.ROUND_STUDENT_VERSION in teachers  # it is then the last
        self._used_run_ids = used_run_ids
        self._calls = calls
        self._is_current = dependencies.is_current
        self.scheduled_run_ids: set[str] = set()  # since the outcomes were read
        self.finished_run_ids: set[str] = set()  # their calls are not in the index yet

    def has_required_records(self, run: Outcome) -> bool:
        """An attempt that was not recorded gave no data, so it is pending again once `distill` is on."""
        if run.run_status == FAILED and is_unfinished(run):
            return run.is_recorded == self._settings.distill
        if not self._settings.distill:
            return True
        return run.is_recorded and (
            run.run_id in self.finished_run_ids or self._calls.has_all(run.run_id, run.call_indexes)
        )

    def has_current_agent(self, state: TaskState, run: Outcome) -> bool:
        return self._is_current(run.get_attempt().dependencies, state.versions.agent)

    def is_outdated(self, state: TaskState, run: Outcome) -> bool:
        """Return whether a replay has shown that the current agent would send the model other prompts."""
        differs_from = run.get_attempt().differs_from
        is_known = bool(differs_from) and self._is_current(differs_from, state.versions.agent)
        return is_known and not self.has_current_agent(state, run)

    def has_current_grade(self, state: TaskState, run: Outcome) -> bool:
        basis = run.grading
        return basis is not None and basis.key == state.grading_key and self._is_current(basis.dependencies)

    def select_counting_runs(self, state: TaskState) -> list[Outcome]:
        """Return the runs that fill one of the task's samples: the current agent made them, or would."""
        return [
            run
            for run in state.runs
            if (run.get_attempt().teacher_version in self._teachers or is_round_student_pass(run))
            and (not self.is_outdated(state, run) or is_unfinished(run))
            and not (run.run_status == UNGRADED and self.has_current_grade(state, run))
            and self.has_required_records(run)
        ]

    def count_samples(self, state: TaskState, runs: list[Outcome]) -> int:
        """Return how many attempts a teacher is to make in all, given its finished `runs`."""
        return count_required_attempts(runs) if state.needs_agreement else self._settings.samples

    def take_jobs(self, state: TaskState, teacher: int) -> list[AttemptJob]:
        """Return the jobs that may start now. With `enough_passes`, more can be pending once these have finished."""
        settings = self._settings
        if self._has_round_student and (teacher < len(self._versions) - 1 or state.needs_agreement):
            return []
        all_runs = runs = self.select_counting_runs(state)
        is_single = settings.samples == len(runs) == 1 and not settings.rerun
        if is_single and gives_row(runs[0]) and self._filter_by_teacher(runs, 0):
            return []  # fast path for the common case
        if self._must_restart(runs):
            runs = [run for run in runs if run.run_id in self.scheduled_run_ids or is_unfinished(run)]
        if any(run.get_attempt().is_declined for run in runs) or any(job.teacher < teacher for job in state.open_jobs):
            return []
        # A student that agrees with itself is no evidence.
        first_teacher = int(state.needs_agreement and settings.is_student)
        if state.needs_agreement and (teacher < first_teacher or state.open_jobs or any(map(gives_row, runs))):
            return []
        earlier_teachers = range(0) if self._has_round_student else range(first_teacher, teacher)
        if not all(self._is_exhausted(state, self._filter_by_teacher(runs, earlier)) for earlier in earlier_teachers):
            return []

        open_run_ids = [job.outcome.run_id for job in state.open_jobs]
        own_runs = [run for run in self._filter_by_teacher(runs, teacher) if run.run_id not in open_run_ids]
        resumed = [run for run in own_runs if self._may_resume(state, run)]
        missing_count = self.count_samples(state, own_runs) - len(own_runs) - len(open_run_ids)
        is_idle = not (resumed or open_run_ids or any(run.run_id in self.scheduled_run_ids for run in own_runs))
        if missing_count <= 0 and is_idle and not any(map(gives_row, runs)) and self._needs_replacement(own_runs):
            missing_count = 1
        count = len(resumed) + max(0, missing_count)
        if settings.enough_passes and not state.needs_agreement:
            count = min(count, settings.enough_passes - sum(map(gives_row, runs)) - len(open_run_ids))

        jobs = []
        for run in itertools.islice(itertools.chain(resumed, itertools.repeat(None)), max(0, count)):
            job = self._create_resume_job(state, run, teacher) if run else self._create_job(state, all_runs, teacher)
            job.is_first_try = not (teacher or state.open_jobs or state.runs or state.superseded_runs)
            state.open_jobs += (job,)
            self.scheduled_run_ids.add(job.outcome.run_id)
            jobs.append(job)
        return jobs

    def _filter_by_teacher(self, runs: list[Outcome], teacher: int) -> list[Outcome]:
        return [run for run in runs if run.get_attempt().teacher_version == self._versions[teacher]]

    def _must_restart(self, runs: list[Outcome]) -> bool:
        if self._settings.retry_skipped and not self._settings.rerun:
            return not any(gives_row(run) or run.is_rescued for run in runs if run.run_id not in self.scheduled_run_ids)
        return self._settings.rerun

    def _is_exhausted(self, state: TaskState, runs: list[Outcome]) -> bool:
        """Return whether one teacher's `runs` are all its samples and have all failed, so that the next one starts."""

        def has_failed(run: Outcome) -> bool:
            if run.run_status == FAILED:
                return run.fault == "tool" or (is_unfinished(run) and run.tries >= self._settings.max_tries)
            return run.run_status == SKIPPED or (run.run_status == MAPPED and not (gives_row(run) or run.is_rescued))

        has_all_samples = len(runs) >= self.count_samples(state, runs)
        return has_all_samples and all(map(has_failed, runs)) and not self._needs_replacement(runs)

    def _needs_replacement(self, runs: list[Outcome]) -> bool:
        """Return whether to schedule another attempt because a passing one has a defect.

        Each materialization adds at most one, until `runs` has `samples + max_tries - 1` items.
        """
        has_defective_pass = any(run.run_status == MAPPED and run.get_attempt().defect for run in runs)
        return has_defective_pass and len(runs) < self._settings.samples + self._settings.max_tries - 1

    def _may_resume(self, state: TaskState, run: Outcome) -> bool:
        if run.run_id in self.scheduled_run_ids or not is_unfinished(run):
            return False
        return run.tries < self._settings.max_tries or self._must_reset_tries(state, run)

    def _must_reset_tries(self, state: TaskState, run: Outcome) -> bool:
        is_requested = self._settings.rerun or self._settings.retry_skipped
        return is_requested or not self.has_current_agent(state, run) or bool(state.find_changed_columns(run))

    def _create_resume_job(self, state: TaskState, run: Outcome, teacher: int) -> AttemptJob:
        outcome = self._create_outcome(state, run.run_id, run.slot, teacher, run)
        outcome = replace(outcome, tries=0 if self._must_reset_tries(state, run) else run.tries)
        return AttemptJob(state, outcome, "it FAILED before", teacher, run, is_resumed=True)

    def _create_job(self, state: TaskState, counting_runs: list[Outcome], teacher: int) -> AttemptJob:
        own_runs = self._filter_by_teacher(counting_runs, teacher)
        slots = {run.slot for run in own_runs} | {job.outcome.slot for job in state.open_jobs}
        slot = next(slot for slot in itertools.count() if slot not in slots)
        run_ids = (
            identity.compute_run_id(
                state.key, state.duplicate_index, self._versions[teacher], self._settings.distill, n
            )
            for n in itertools.count()
        )
        run_id = next(each for each in run_ids if each not in self._used_run_ids and each not in self.scheduled_run_ids)
        earlier_runs = self._filter_by_teacher([*state.superseded_runs, *state.runs], teacher)
        replaced = next((run for run in reversed(earlier_runs) if run.slot == slot), None)
        reason = self._explain_job(state, own_runs, replaced, teacher)
        return AttemptJob(state, self._create_outcome(state, run_id, slot, teacher), reason, teacher, replaced)

    def _explain_job(self, state: TaskState, own_runs: list[Outcome], replaced: Outcome | None, teacher: int) -> str:
        if replaced:
            if replaced in state.superseded_runs:
                return "the task was edited"
            if not self.has_required_records(replaced):
                return "its calls are not in records.ndjson"
            return "its answer cannot be graded again" if replaced.run_status == UNGRADED else "the agent changed"
        if self._settings.rerun or (own_runs and self._must_restart(own_runs)):
            return "rerun is set" if self._settings.rerun else "retry_skipped is set"
        if own_runs:
            return (
                "it passed, but gives no row" if len(own_runs) >= self._settings.samples else "it is short of samples"
            )
        if self._has_round_student:
            return "it is unsolved"
        if teacher:
            return f"{self._teachers[self._versions[teacher - 1]]} did not pass it"
        return "the teacher changed" if state.runs else "the task is new"

    def _sum_earlier_spend(self, run_id: str, stored: Outcome | None) -> tuple[tuple[int, int], float]:
        """Return the tokens and USD of `stored`, plus those of the calls that a terminated run recorded after it."""
        (input_tokens, output_tokens), usd = (
            (stored.attempt.tokens, stored.attempt.usd) if stored and stored.attempt else ((0, 0), 0.0)
        )
        for call in self._calls.read(run_id):
            if not stored or call.timestamp > stored.timestamp:
                input_tokens += call.token_usage.input_tokens
                output_tokens += call.token_usage.output_tokens
                usd += call.cost_usd
        return (input_tokens, output_tokens), usd

    def _create_outcome(
        self, state: TaskState, run_id: str, slot: int, teacher: int, stored: Outcome | None = None
    ) -> Outcome:
        task, version = state.task, self._versions[teacher]
        tokens, usd = self._sum_earlier_spend(run_id, stored)
        return Outcome(
            run_id=run_id,
            task_id=task.id,
            pmc_id=get_pmc_id(task.id),
            model_id=self._teachers[version],
            run_status=FAILED,
            is_recorded=self._settings.distill,
            is_sample=task.is_sample,
            slot=slot,
            agent_version=state.versions.agent,
            attempt=Attempt(
                task_key=state.key,
                teacher_version=version,
                is_escalated=teacher > 0,
                # All columns, until the worker reports which were read. A killed worker never does.
                columns_read=compute_column_hashes(task),
                dependencies=encode_dependencies({SETTINGS_KEY: state.versions.agent}),
                tokens=tokens,
                usd=usd,
            ),
        )
