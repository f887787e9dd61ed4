"""Pass rates and their differences, with confidence intervals."""

import math
from dataclasses import dataclass
from statistics import fmean

from distill_pipeline.core.outcomes import MAPPED, Outcome
from distill_pipeline.rollout.report import format_cost_per_solved_task

_Z_95 = 1.96
COMPARISON_COLUMNS = ("Agent", "Passed", "95% interval", "The student's lead, in points", "Steps", "Per solved task")


@dataclass
class EvaluationScore:
    passes: dict[str, bool]  # by task id
    mean_steps: float
    token_count: int = 0  # this and `usd` are of all attempts, passed or not
    usd: float = 0.0

    @classmethod
    def from_outcomes(cls, outcomes: list[Outcome]) -> EvaluationScore:
        """Score `outcomes`. An answer that reflexion repaired does not count as a pass."""
        passes = {outcome.task_id: outcome.run_status == MAPPED and not outcome.is_rescued for outcome in outcomes}
        attempts = [outcome.get_attempt() for outcome in outcomes]
        token_count, usd = sum(sum(each.tokens) for each in attempts), sum(each.usd for each in attempts)
        return cls(passes, fmean(outcome.steps for outcome in outcomes), token_count, usd)

    @property
    def pass_count(self) -> int:
        return sum(self.passes.values())

    @property
    def task_count(self) -> int:
        return len(self.passes)

    @property
    def rate(self) -> float:
        return self.pass_count / self.task_count

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval of `rate`."""
        weight = _Z_95**2 / self.task_count
        half_width = math.sqrt(weight * self.rate * (1 - self.rate) + weight**2 / 4)
        center = self.rate + weight / 2
        return max(0, (center - half_width) / (1 + weight)), min(1, (center + half_width) / (1 + weight))

    def find_common_tasks(self, other: EvaluationScore) -> list[str]:
        return [task_id for task_id in self.passes if task_id in other.passes]

    def compute_lead(self, other: EvaluationScore) -> tuple[float, float, float]:
        """Return `rate` minus `other.rate` on their common tasks, and its paired 95% Bonett-Price interval."""
        pairs = [(self.passes[task_id], other.passes[task_id]) for task_id in self.find_common_tasks(other)]
        wins, losses = pairs.count((True, False)), pairs.count((False, True))
        won, lost = (wins + 1) / (len(pairs) + 2), (losses + 1) / (len(pairs) + 2)
        half_width = _Z_95 * math.sqrt((won + lost - (won - lost) ** 2) / (len(pairs) + 2))
        return (wins - losses) / len(pairs), max(-1, won - lost - half_width), min(1, won - lost + half_width)

    def format_lead(self, other: EvaluationScore) -> str:
        return "{:+.0f} ({:+.0f} to {:+.0f})".format(*(100 * share for share in self.compute_lead(other)))


def build_comparison_rows(scores: dict[str, EvaluationScore]) -> list[tuple[str, ...]]:
    """Return the cells under `COMPARISON_COLUMNS` for each of `scores`, one of which is named "student"."""
    return [
        (
            agent_name,
            f"{score.pass_count} of {score.task_count}",
            "{:.0%} to {:.0%}".format(*score.interval),
            "" if agent_name == "student" else scores["student"].format_lead(score),
            f"{score.mean_steps:.1f}",
            format_cost_per_solved_task(score.token_count, score.usd, score.pass_count),
        )
        for agent_name, score in scores.items()
    ]
