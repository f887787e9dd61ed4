"""Send a job to a worker, make the model calls that it requests, and return its outcome."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from distill_pipeline.core.dependencies import SETTINGS_KEY, encode_dependencies
from distill_pipeline.core.outcomes import Outcome, StoredTask
from distill_pipeline.core.settings import Settings
from distill_pipeline.models.budget import CostTotals
from distill_pipeline.models.errors import GatewayStoppedError, ProviderError
from distill_pipeline.models.examples import RetrievedExample
from distill_pipeline.models.gateway import Gateway
from distill_pipeline.models.limits import AttemptTimeout
from distill_pipeline.rollout.abandoned_calls import InFlightCounter
from distill_pipeline.rollout.call_relay import ModelCallRelay
from distill_pipeline.rollout.directory import RolloutDirectory
from distill_pipeline.rollout.grading.grader import withhold_failure
from distill_pipeline.rollout.planning.jobs import AttemptJob, Job, RevalidationJob
from distill_pipeline.rollout.planning.planner import AttemptPlanner
from distill_pipeline.rollout.planning.tool_reruns import get_tool_policy, read_tool_records
from distill_pipeline.rollout.task_columns import compute_column_hashes
from distill_pipeline.rollout.workers.pool import WORKER_EXIT_ERRORS, WorkerPool
from distill_pipeline.rollout.workers.protocol import (
    BatchRequest,
    RevalidationSteps,
    WorkerRequest,
    WorkerResponse,
    WorkerResult,
)

MAX_BATCH_SIZE = 200
# No digest equals its value, so a worker never concludes without a replay that the agent is unchanged.
_UNOBSERVED = {"unobserved": "?"}


@dataclass
class JobResult:
    outcome: Outcome | None  # None if it was stopped before it had an answer
    spend: CostTotals = field(default_factory=CostTotals)
    is_priced: bool = True
    refusal: GatewayStoppedError | ProviderError | None = None
    rerun_tool_call_count: int = 0


class JobDispatcher:
    def __init__(self, settings: Settings, planner: AttemptPlanner, pool: WorkerPool) -> None:
        self.in_flight = InFlightCounter(RolloutDirectory(settings.state_dir).abandoned_calls)
        self._timeout, self._agent = settings.task_timeout, settings.agent
        self._concurrency = max(1, settings.concurrency // settings.shard_count)
        self._planner = planner
        self._pool = pool

    async def revalidate_in_batches(
        self, jobs: list[RevalidationJob], compares_first_prompt: bool = False
    ) -> list[RevalidationJob]:
        """Do the steps of `jobs` that need no model call and no tool. Return the jobs that are not finished."""
        size = max(1, min(MAX_BATCH_SIZE, len(jobs) // self._concurrency))
        batches = (jobs[start : start + size] for start in range(0, len(jobs), size))

        async def send_batches() -> None:
            for batch in batches:
                await self._revalidate_batch(batch, compares_first_prompt)

        await asyncio.gather(*(send_batches() for _ in range(min(self._concurrency, len(jobs)))))
        return [job for job in jobs if job.steps.must_compare or job.steps.must_grade]

    async def run(
        self, job: Job, gateway: Gateway, is_verbose: bool = False, examples: Sequence[RetrievedExample] = ()
    ) -> JobResult:
        start, request = time.monotonic(), self._build_request(job)
        request.outcome, is_available = await self._planner.articles.download(job.state.task, request.outcome)
        if not is_available:
            return JobResult(self._add_unobserved_dependencies(request))
        request.is_verbose, request.recorded_calls = is_verbose, self._planner.calls.read(job.outcome.run_id)
        request.tool_records, request.examples = read_tool_records(job, self._planner), list(examples)
        if isinstance(job, AttemptJob):
            request.tool_policy, request.previous_attempt = (
                get_tool_policy(job, request.tool_records),
                job.previous.attempt if job.previous else None,
            )
            if job.previous and not job.is_resumed and job.outcome.is_recorded:
                calls, indexes = self._planner.calls.read(job.previous.run_id), job.previous.get_attempt().calls
                request.borrowed_calls = [call for call in calls if call.call_index in indexes]

        result, relay = JobResult(None), ModelCallRelay(gateway, self.in_flight, job.teacher or 0, job.outcome.slot)
        while True:  # each replay needs a worker without state
            worker_result = await self._run_in_worker(job, request, relay)
            result.rerun_tool_call_count += worker_result.rerun_tool_call_count
            request.outcome, request.steps = worker_result.outcome, worker_result.remaining_steps
            if not request.steps:
                break
        result.spend, result.is_priced, result.refusal = relay.spend, relay.is_priced, relay.refusal
        attempt, spend = request.outcome.get_attempt(), result.spend
        tokens = (attempt.tokens[0] + spend.input_tokens, attempt.tokens[1] + spend.output_tokens)
        outcome = request.outcome.replace_attempt(tokens=tokens, usd=attempt.usd + spend.usd)
        if isinstance(job, AttemptJob):
            outcome = replace(outcome, seconds=round(time.monotonic() - start, 3))
        result.outcome = _apply_refusal(outcome, result.refusal) if result.refusal else outcome
        return result

    def _build_request(self, job: Job) -> WorkerRequest:
        state, task = job.state, job.state.task
        stored_task = StoredTask(task.id, task.prompt, task.expected, task.fields, task.folder, self._agent)
        return WorkerRequest(
            self._planner.articles.add_settings(task),
            replace(job.outcome, task=stored_task),
            state.versions.agent,
            state.versions.grader,
            state.grading_key,
            job.steps if isinstance(job, RevalidationJob) else None,
        )

    async def _revalidate_batch(self, jobs: list[RevalidationJob], compares_first_prompt: bool) -> None:
        requests = list(map(self._build_request, jobs))
        for request, job in zip(requests, jobs, strict=True):
            if compares_first_prompt and job.steps.must_compare and not job.state.task.is_remote:
                request.recorded_calls = self._planner.calls.read(job.outcome.run_id)
                request.compares_first_prompt = job.outcome.is_recorded
        worker = await self._pool.acquire()
        worker.send(BatchRequest(requests))
        try:
            response = await asyncio.wait_for(worker.receive(), self._timeout)
        except (TimeoutError, *WORKER_EXIT_ERRORS):
            response = None
        if not isinstance(response, WorkerResponse):  # each job is then sent alone
            await self._pool.kill(worker)
            return
        self._pool.release(worker, response.must_retire_worker)
        for job, result in zip(jobs, response.results, strict=True):
            job.outcome, job.steps = result.outcome, result.remaining_steps or RevalidationSteps()

    async def _run_in_worker(self, job: Job, request: WorkerRequest, relay: ModelCallRelay) -> WorkerResult:
        worker = await self._pool.acquire()
        worker.send(request)
        try:
            response = await relay.serve(worker, AttemptTimeout(self._timeout))
        except (TimeoutError, *WORKER_EXIT_ERRORS) as error:
            tool_error = await self._pool.kill(worker)
            return WorkerResult(self._describe_kill(job, request, isinstance(error, TimeoutError), tool_error))
        self._pool.release(worker, response.must_retire_worker)
        return response.results[0]

    def _describe_kill(self, job: Job, request: WorkerRequest, is_timeout: bool, tool_error: str) -> Outcome:
        reason = "The worker process died. It may have passed task_memory_mb."
        if is_timeout:
            reason = f"Ended after {self._timeout:g} s (task_timeout)."
        outcome, steps, attempt = request.outcome, request.steps, request.outcome.get_attempt()
        if steps is None:
            outcome = self._add_unobserved_dependencies(request).replace_attempt(tool_error=tool_error)
            return withhold_failure(outcome.to_skipped(reason)) if is_timeout else outcome.to_failed("worker", reason)
        if steps.must_compare:
            dependencies = self._add_unobserved_dependencies(request).get_attempt().dependencies
            if is_timeout and not (attempt.answer or attempt.calls or attempt.is_declined):  # as the attempt did
                outcome = outcome.replace_attempt(dependencies=dependencies)
            elif steps.changed_columns:
                return outcome.to_superseded("columns")
            else:
                outcome = outcome.replace_attempt(differs_from=dependencies)
            outcome = outcome.replace_attempt(columns_read=compute_column_hashes(job.state.task, attempt.columns_read))
        if not steps.must_grade:
            return outcome
        dependencies = encode_dependencies(self._pool.import_dependencies)
        outcome = outcome.replace_grading(key=request.grading_key, dependencies=dependencies, reads_state=False)
        return outcome.to_failed("grader", f"While it was graded again: {reason}")

    def _add_unobserved_dependencies(self, request: WorkerRequest) -> Outcome:
        dependencies = self._pool.import_dependencies | _UNOBSERVED | {SETTINGS_KEY: request.agent_settings_version}
        return request.outcome.replace_attempt(dependencies=encode_dependencies(dependencies))


def _apply_refusal(outcome: Outcome, refusal: GatewayStoppedError | ProviderError) -> Outcome | None:
    outcome = replace(outcome, traceback="")  # of the exception that carried the refusal through the agent
    if isinstance(refusal, ProviderError):
        return outcome.to_failed("request" if refusal.is_rejection else "provider", f"{refusal.model_id}: {refusal}")
    if not outcome.get_attempt().answer:
        return None
    return outcome.to_ungraded("The run stopped before the judge or the revision was called. The next run calls it.")
