"""Tell the release which trajectories make which rows."""

import polars as pl

from distill_pipeline.core.outcomes import SKIPPED
from distill_pipeline.dataset.curation import rules
from distill_pipeline.ingest.runs.grouping import RUN_KEY

_COLUMNS = ["source", "run_id", "task_id", "model_id", "split", "started", "pack", "record", "line", "offset", "size"]


def select_runs(
    runs: pl.DataFrame, side_calls: pl.DataFrame, content_columns: list[str], keep_duplicates: bool
) -> pl.DataFrame:
    """Return one row for each way in which a run is published. Its `kind` is a SelectionKind.

    Two runs with the same published text agree in `content_columns`.
    """
    table, has_images = runs.lazy(), pl.col("image_count") > 0
    kind = pl.when(has_images).then(pl.lit("vision")).otherwise(pl.lit("kept"))
    selected = [
        table.filter(rules.IS_KEPT).select(*_COLUMNS, "image_count", kind=kind),
        _select_negatives(table.filter(~has_images), content_columns).select(
            *_COLUMNS, "^partner_.*$", kind=pl.lit("negative")
        ),
        _select_side_calls(table, side_calls.lazy(), [] if keep_duplicates else content_columns),
    ]
    selection = pl.concat(selected, how="diagonal").with_columns(pl.col("model_id").fill_null(""))
    return selection.sort("source", "offset", "run_id").collect()


def _select_negatives(runs: pl.LazyFrame, content_columns: list[str]) -> pl.LazyFrame:
    """Select the wrong answers, each with the best kept run of its task as its partner."""
    is_wrong = (pl.col("status") == SKIPPED) & (pl.col("reject_reason") == "not_passed") & (pl.col("turns") > 0)
    negatives = runs.filter(pl.col("is_usable") & is_wrong & ~pl.any_horizontal(*rules.DEFECT_RULES.values()))
    # A conversation that also passed, as under an inconsistent judge, is no example of failure.
    passed = runs.filter(pl.col("has_passed") & ~pl.col("is_rescued"))
    negatives = negatives.join(passed, content_columns, "anti").sort("precedence").unique(content_columns, keep="first")
    task = ["task_id", "task_hash"]
    best = runs.filter(rules.IS_KEPT).join(negatives, task, "semi").sort(rules.get_ranking_keys())
    best = best.unique(task, keep="first").select(*task, partner_pack="pack", partner_record="record")
    return negatives.join(best, task, "left")


def _select_side_calls(runs: pl.LazyFrame, calls: pl.LazyFrame, unique_columns: list[str]) -> pl.LazyFrame:
    """Select each call of the judge, and each revision that passed."""
    is_last = pl.col("line") == pl.col("line").max().over(*RUN_KEY, "purpose")
    calls = calls.drop("run_id", "task_id").with_columns(is_last=is_last)
    owners = runs.filter(pl.col("is_usable") & (pl.col("turns") > 0))
    owners = owners.select(*RUN_KEY, "run_id", "task_id", "split", "started", "is_rescued", "has_passed", "precedence")
    is_passing_revision = (pl.col("purpose") == "reflexion") & pl.all_horizontal("is_rescued", "has_passed", "is_last")
    calls = calls.filter(~pl.col("is_empty") & ~pl.col("is_cut_off") & (pl.col("image_ids").list.len() == 0)).join(
        owners, RUN_KEY
    )
    calls = calls.filter((pl.col("purpose") == "judge") | is_passing_revision).sort("precedence", "line")
    calls = calls.unique(unique_columns, keep="first") if unique_columns else calls
    return calls.select(*_COLUMNS, kind="purpose")
