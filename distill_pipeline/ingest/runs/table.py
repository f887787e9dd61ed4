"""Put the runs of all sources in one table."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import polars as pl

from distill_pipeline.core.outcomes import MAPPED
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.redaction.tables import redact_columns
from distill_pipeline.ingest.formats.records import SCORE_COLUMNS
from distill_pipeline.ingest.frames import get_schema
from distill_pipeline.ingest.rows import StoredRow
from distill_pipeline.ingest.runs.grouping import RUN_KEY
from distill_pipeline.ingest.runs.logged import find_logged_runs
from distill_pipeline.ingest.runs.recorded import find_recorded_runs
from distill_pipeline.ingest.runs.store_tables import StoreTables

_STORED_SCHEMA: dict[str, Any] = {
    "source": pl.Int32,
    "run_number": pl.Int64,
    "pack": pl.String,
    **get_schema(StoredRow),
}
_TEXT_COLUMNS = [
    *("status", "table_status", "outcome_from", "reason", "license", "agent_version", "grader_version"),
    *("parent_run_id", "family_task_id"),
]
RUN_SCHEMA: dict[str, Any] = {
    **_STORED_SCHEMA,
    **dict.fromkeys(_TEXT_COLUMNS, pl.String),
    **dict.fromkeys(["score", "table_score", "judge_score", "usd", "recorded_usd"], pl.Float64),
    **dict.fromkeys(["first_line", "paid_tokens", "recorded_tokens"], pl.Int64),
    "started": pl.Datetime("us", "UTC"),
    "family_task_hash": pl.UInt64,
    "is_unjudged": pl.Boolean,  # its source names no field with a grade
    **dict.fromkeys(["is_sample", "is_rescued", "is_incomplete", "has_several_conversations"], pl.Boolean),
    **{name: getattr(pl, dtype) for name, (dtype, _) in SCORE_COLUMNS.items()},
}
SIDE_CALL_SCHEMA: dict[str, Any] = _STORED_SCHEMA | {"purpose": pl.String}


@dataclass
class RunTables:
    runs: pl.DataFrame  # RUN_SCHEMA, with source_path and in order of precedence
    side_calls: pl.DataFrame  # SIDE_CALL_SCHEMA
    unused_calls: int
    skipped: Counter[str]  # what the sources hold that gave no run, by reason


def load_runs(tables: StoreTables, redactor: Redactor) -> RunTables:
    """Return the runs of all sources. Their ids and notes are redacted."""
    skipped = tables.index.count_skipped()
    used_tables = {name for chunk in tables.index.chunks for name in chunk.row_ranges}
    parts, side_calls = [pl.DataFrame(schema=RUN_SCHEMA)], pl.DataFrame(schema=SIDE_CALL_SCHEMA)
    if used_tables & {"fragments", "outcomes"}:
        recorded, side_calls = find_recorded_runs(tables, redactor)
        parts.append(_conform(recorded, RUN_SCHEMA))
    if used_tables & {"conversations", "calls"} and (logged := find_logged_runs(tables, skipped)).height:
        parts.append(_conform(logged, RUN_SCHEMA))
    runs = pl.concat(parts)
    paths = pl.Series([source.file.path for source in tables.index.sources], dtype=pl.String)
    texts = redact_columns(runs.select("run_id", "task_id", "model_id", "context_gap", *_TEXT_COLUMNS), redactor)
    runs = runs.with_columns(*texts, source_path=pl.lit(paths).gather("source"), source_line="line")
    runs = runs.with_columns(undeclared_tools=pl.col("tools_called").list.set_difference("tools_declared").list.sort())
    for cause, count in runs["context_gap"].drop_nulls().value_counts().sort("context_gap").rows():
        skipped[f"conversations' replies from {cause} on"] += count
    # Format 1 derived the id of such a task from its first turn alone. `withdraw` and the splits still know that id.
    former_ids = [key and f"{key:016x}" for key in runs["first_turn_hash"].to_list()]
    runs = runs.with_columns(former_task_id=pl.Series(former_ids, dtype=pl.String))
    unused_calls = sum(chunk.calls for source in tables.index.sources for chunk in source.file.chunks) - int(
        runs["calls"].sum()
    )
    return RunTables(
        _make_ids_unique(_sort_by_precedence(runs)), _conform(side_calls, SIDE_CALL_SCHEMA), unused_calls, +skipped
    )


def _conform(table: pl.DataFrame, schema: dict[str, Any]) -> pl.DataFrame:
    """Select the columns of `schema`. A missing one is null, or false if it is a flag."""
    present = set(table.columns)

    def select_column(name: str, dtype: Any) -> pl.Expr:
        values = (pl.col(name).cast(dtype) if name in present else pl.repeat(None, pl.len(), dtype=dtype)).alias(name)
        return values.fill_null(False) if name.startswith(("is_", "has_")) else values

    return table.select(select_column(name, dtype) for name, dtype in schema.items())


def _sort_by_precedence(runs: pl.DataFrame) -> pl.DataFrame:
    """Where only one of several runs can stay, the first does. File and line decide only between equal runs."""
    keys = ["started", "run_id", pl.col("status") != MAPPED, -pl.col("score"), "status", "model_id", *RUN_KEY]
    return runs.sort(keys, nulls_last=True, maintain_order=True).with_row_index("precedence")


def _make_ids_unique(runs: pl.DataFrame) -> pl.DataFrame:
    if runs["run_id"].n_unique() == runs.height:
        return runs
    nth = pl.int_range(1, pl.len() + 1).over("run_id")
    return runs.with_columns(run_id=pl.when(nth == 1).then("run_id").otherwise(pl.format("{}#{}", "run_id", nth)))
