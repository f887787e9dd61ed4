"""The share of the tasks that is solved, against all that has been spent on them."""

from distill_pipeline.core.outcomes import read_outcomes
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.rollout.planning.jobs import gives_row

MAX_POINT_COUNT = 200


def compute_cost_curve(state: StateDirectory) -> tuple[str, list[tuple[float, float]]]:
    """Return the unit of cost, and points of (cost so far, percent of tasks solved) in the order of the attempts.

    The unit is USD, or tokens if no attempt has a price.
    """
    outcomes, superseded = read_outcomes(state.outcomes)
    runs = [run for run in outcomes.values() if run.attempt and not run.is_sample]
    task_count = len({run.task_id for run in runs})
    is_priced = any(run.get_attempt().usd for run in runs)
    solved, cost, points = set[str](), 0.0, [(0.0, 0.0)]
    for run in runs:
        cost += run.get_attempt().usd if is_priced else sum(run.get_attempt().tokens)
        if gives_row(run) and run.run_id not in superseded:
            solved.add(run.task_id)
        points.append((cost, 100 * len(solved) / task_count))
    return "USD" if is_priced else "tokens", [*points[: -1 : len(points) // MAX_POINT_COUNT + 1], points[-1]]
