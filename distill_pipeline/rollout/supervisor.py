"""Run one shard's jobs: revalidate the stored attempts, then run each teacher's pending attempts."""

import asyncio
import itertools
import resource
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from distill_pipeline.core.outcomes import FAILED, MAX_NOTE_CHARS, SKIPPED, UNGRADED, Outcome
from distill_pipeline.core.progress import STATUS_LABELS, ProgressReporter, format_count, format_status_counts
from distill_pipeline.core.records import get_timestamp
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction, StateDirectory, append_line
from distill_pipeline.core.text import to_json
from distill_pipeline.models.budget import Budget
from distill_pipeline.models.errors import ProviderError
from distill_pipeline.models.examples import RetrievedExample
from distill_pipeline.models.gateway import Gateway
from distill_pipeline.rollout.circuit_breaker import CircuitBreaker, is_new_evidence, withhold_for_pass_rate
from distill_pipeline.rollout.dispatch import JobDispatcher, JobResult
from distill_pipeline.rollout.planning.jobs import AttemptJob, Job, RevalidationJob, TaskState
from distill_pipeline.rollout.planning.planner import AttemptPlanner
from distill_pipeline.rollout.planning.tool_reruns import describe_tool_reruns
from distill_pipeline.rollout.report import BatchReport
from distill_pipeline.rollout.workers.pool import open_worker_pool
from distill_pipeline.rollout.workers.protocol import RevalidationSteps

if TYPE_CHECKING:
    from distill_pipeline.rollout.retrieval.pool import ExamplePool

PROGRESS_SECONDS = 1
MAX_LOGGED_ATTEMPTS = 20
MAX_TRACEBACK_CHARS = 20_000


class Supervisor:
    def __init__(self, settings: Settings, planner: AttemptPlanner, concurrency: int, log: LogFunction) -> None:
        self.report = BatchReport()
        self._settings = settings
        self._state_directory = StateDirectory(settings.state_dir)
        self._planner = planner
        self._concurrency = concurrency
        self._log = log
        self._redactor = Redactor.from_settings(settings)
        self._statuses: dict[str, str] = {}  # of this materialization's attempts, by run_id
        self._waiting: list[Job] = []  # in this round, the next one last
        self._in_flight: set[asyncio.Task[None]] = set()
        self._example_pool: ExamplePool | None = None

    async def run(self) -> BatchReport:
        planner, report = self._planner, self.report
        async with self._start_services():
            progress = asyncio.create_task(self._show_progress())
            try:
                await self._revalidate()
                await self._run_teachers(is_generated=False)
                if self._settings.generated_task_count and (columns := planner.deselect_incomplete_tasks()):
                    self._log(f"Generated tasks lack the input {', '.join(columns)}. The next run replaces them.")
                await self._run_teachers(is_generated=True)
                await self._revalidate(only_ungraded=True)
            finally:
                progress.cancel()
        if self._example_pool:
            self._log(self._example_pool.describe_usage())
        report.statuses = dict(Counter(self._statuses.values()))
        report.waiting += sum(len(state.open_jobs) for state in planner.selected_states)
        if report.waiting and not report.problem:
            caps = self._settings.pick("budget_tokens", "budget_usd")
            report.stop_reason = (
                f"The budget is spent ({' or '.join(name for name in caps if caps[name] is not None)})."
            )
        return report

    async def run_in_foreground(self, state: TaskState) -> Outcome | None:
        """Run one pending attempt of the task with its output, or else replay its latest attempt."""
        async with self._start_services(is_verbose=True):
            await self._revalidate()
            self._start_round("attempts")
            if jobs := self._planner.take_all_jobs():
                self._announce_tool_reruns(jobs[:1])
                return await self._run_job(jobs[0], 0, is_verbose=True)
            run = self._planner.scheduler.select_counting_runs(state)[-1]
            self._log(f"Replaying run {run.run_id}. Its tools are executed again, and its stored grade is kept.")
            job = RevalidationJob(state, run, "", 0, RevalidationSteps(must_grade=True), run)
            outcome = (await self._dispatcher.run(job, self._gateway, is_verbose=True)).outcome
            return outcome and self._remove_secrets(outcome)

    async def _run_teachers(self, is_generated: bool) -> None:
        """Run one round for each teacher, on the given tasks or on the generated ones."""
        for teacher, model_id in enumerate(self._planner.teachers.values()):
            if (jobs := self._planner.take_jobs(teacher, is_generated)) and not self._gateway.is_stopped:
                subject = " at generated tasks" if is_generated else ""
                self._log(f"Running {format_count(len(jobs), 'attempt')}{subject} on {model_id}.")
                is_monitored = not (teacher or is_generated or self._settings.allow_low_pass_rate)
                self._start_round("attempts", self._planner.estimate_pass_rate() if is_monitored else 0)
                await self._run_jobs(jobs)
                self._end_round()

    @asynccontextmanager
    async def _start_services(self, is_verbose: bool = False) -> AsyncIterator[None]:
        _raise_open_file_limit(4 * self._concurrency + 256)
        gateway = self._gateway = Gateway(self._settings, self._concurrency, self._log)
        with open_worker_pool(self._settings, self._log if is_verbose else None) as pool:
            self._dispatcher = JobDispatcher(self._settings, self._planner, pool)
            try:
                yield
            except BaseException:
                abandoned = format_count(self._dispatcher.in_flight.count, "call")
                self._log(f"Stopped after {self._format_spend()}, with {abandoned} in flight. The next run resumes.")
                raise
            finally:
                await gateway.close()
                self._dispatcher.in_flight.close()
        self.report.spend, self.report.retries = gateway.budget.by_purpose, gateway.retries

    async def _revalidate(self, only_ungraded: bool = False) -> None:
        """With `only_ungraded`, grade the resumed attempts whose grader needs state that they did not rebuild."""
        if only_ungraded and (
            self._gateway.is_stopped or UNGRADED not in self._statuses.values() or self.report.waiting
        ):
            return
        jobs = self._planner.find_revalidations()
        if only_ungraded:
            jobs = [job for job in jobs if self._statuses.get(job.outcome.run_id) == UNGRADED]
            self._planner.calls.scan_new_lines()
            self._planner.tool_calls.scan_new_lines()
        if not jobs:
            return
        self._log(f"Looking at {format_count(len(jobs), 'stored attempt')} again.")
        self._start_round("stored answers")
        remaining = await self._dispatcher.revalidate_in_batches(jobs)
        finished = [job for job in jobs if not (job.steps.must_compare or job.steps.must_grade)]
        self._write([self._accept(job, job.outcome, next(self._start_indexes)) for job in finished])
        self._apply_agreement([job.state for job in finished])
        self._gateway.is_stopped |= self._breaker.is_open
        await self._run_jobs(remaining)
        # The grade of an earlier grader must not be published in the meantime.
        postponed = [job.outcome for job in self._waiting if isinstance(job, RevalidationJob) and job.steps.must_grade]
        reason = "The run stopped before it was graded again."
        self._write([outcome.to_ungraded(reason) for outcome in postponed if outcome.run_status != FAILED])
        self._end_round()

    def _start_round(self, noun: str, earlier_pass_rate: float = 0) -> None:
        self._breaker = CircuitBreaker(noun, self._settings.max_failed_share, earlier_pass_rate)
        self._start_indexes, self._admission = itertools.count(), _BudgetAdmissionControl(self._gateway.budget)

    def _end_round(self) -> None:
        withheld, collapse = self._breaker.find_pass_rate_collapse()
        for outcome in withheld:
            self._statuses[outcome.run_id] = FAILED
        self._write([replace(outcome, tries=1) for outcome in withheld])
        if problem := self._breaker.find_problem() or collapse:
            self._stop(problem)

    def _announce_tool_reruns(self, jobs: Sequence[Job]) -> None:
        if announcement := describe_tool_reruns(jobs, self._planner):
            self._log(announcement)

    async def _run_jobs(self, jobs: Sequence[Job]) -> None:
        self._announce_tool_reruns(jobs)
        finished: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
        in_flight, self._waiting = self._in_flight, list(reversed(jobs))

        async def run_and_schedule(job: Job, start_index: int) -> None:
            if await self._run_job(job, start_index) and isinstance(job, AttemptJob):
                # With examples, the task's next samples go last, when more similar tasks are solved.
                index = 0 if self._settings.retrieved_example_count else len(self._waiting)
                self._waiting[index:index] = self._planner.scheduler.take_jobs(job.state, job.teacher)[::-1]

        try:
            while True:
                while self._waiting and len(in_flight) < self._concurrency and self._may_start(self._waiting[-1]):
                    in_flight.add(
                        task := asyncio.create_task(run_and_schedule(self._waiting.pop(), next(self._start_indexes)))
                    )
                    task.add_done_callback(finished.put_nowait)
                if not in_flight:
                    return
                in_flight.remove(task := await finished.get())
                task.result()
        finally:
            for task in in_flight:
                task.cancel()

    def _may_start(self, job: Job) -> bool:
        if self._gateway.is_stopped:
            return False
        # A spent budget delays no revalidation: it is free, except for a judge's call, which the gateway declines.
        may_call = self._settings.judge_model or self._settings.reflexion
        is_free = isinstance(job, RevalidationJob) and (not may_call or self._gateway.budget.get_used_fraction() >= 1)
        return is_free or self._admission.allows(len(self._in_flight))

    async def _run_job(self, job: Job, start_index: int, is_verbose: bool = False) -> Outcome | None:
        result = await self._dispatcher.run(job, self._gateway, is_verbose, self._retrieve_examples(job))
        self._admission.add_attempt(result.spend.calls)
        self.report.is_priced &= result.is_priced
        self.report.rerun_tool_call_count += result.rerun_tool_call_count
        is_fatal = self._stop_if_fatal(result)
        if result.outcome is None:
            return None
        self._write([outcome := self._accept(job, result.outcome, start_index, counts_as_try=not is_fatal)])
        outcome = self._apply_agreement([job.state]).get(outcome.run_id, outcome)
        if self._example_pool:
            self._example_pool.update_task(job.state)
        self.report.waiting += outcome.run_status == UNGRADED and result.refusal is not None
        self._gateway.is_stopped |= self._breaker.is_open
        return outcome

    def _retrieve_examples(self, job: Job) -> list[RetrievedExample]:
        settings = self._settings
        is_student = job.outcome.model_id == settings.student_id
        if is_student or not (settings.retrieved_example_count and isinstance(job, AttemptJob)):
            return []
        from distill_pipeline.rollout.retrieval.pool import ExamplePool  # numpy is slow to import

        # Built at the first attempt, when the stored runs have been revalidated.
        self._example_pool = self._example_pool or ExamplePool(settings, self._planner)
        return self._example_pool.retrieve_examples(job.state)

    def _stop_if_fatal(self, result: JobResult) -> bool:
        if isinstance(refusal := result.refusal, ProviderError) and refusal.is_fatal:
            names = "judge_model and its" if refusal.model_id == self._settings.judge_model else "model_id,"
            cause = f"{refusal.model_id}: {refusal}"
            self._stop(f"The provider refused the call; check {names} api_base and api_key. {cause}", is_fatal=True)
            return True
        if count := result.outcome.unrecorded_calls if result.outcome else 0:
            self.report.unrecorded_calls += count
            self._stop(
                f"{count} calls could not be recorded in {self._state_directory.records}. Disk full?", is_fatal=True
            )
        return bool(count)

    def _accept(self, job: Job, outcome: Outcome, start_index: int, counts_as_try: bool = True) -> Outcome:
        """Count the result of `job`, and return the line to write."""
        settings, report, is_attempt = self._settings, self.report, isinstance(job, AttemptJob)
        outcome, tries = self._remove_secrets(outcome), job.outcome.tries
        was_withheld = job.previous and job.previous.run_id == outcome.run_id and job.previous.fault == "doubt"
        is_last_try = is_attempt and tries + 1 >= settings.max_tries
        if was_withheld and outcome.run_status == SKIPPED and not (is_last_try or settings.allow_low_pass_rate):
            outcome = withhold_for_pass_rate(outcome)
        counts_as_try &= is_attempt or outcome.fault not in ("tool", "doubt")
        outcome = replace(outcome, tries=tries + counts_as_try if outcome.run_status == FAILED else 0)

        if is_attempt or outcome.run_id in self._statuses:
            self._statuses[outcome.run_id] = outcome.run_status
            if len(self._statuses) <= MAX_LOGGED_ATTEMPTS:
                task_id, reason = self._redactor.redact_id(outcome.task_id), self._redactor.redact_text(outcome.reason)
                self._log(f"{task_id}: {STATUS_LABELS[outcome.run_status]}. {reason[:200]}")
        else:
            report.revalidated_count += 1
            if job.previous and outcome.run_status != job.previous.run_status:
                report.changes[outcome.run_status] = report.changes.get(outcome.run_status, 0) + 1
        report.new_error_count += outcome.fault not in ("", "tool") and is_new_evidence(job, outcome)
        self._planner.add_result(job.state, outcome)
        self._breaker.add(start_index, job, outcome)
        return outcome

    def _apply_agreement(self, states: list[TaskState]) -> dict[str, Outcome]:
        """Write the grades that the votes of `states` change, and return them by run_id."""
        self._write(outcomes := self._planner.apply_agreement(states))
        self._statuses |= {run.run_id: run.run_status for run in outcomes if run.run_id in self._statuses}
        return {run.run_id: run for run in outcomes}

    def _remove_secrets(self, outcome: Outcome) -> Outcome:
        """Providers quote the key in their errors, and an agent may have read it."""
        remove_keys, attempt = self._gateway.remove_keys, outcome.get_attempt()
        answer = attempt.answer
        answer = answer and replace(
            answer, text=answer.text and remove_keys(answer.text), literal=remove_keys(answer.literal)
        )
        return replace(
            outcome,
            reason=remove_keys(outcome.reason)[:MAX_NOTE_CHARS],
            answer=remove_keys(outcome.answer),
            traceback=self._redactor.redact_text(remove_keys(outcome.traceback))[-MAX_TRACEBACK_CHARS:],
            attempt=replace(attempt, answer=answer, tool_error=remove_keys(attempt.tool_error)),
        )

    def _write(self, outcomes: list[Outcome]) -> None:
        if not outcomes:
            return
        timestamp = get_timestamp()
        lines = b"\n".join(to_json(replace(outcome, timestamp=timestamp)) for outcome in outcomes)
        try:
            append_line(self._state_directory.outcomes, lines)
        except OSError as error:
            self._stop(
                f"{self._state_directory.outcomes} cannot be written: {error.strerror}. The next run resumes here.",
                True,
            )

    def _stop(self, problem: str, is_fatal: bool = False) -> None:
        """Start no more calls. Those in flight are billed, so they may finish."""
        self._gateway.is_stopped = True
        self.report.problem = (
            self.report.problem or self._redactor.redact_text(self._gateway.remove_keys(problem))[:1500]
        )
        self.report.is_fatal |= is_fatal

    async def _show_progress(self) -> None:
        with ProgressReporter("Attempts", self._log) as progress:
            while True:
                done_count = len(self._statuses) + self.report.revalidated_count
                total = done_count + len(self._waiting) + len(self._in_flight)
                statuses = f"{format_status_counts(Counter(self._statuses.values()))}; " if self._statuses else ""
                retries = f"; {self._gateway.retries:,} retries" if self._gateway.retries else ""
                progress.update(done_count, total, statuses + self._format_spend() + retries)
                await asyncio.sleep(PROGRESS_SECONDS)

    def _format_spend(self) -> str:
        return BatchReport(spend=self._gateway.budget.by_purpose, is_priced=self.report.is_priced).cost


class _BudgetAdmissionControl:
    """Under a cap, start only as many attempts as the rest of it can finish, at this round's mean cost."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._initial_share = budget.get_used_fraction()
        self._billed_count = 0

    def add_attempt(self, call_count: int) -> None:
        # One that was declined or wholly replayed says nothing about the cost of the others.
        self._billed_count += call_count > 0

    def allows(self, in_flight_count: int) -> bool:
        get_used_fraction = self._budget.get_used_fraction()
        if get_used_fraction >= 1 or not self._budget.has_cap or not in_flight_count:
            return get_used_fraction < 1
        if in_flight_count >= 4 * self._billed_count:
            return False
        return (
            get_used_fraction + (in_flight_count + 1) * (get_used_fraction - self._initial_share) / self._billed_count
            <= 1
        )


def _raise_open_file_limit(count: int) -> None:
    """Each attempt in flight holds a socket to its worker and one to the provider."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft_limit < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard_limit < 0 else min(count, hard_limit), hard_limit))
