"""Decide which of a run's grades counts. The order of precedence is that of `core.grades.resolve_grade`."""

import polars as pl

from distill_pipeline.core.outcomes import MAPPED, SKIPPED
from distill_pipeline.dataset.curation.rules import IS_APPROVED


def resolve_grades(runs: pl.DataFrame, passed_statuses: list[str], judge_threshold: float) -> pl.DataFrame:
    """Set `status` and `has_passed` from an outcomes table, else the run's own grade, else the judge's score.

    A person's approval overrides all three, and leaves `status` as it is.
    """
    is_in_table = pl.col("table_status").is_not_null()
    is_ungraded, score = ~is_in_table & pl.col("status").is_null(), pl.col("given_score")
    is_judged = is_ungraded & score.is_not_null()
    judged_status = pl.when(score >= judge_threshold).then(pl.lit(MAPPED)).when(is_judged).then(pl.lit(SKIPPED))
    runs = runs.with_columns(
        status=pl.coalesce("table_status", "status", judged_status),
        score=pl.when(is_in_table).then("table_score").otherwise("score"),
        judge_score=pl.when(is_judged).then(score).otherwise("judge_score"),
        reason=pl.coalesce("reason", pl.when(is_ungraded).then("given_note")),
        outcome_from=pl.when(is_in_table)
        .then(pl.lit("outcomes table"))
        .when(is_judged)
        .then(pl.lit("judge"))
        .otherwise("outcome_from"),
    )
    return runs.with_columns(
        has_passed=pl.col("status").is_in([status.upper() for status in passed_statuses]) | IS_APPROVED,
        is_rescued=pl.col("is_rescued") & ~IS_APPROVED,
    )
