"""Sum the cost of runs, and keep a cost of zero apart from an unknown price."""

from dataclasses import dataclass

import polars as pl

_IS_OWN = pl.col("is_own")
# The fields of CostSummary, as aggregations.
COST_AGGREGATIONS = {
    "run_count": _IS_OWN.sum(),
    "unpriced_count": (_IS_OWN & pl.col("usd").is_null()).sum(),
    "tokens": pl.col("paid_tokens").sum(),
    "usd": pl.col("usd").sum(),
}


@dataclass
class CostSummary:
    """The cost of this project's own runs. Imported runs cost nothing."""

    run_count: int
    unpriced_count: int
    tokens: int
    usd: float  # of the priced runs


def compute_cost(runs: pl.DataFrame) -> CostSummary:
    return CostSummary(**runs.select(**COST_AGGREGATIONS).row(0, named=True))
