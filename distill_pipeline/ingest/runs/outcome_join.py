"""Join each recorded run with its own outcome line."""

import polars as pl

from distill_pipeline.ingest.runs.grouping import RUN_KEY

_IS_OWN_LINE = pl.col("format_version") > 0
_RUN_ID = ["source", "run_id"]


def parse_time(column: str) -> pl.Expr:
    """Parse ISO 8601, with or without fractional seconds and an offset."""
    text = pl.col(column)
    with_offset = text.str.to_datetime("%+", time_unit="us", time_zone="UTC", strict=False, cache=False)
    remaining = pl.when(with_offset.is_null()).then(text).str
    naive = remaining.to_datetime("%Y-%m-%dT%H:%M:%S%.f", time_unit="us", time_zone="UTC", strict=False, cache=False)
    return pl.coalesce(with_offset, naive)


def select_last_own_lines(outcomes: pl.DataFrame) -> pl.DataFrame:
    """Resuming or regrading a run appends a line, so the last line of each run_id counts."""
    return outcomes.filter(_IS_OWN_LINE).unique(_RUN_ID, keep="last")


def join_outcome_lines(runs: pl.DataFrame, outcomes: pl.DataFrame) -> pl.DataFrame:
    """Add the columns of each run's outcome line, and its number as `outcome`. A line without calls is a run too."""
    outcomes = outcomes.with_row_index("outcome").with_columns(written=parse_time("timestamp"))
    own_lines, other_lines = select_last_own_lines(outcomes).lazy(), outcomes.lazy().filter(~_IS_OWN_LINE)
    own_pairs = runs.lazy().filter("is_ours").join(own_lines, _RUN_ID)

    # Runs that share a run_id are told apart by time: a run can lack its outcome, and an outcome its calls.
    ordinal = pl.int_range(pl.len()).over(_RUN_ID)
    others = runs.lazy().filter(~pl.col("is_ours") & pl.col("run_id").is_not_null()).sort(RUN_KEY)
    others = others.select(
        *RUN_KEY, "run_id", "ended", nth=ordinal, next_start=pl.col("started").shift(-1).over(_RUN_ID)
    )
    candidates = others.join(other_lines.select(*_RUN_ID, "outcome", "written", outcome_nth=ordinal), _RUN_ID)
    is_in_order = pl.col("nth") == pl.col("outcome_nth")
    is_in_time = (pl.col("written") >= pl.col("ended")) & (pl.col("written") <= pl.col("next_start")).fill_null(True)
    timed_pairs = candidates.filter(is_in_time.fill_null(is_in_order)).sort("written", ~is_in_order, "outcome")
    timed_pairs = timed_pairs.unique(RUN_KEY, keep="first", maintain_order=True).unique("outcome", keep="first")

    pairs = pl.concat([part.select(*RUN_KEY, "outcome") for part in (own_pairs, timed_pairs)])
    lines = pl.concat([own_lines, other_lines]).drop("timestamp", "pmc_id").rename({"run_status": "status"})
    joined = (
        runs.lazy().join(pairs, RUN_KEY, "left").join(lines, "outcome", "full", suffix="_of_outcome", coalesce=True)
    )
    return joined.with_columns(
        *(pl.coalesce(name, f"{name}_of_outcome").alias(name) for name in ("source", "run_id", "is_sample")),
        pl.coalesce("task_id_of_outcome", "task_id").alias("task_id"),  # a task can be renumbered after its run
        pl.col("calls", "turns", "judge_calls", "reflexion_calls", "errors").fill_null(0),
        pl.col("input_tokens", "output_tokens").fill_null(0),
        pl.col("status").str.strip_chars().str.to_uppercase(),
        is_ours=pl.coalesce("is_ours", _IS_OWN_LINE),
        started=pl.coalesce("started", "written"),
    ).collect()
