"""What the next run would do, why, and about what it would cost. No model is called, no tool run, nothing written."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from math import comb

from distill_pipeline.core.outcomes import MAPPED, SKIPPED, SUPERSEDED, Outcome
from distill_pipeline.core.parquet import scan_table
from distill_pipeline.core.progress import format_count
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.models.prices import get_prices_per_million
from distill_pipeline.rollout.dispatch import JobDispatcher
from distill_pipeline.rollout.generation.agreement import MAX_ATTEMPTS, MIN_VOTES
from distill_pipeline.rollout.planning.jobs import AttemptJob, RevalidationJob
from distill_pipeline.rollout.planning.planner import AttemptPlanner
from distill_pipeline.rollout.planning.tool_reruns import describe_tool_reruns
from distill_pipeline.rollout.workers.pool import open_worker_pool
from distill_pipeline.tasks import load_test_tasks

RUN, REGRADE, REPLAY = "Attempts to run", "Runs to grade again", "Runs to replay"
LEAVE, ENTER = "Runs to leave the dataset, or to turn negative", "Runs that now pass"
MAX_EXAMPLES = 3
MAX_SAMPLED_RUNS = 50
# Until an attempt has been made: three calls with smolagents' own system prompt.
GUESSED_TOKENS = (9000, 600)

TaskIdsByReason = dict[str, list[str]]


@dataclass
class CostEstimate:
    attempts: float = 0
    tokens: float = 0
    usd: float = 0


@dataclass
class Forecast:
    tasks: int
    budget: dict[str, float]
    sections: dict[str, TaskIdsByReason] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
    likely: CostEstimate = field(default_factory=CostEstimate)
    at_most: CostEstimate = field(default_factory=CostEstimate)
    notes: list[str] = field(default_factory=list)

    def count(self, section: str) -> int:
        return sum(map(len, self.sections.get(section, {}).values()))

    def note_if_superseded(self, run: Outcome) -> None:
        if run.run_status == SUPERSEDED:
            self.sections[LEAVE][run.reason.rstrip(".").replace("The", "the", 1)].append(run.task_id)


def make_forecast(settings: Settings) -> Forecast:
    planner = AttemptPlanner(settings)
    caps = {name: cap for name, cap in settings.pick("budget_tokens", "budget_usd").items() if cap is not None}
    forecast = Forecast(len(planner.selected_states), caps)
    for run in planner.corrections:
        forecast.note_if_superseded(run)
    if test_ids := [task.id for task in load_test_tasks(settings)]:
        _note_test_tasks(
            forecast, StateDirectory(settings.state_dir), set(map(Redactor.from_settings(settings).redact_id, test_ids))
        )

    revalidations = planner.find_revalidations()
    remaining = asyncio.run(_revalidate(forecast, settings, planner, revalidations)) if revalidations else []
    if pending_count := sum(job.steps.must_grade for job in remaining):
        forecast.notes.append(
            f"{pending_count:,} grades are not known yet: they need a replay, the judge or a revision."
        )
    jobs = planner.take_all_jobs()
    for job in jobs:
        forecast.sections[RUN][f"{job.outcome.model_id}: {job.reason}"].append(job.outcome.task_id)
    if forecast.count(REPLAY):
        forecast.notes.append("A replay makes no call. A run is repeated only if its model would get another prompt.")
    if remaining or any(job.previous for job in jobs):
        forecast.notes.append(describe_tool_reruns([*remaining, *jobs], planner) or "No recorded tool call runs again.")
    if missing_count := _count_missing_tasks(settings, planner):
        forecast.notes.append(
            f"The teacher is to write up to {format_count(missing_count, 'task')}. The estimate includes the attempts "
            "at them, and not the calls that write them."
        )
    _add_costs(forecast, settings, planner, jobs, [job for job in remaining if job.steps.must_compare])
    if jobs and settings.user_model:
        forecast.notes.append(_describe_user_calls(settings, planner, jobs))
    return forecast


def format_forecast(forecast: Forecast, redactor: Redactor) -> str:
    lines = [f"{format_count(forecast.tasks, 'task')}."]
    for section in (RUN, REGRADE, REPLAY, LEAVE, ENTER):
        if forecast.count(section):
            lines.append(f"\n{section}: {forecast.count(section):,}")
            for reason, task_ids in forecast.sections[section].items():
                names = list(dict.fromkeys(task_ids))
                examples = ", ".join(map(redactor.redact_id, names[:MAX_EXAMPLES])) + (
                    ", ..." if len(names) > MAX_EXAMPLES else ""
                )
                lines.append(f"{len(task_ids):>9,}  {reason} ({examples})")
    if len(lines) == 1:
        lines.append("Nothing to run or to grade again.")

    def format_cost(cost: CostEstimate) -> str:
        usd = f", ${cost.usd:,.{2 if cost.usd >= 1 else 4}f}" if cost.usd else ""
        return f"{format_count(round(cost.attempts), 'attempt')}, {cost.tokens:,.0f} tokens{usd}"

    if forecast.at_most.attempts:
        lines.append(
            f"\nCost: about {format_cost(forecast.likely)}." if forecast.likely.attempts else "\nCost: maybe none."
        )
        if round(forecast.at_most.attempts) > round(forecast.likely.attempts):
            lines.append(f"At the highest: {format_cost(forecast.at_most)}.")
        lines += [f"The run stops at {name} = {cap:,}." for name, cap in forecast.budget.items()]
    else:
        lines.append("\nCost: no teacher call.")
    return "\n".join([*lines, *forecast.notes])


def _count_missing_tasks(settings: Settings, planner: AttemptPlanner) -> int:
    stored_count = sum(state.task.is_generated for state in planner.selected_states)
    return 0 if settings.task_ids else settings.generated_task_count - stored_count


def _note_test_tasks(forecast: Forecast, state: StateDirectory, test_ids: set[str]) -> None:
    if state.runs.exists():
        runs = scan_table(state.runs).select("task_id", "reject_reason").collect()
        for task_id, reject_reason in runs.rows():
            if task_id in test_ids and reject_reason is None:
                forecast.sections[LEAVE]["it is a test task"].append(task_id)


async def _revalidate(
    forecast: Forecast, settings: Settings, planner: AttemptPlanner, jobs: list[RevalidationJob]
) -> list[RevalidationJob]:
    """Do in memory the steps that need no tool and no model. Return the jobs that are not finished."""
    was_graded = [not job.steps.must_grade for job in jobs]
    with open_worker_pool(settings) as pool:
        remaining = await JobDispatcher(settings, planner, pool).revalidate_in_batches(jobs, compares_first_prompt=True)
    for job, is_graded in zip(jobs, was_graded, strict=True):
        outcome, steps = job.outcome, job.steps
        forecast.note_if_superseded(outcome)
        if steps.must_compare:
            columns = steps.changed_columns
            reason = (
                f"the agent reads the edited column {columns[0]}" if columns else "the agent's code or settings changed"
            )
            forecast.sections[REPLAY][reason].append(outcome.task_id)
        if not is_graded and outcome.run_status != SUPERSEDED:
            forecast.sections[REGRADE][job.reason].append(outcome.task_id)
            if outcome.run_status == MAPPED != job.previous.run_status:
                forecast.sections[ENTER]["today's grader passes it"].append(outcome.task_id)
            elif outcome.run_status != MAPPED == job.previous.run_status:
                forecast.sections[LEAVE]["today's grader fails it"].append(outcome.task_id)
        planner.add_result(job.state, outcome)
    return remaining


def _describe_user_calls(settings: Settings, planner: AttemptPlanner, jobs: list[AttemptJob]) -> str:
    runs = [run for state in planner.states for run in state.runs][-MAX_SAMPLED_RUNS:]
    call_count = sum(call.purpose == "user" for run in runs for call in planner.calls.read(run.run_id))
    limit = f"{settings.user_model} plays the user, for at most {settings.max_user_turns} turns an attempt"
    if not call_count:
        return f"{limit}. Its calls are not in the estimate yet, and count towards the budget."
    return f"{limit}: about {format_count(round(call_count * len(jobs) / len(runs)), 'call')}, included in the cost."


def _add_costs(
    forecast: Forecast,
    settings: Settings,
    planner: AttemptPlanner,
    jobs: list[AttemptJob],
    replays: list[RevalidationJob],
) -> None:
    """Estimate the cost from the mean cost and the pass rate of each teacher's stored attempts."""
    billed = [run for state in planner.states for run in (*state.runs, *state.superseded_runs) if _get_tokens(run)[0]]
    missing_count = _count_missing_tasks(settings, planner)
    if (jobs or missing_count) and not billed:
        forecast.notes.append(f"No attempt has been made yet, so each is guessed at {sum(GUESSED_TOKENS):,} tokens.")
    samples, enough = settings.samples, settings.enough_passes
    most_samples = max(samples, MAX_ATTEMPTS) if settings.generated_task_count and not settings.judge_model else samples
    likely_tasks = most_tasks = 0.0  # that the teacher before passes on
    for number, (version, endpoint) in enumerate(zip(planner.teachers, settings.teachers, strict=True)):
        own = [run for run in billed if run.attempt and run.attempt.teacher_version == version]
        known = own or billed
        tokens = [sum(part) / len(known) for part in zip(*map(_get_tokens, known), strict=True)] or GUESSED_TOKENS
        results = [run.run_status == MAPPED for run in own if run.run_status in (MAPPED, SKIPPED)]
        pass_rate = (sum(results) + 0.5) / (len(results) + 1)
        pending = [job for job in jobs if job.teacher == number]
        tasks = len({job.state for job in pending})
        # The chance that one more sample is needed falls with each that is taken.
        share_taken = sum(_compute_probability_of_fewer(enough, taken, pass_rate) for taken in range(samples)) / samples
        max_pending = len(pending) + sum(
            _count_deferred_samples(job, planner, samples) for job in {j.state: j for j in pending}.values()
        )
        likely = max(len(pending), max_pending * share_taken) + likely_tasks * samples * share_taken
        at_most = max_pending + most_tasks * most_samples + sum(job.teacher == number for job in replays)
        if number == settings.is_student:  # the first teacher of the tasks that are still to be written
            likely += missing_count * (samples * share_taken if settings.judge_model else MIN_VOTES)
            at_most += missing_count * (samples if settings.judge_model else MAX_ATTEMPTS)
            tasks += missing_count
        likely_tasks, most_tasks = (likely_tasks + tasks) * (1 - pass_rate) ** samples, most_tasks + tasks

        usd = sum(run.attempt.usd for run in own if run.attempt) / (len(own) or 1)  # knows the cache's discount
        if not usd and at_most:
            if prices := get_prices_per_million(endpoint):
                usd = (tokens[0] * prices[0] + tokens[1] * prices[1]) / 1e6
            else:
                forecast.notes.append(
                    f"The price of {endpoint.model_id} is not known: set price_input and price_output."
                )
        for cost, attempts in ((forecast.likely, likely), (forecast.at_most, at_most)):
            cost.attempts += attempts
            cost.tokens += attempts * sum(tokens)
            cost.usd += attempts * usd


def _count_deferred_samples(job: AttemptJob, planner: AttemptPlanner, samples: int) -> int:
    """Count the samples that `enough_passes` or a vote defers until the open jobs have finished."""
    runs = planner.scheduler.select_counting_runs(job.state)
    taken = {run.run_id for run in runs if run.model_id == job.outcome.model_id}
    samples = MAX_ATTEMPTS if job.state.needs_agreement else samples
    return max(0, samples - len(taken | {each.outcome.run_id for each in job.state.open_jobs}))


def _compute_probability_of_fewer(passes: int | None, attempts: int, pass_rate: float) -> float:
    if passes is None:
        return 1
    return sum(
        comb(attempts, k) * pass_rate**k * (1 - pass_rate) ** (attempts - k) for k in range(min(passes, attempts + 1))
    )


def _get_tokens(run: Outcome) -> tuple[int, int]:
    return run.attempt.tokens if run.attempt else (0, 0)
