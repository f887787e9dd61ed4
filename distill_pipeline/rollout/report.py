"""What a batch of attempts did, and the tasks' statuses after it."""

import re
from collections import Counter

import msgspec

from distill_pipeline.core.progress import format_count
from distill_pipeline.models.budget import CostTotals

_NUMBERS_AND_QUOTES = re.compile(r"\d+(\.\d+)?|'[^']*'")


def normalize_note(note: str) -> str:
    """Remove the numbers and quoted names from `note`, so that similar notes are grouped."""
    return _NUMBERS_AND_QUOTES.sub("", note)


def format_cost_per_solved_task(token_count: int, usd: float, solved_count: int) -> str:
    if not solved_count:
        return "none solved"
    tokens, usd_per_task = f"{token_count // solved_count:,} tokens", usd / solved_count
    return f"${usd_per_task:.{4 if usd_per_task >= 0.0001 else 6}f} ({tokens})" if usd else tokens


class BatchReport(msgspec.Struct):
    statuses: dict[str, int] = {}  # of the attempts
    revalidated_count: int = 0  # stored attempts that were graded again or replayed
    changes: dict[str, int] = {}  # the new statuses of those whose status changed
    rerun_tool_call_count: int = 0
    new_error_count: int = 0  # FAILED results that repeat no stored one
    unrecorded_calls: int = 0
    waiting: int = 0
    stop_reason: str = ""
    problem: str = ""  # why the materialization fails
    is_fatal: bool = False  # no call can be made or recorded
    retries: int = 0
    spend: dict[str, CostTotals] = {}  # by purpose
    is_priced: bool = True  # the price of every call is known

    @property
    def attempts(self) -> int:
        return sum(self.statuses.values())

    @property
    def total(self) -> CostTotals:
        return sum(self.spend.values(), CostTotals())

    @property
    def cost(self) -> str:
        total = self.total
        usd = f"{'over ' * (not self.is_priced)}${total.usd:,.{2 if total.usd >= 1 else 4}f}"
        is_known = self.is_priced or total.usd
        return f"{format_count(total.calls, 'call')}, {total.tokens:,} tokens, {usd if is_known else 'price unknown'}"

    def __add__(self, other: BatchReport) -> BatchReport:
        return BatchReport(
            dict(Counter(self.statuses) + Counter(other.statuses)),
            self.revalidated_count + other.revalidated_count,
            dict(Counter(self.changes) + Counter(other.changes)),
            self.rerun_tool_call_count + other.rerun_tool_call_count,
            self.new_error_count + other.new_error_count,
            self.unrecorded_calls + other.unrecorded_calls,
            self.waiting + other.waiting,
            self.stop_reason or other.stop_reason,
            self.problem or other.problem,
            self.is_fatal or other.is_fatal,
            self.retries + other.retries,
            {
                key: self.spend.get(key, CostTotals()) + other.spend.get(key, CostTotals())
                for key in self.spend | other.spend
            },
            self.is_priced and other.is_priced,
        )


class TeacherScore(msgspec.Struct):
    """One teacher on the current tasks, over all runs so far. The cost includes revisions and the judge."""

    model_id: str
    tasks: int = 0
    solved: int = 0
    attempts: int = 0
    passes: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0.0

    @property
    def pass_rate(self) -> float:
        return self.passes / (self.attempts or 1)

    @property
    def cost_per_solved_task(self) -> str:
        return format_cost_per_solved_task(self.input_tokens + self.output_tokens, self.usd, self.solved)

    def __str__(self) -> str:
        return (
            f"{self.model_id}: {self.pass_rate:.0%} of {self.attempts:,} attempts passed, "
            f"{self.solved:,} of {self.tasks:,} tasks solved. Per solved task: {self.cost_per_solved_task}."
        )


class TaskStatusSummary(msgspec.Struct):
    task_statuses: dict[str, int]
    commonest_failures: list[tuple[str, int]]
    commonest_error: str
    error_count: int  # FAILED tasks, except wrong answers that are withheld
    withheld_count: int  # runs with a wrong answer that may not be the model's fault, and that will be retried
    abandoned_call_count: int  # in flight when a materialization was terminated, over all materializations
    given_up: int  # tasks that have FAILED `max_tries` times
    ungraded: int  # runs
    teachers: list[TeacherScore]
    data_version: str


class RolloutSummary(msgspec.Struct):
    batch: BatchReport
    tasks: TaskStatusSummary

    @property
    def task_statuses(self) -> dict[str, int]:
        return self.tasks.task_statuses

    def get_problem(self, max_failed_share: float) -> str | None:
        """Return why the materialization fails, if it does. Only a new error can fail it."""
        if self.batch.problem:
            return self.batch.problem
        error_count, task_count = self.tasks.error_count, sum(self.task_statuses.values())
        if not self.batch.new_error_count or error_count <= max_failed_share * task_count:
            return None
        return (
            f"{error_count} of {task_count} tasks are FAILED, more than max_failed_share. "
            f"`distill-pipeline try TASK_ID` shows the traceback. The commonest is {self.tasks.commonest_error}"
        )

    def get_warnings(self) -> list[str]:
        """Return what remains to be done, although the materialization succeeds."""
        batch, tasks = self.batch, self.tasks
        counts = [
            (batch.waiting, "attempt", f"{batch.stop_reason} The next run has {{}} waiting."),
            (tasks.given_up, "task", "Given up after max_tries errors: {}. retry_skipped tries again."),
            (tasks.ungraded, "run", "Not published, for lack of a grade by the current grader: {}."),
            (tasks.withheld_count, "run", "To be tried again, since a tool may have caused the wrong answer: {}."),
        ]
        warnings = [text.format(format_count(count, noun)).strip() for count, noun, text in counts if count]
        if tasks.error_count:
            warnings.append(
                f"Errors: {format_count(tasks.error_count, 'task')}. The commonest is {tasks.commonest_error}"
            )
        return warnings
