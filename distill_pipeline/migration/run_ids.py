"""Format 1 named a run without an id FILE:LINE. Find the current run_id of such a run in an old version."""

import polars as pl

from distill_pipeline.core.parquet import scan_table
from distill_pipeline.core.storage import StateDirectory


def replace_line_based_run_ids(rows: pl.DataFrame, state: StateDirectory) -> pl.DataFrame:
    """`rows` have the `run_id`, `source_path` and `source_line` that format 1 published."""
    location = ["source_path", "source_line"]
    runs = scan_table(state.runs).select(*location, current_id="run_id").unique(location).collect()
    was_named_by_line = pl.col("run_id").str.replace(r"#\d+$", "").str.ends_with(pl.format(":{}", "source_line"))
    run_id = pl.coalesce(pl.when(was_named_by_line).then("current_id"), "run_id")
    return rows.join(runs, location, "left", maintain_order="left").with_columns(run_id=run_id).drop("current_id")
