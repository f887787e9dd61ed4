"""Decide from one round's results whether to stop it, and whether the materialization fails.

It never holds back a pass, and a failure that only repeats a stored one is no evidence.
"""

import re
from collections import Counter, defaultdict

from distill_pipeline.core.outcomes import FAILED, MAPPED, SKIPPED, Outcome
from distill_pipeline.rollout.planning.jobs import AttemptJob, Job, may_be_invalid_task

MAX_CONSECUTIVE_FAILURES = 32  # then the remaining jobs wait for the next materialization
MIN_FINAL_OUTAGE = 3  # jobs at the end of a round that all lost a service
MIN_SUSPECT_TASKS = 8  # with the same tool error among MAX_CONSECUTIVE_FAILURES, or wrong at the end of a round
MAX_COLLAPSE_PROBABILITY = 0.001  # of so many wrong answers in a row, at the earlier pass rate

_SERVICE_FAULTS = ("provider", "download")
_ADVICE = {
    "provider": "The provider is down or answers nothing: check api_base, model_id and the provider's status.",
    "request": "The provider will not answer these requests: check request, max_tokens and the prompts' length.",
    "tool": "A tool seems to be down: check the tools in `agent`. For the model's mistake, raise InvalidToolCallError.",
    "replay": "A tool fails in a replay: check the tools in `agent`.",
    "download": "Articles cannot be fetched: check pmc_url and the network.",
    "disk": "Calls cannot be recorded: check the space in state_dir.",
    "agent": "The agent raises an error: `distill-pipeline try TASK_ID` shows where in `agent`.",
    "grader": "The grader raises an error: check grade in `agent`. Grading again costs no call.",
    "judge": "The judge gives no score: check judge_model.",
    "worker": "Worker processes die: check task_memory_mb and the tools in `agent`.",
}


class CircuitBreaker:
    """For one round: the revalidations, or one teacher's attempts."""

    def __init__(self, noun: str, max_failed_share: float, earlier_pass_rate: float = 0) -> None:
        self.is_open = False  # no further job may start
        self._noun = noun
        self._max_failed_share = max_failed_share
        self._earlier_pass_rate = earlier_pass_rate
        self._results: dict[int, Outcome] = {}  # by start index
        self._first_tries: dict[int, Outcome] = {}
        self._consecutive_failures = 0

    def add(self, start_index: int, job: Job, outcome: Outcome) -> None:
        if not is_new_evidence(job, outcome):
            return
        self._results[start_index] = outcome
        if isinstance(job, AttemptJob) and job.is_first_try and outcome.run_status in (MAPPED, SKIPPED):
            self._first_tries[start_index] = outcome
        self._consecutive_failures = self._consecutive_failures + 1 if outcome.run_status == FAILED else 0
        self.is_open |= self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES

    def find_problem(self) -> str | None:
        """Return why the materialization fails because of FAILED jobs, with the likely cause."""
        results = [self._results[index] for index in sorted(self._results)]
        failures = [outcome for outcome in results if outcome.run_status == FAILED]
        errors = [outcome for outcome in failures if outcome.fault != "tool"]
        final = results[-MIN_FINAL_OUTAGE:]
        is_only_one_task = len(errors) == 1 and errors[0].fault not in _SERVICE_FAULTS and self._max_failed_share
        if self.is_open:
            summary = f"The run was stopped after {len(failures)} {self._noun} had FAILED."
            failures = failures[-MAX_CONSECUTIVE_FAILURES:]
        elif sum(each.fault in _SERVICE_FAULTS for each in final) == MIN_FINAL_OUTAGE and self._max_failed_share < 1:
            summary, failures = f"The last {self._noun} all FAILED.", final
        elif len(errors) > self._max_failed_share * len(results) and not is_only_one_task:
            summary, failures = (
                f"{len(errors)} of {len(results)} {self._noun} FAILED, more than max_failed_share.",
                errors,
            )
        elif failures := self._find_tool_outage(results):
            summary = f"{len(failures)} tasks met the same tool error, and their wrong answers are not published."
        else:
            return None
        ((fault, _),) = Counter(outcome.fault for outcome in failures).most_common(1)
        example = next(outcome for outcome in reversed(failures) if outcome.fault == fault)
        retry = "The next run tries them again, up to max_tries."
        return f"{_ADVICE.get(fault, '')} {summary} {retry} Task {example.task_id}: {example.reason}"

    def find_pass_rate_collapse(self) -> tuple[list[Outcome], str | None]:
        """Return the wrong answers at the end of the round as FAILED, if they are too many to be chance, and why."""
        wrong: list[Outcome] = []
        for index in sorted(self._first_tries, reverse=True):
            if self._first_tries[index].run_status == MAPPED:
                break
            wrong.append(self._first_tries[index])
        if len(wrong) < MIN_SUSPECT_TASKS or (1 - self._earlier_pass_rate) ** len(wrong) > MAX_COLLAPSE_PROBABILITY:
            return [], None
        problem = (
            f"The pass rate collapsed: none of the last {len(wrong)} new tasks passed. Check what the tools in `agent` "
            "return, and the tasks' `expected`. The wrong answers are not published, and the next run tries them "
            f"again. If the tasks are that hard, set allow_low_pass_rate. Task {wrong[0].task_id}: {wrong[0].reason}"
        )
        return list(map(withhold_for_pass_rate, wrong)), problem

    def _find_tool_outage(self, results: list[Outcome]) -> list[Outcome]:
        by_task = {outcome.task_id: outcome for outcome in results}
        by_error: dict[str, list[tuple[int, Outcome]]] = defaultdict(list)
        for index, outcome in enumerate(by_task.values()):
            if outcome.fault == "tool":
                by_error[re.sub(r"\d+", "", outcome.get_attempt().tool_error)[:80]].append((index, outcome))
        for hits in by_error.values():
            spans = (last[0] - first[0] for first, last in zip(hits, hits[MIN_SUSPECT_TASKS - 1 :], strict=False))
            is_dense = any(span < MAX_CONSECUTIVE_FAILURES for span in spans)
            if is_dense or len(hits) > max(1, self._max_failed_share * len(by_task)):
                return [outcome for _, outcome in hits]
        return []


def is_new_evidence(job: Job, outcome: Outcome) -> bool:
    """Return whether `outcome` says something about the current materialization."""
    if outcome.get_attempt().is_declined or outcome.fault == "doubt" or may_be_invalid_task(job.state, outcome):
        return False
    if outcome.fault == "tool" and not isinstance(job, AttemptJob):
        return False  # the error is a recorded one
    is_repeat = (
        outcome.run_status == FAILED and job.outcome.tries and job.previous and job.previous.fault == outcome.fault
    )
    return not is_repeat or outcome.fault in _SERVICE_FAULTS


def withhold_for_pass_rate(outcome: Outcome) -> Outcome:
    return outcome.to_failed("doubt", f"Wrong answer while the pass rate had collapsed. {outcome.reason}")
