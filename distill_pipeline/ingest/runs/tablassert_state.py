"""What a state.json proves. It describes only a task's latest run, and its counters span all of them."""

from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from distill_pipeline.core.identity import ANY_CONTENT
from distill_pipeline.core.outcomes import MAPPED, PENDING, RUNNING, SKIPPED
from distill_pipeline.core.parquet import scan_table, write_table
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.redaction.tables import redact_columns
from distill_pipeline.core.storage import read_state
from distill_pipeline.errors import InputError
from distill_pipeline.ingest.lines import InvalidLineError, decode_line
from distill_pipeline.ingest.outcome_lines import Count
from distill_pipeline.ingest.runs.store_tables import StoreTables

STATE_SCORES = ["best_coverage", "biolink_valid_pct", "demoted_edge_pct", "qc_pass_rate"]
STATE_SCHEMA: dict[str, Any] = {
    "task_id": pl.String,
    "state_status": pl.String,
    "attempts": pl.Int64,
    "last_edits": pl.String,
    "coverages": pl.List(pl.Float64),
    "below_threshold": pl.List(pl.Boolean),  # for each entry of coverage_history: was it below the threshold?
    **{f"state_{name}": pl.Float64 for name in STATE_SCORES},
}
_RECORD_SCHEMA: dict[str, Any] = {
    "status": pl.String,
    "attempts": pl.Int64,
    "last_edits": pl.String,
    "coverage_history": pl.List(pl.Float64),
    **dict.fromkeys(STATE_SCORES, pl.Float64),
}
_MEMORY_SCHEMA: dict[str, Any] = {
    "memory_key": pl.String,
    "status": pl.String,
    "is_rescued": pl.Boolean,
    **dict.fromkeys(STATE_SCORES, pl.Float64),
}
_TASK_KEY = ["source", "task_id"]
_DEFAULT_THRESHOLD = 0.25


class _StateRecord(msgspec.Struct, omit_defaults=True, gc=False):
    run_id: Any = None
    status: str | None = None
    attempts: Count | None = None
    last_edits: str | None = None
    coverage_history: list[float | None] | None = None
    best_coverage: float | None = None
    biolink_valid_pct: float | None = None
    demoted_edge_pct: float | None = None
    qc_pass_rate: float | None = None


class _State(msgspec.Struct):
    records: dict[str, _StateRecord]
    metrics: dict[str, Any] | None = None


def read_state_table(path: Path) -> pl.DataFrame:
    try:
        state = decode_line(path.read_bytes(), msgspec.json.Decoder(_State, strict=False).decode)[0]
    except InvalidLineError as cause:
        read_state(path)  # it names the line, where the file is not JSON at all
        raise InputError(f"{path} is corrupt: {cause}. The file was left as it is.") from None
    threshold = (state.metrics or {}).get("map_threshold")
    threshold = threshold if isinstance(threshold, int | float) else _DEFAULT_THRESHOLD
    # A record with a run_id is the pipeline's own, and its runs have outcome lines.
    records = {task_id: record for task_id, record in state.records.items() if record.run_id is None}
    return pl.read_json(msgspec.json.encode(list(records.values())), schema=_RECORD_SCHEMA).select(
        task_id=pl.Series(list(records), dtype=pl.String),
        state_status=pl.col("status").str.strip_chars().str.to_uppercase(),
        attempts="attempts",
        last_edits=pl.col("last_edits").fill_null(""),
        coverages="coverage_history",
        below_threshold=pl.col("coverage_history").fill_null([]).list.eval(pl.element().fill_null(0) < threshold),
        **{f"state_{name}": pl.col(name) for name in STATE_SCORES},
    )


def apply_state_files(runs: pl.DataFrame, tables: StoreTables, redactor: Redactor) -> pl.DataFrame:
    """Give the runs without an outcome line the status that state.json proves now, or proved earlier.

    What it proves is stored in memory/, since the article's next run overwrites it.
    """
    snapshots = [
        scan_table(tables.state.trajectories / source.state.table_name).with_columns(source=pl.lit(number, pl.Int32))
        for number, source in enumerate(tables.index.sources)
        if source.state and source.state.table_name
    ]
    states = pl.concat([pl.LazyFrame(schema=STATE_SCHEMA | {"source": pl.Int32}), *snapshots]).collect()
    states = states.with_columns(redact_columns(states.select("task_id"), redactor))
    path = tables.state.remembered_outcomes
    memory = scan_table(path).collect() if path.exists() else pl.DataFrame(schema=_MEMORY_SCHEMA)
    joined = _join_memory(_add_task_history(runs.lazy()), memory).join(
        states.lazy(), _TASK_KEY, "left", maintain_order="left"
    )
    result = _resolve_status(joined).collect()
    proven = result.filter("is_proven").select(*_MEMORY_SCHEMA)
    if proven.join(memory, list(_MEMORY_SCHEMA), "anti", nulls_equal=True).height:
        write_table(path, pl.concat([memory, proven]).unique("memory_key", keep="last"))
    return result


def _add_task_history(runs: pl.LazyFrame) -> pl.LazyFrame:
    """Sort by task and time, and add what each task's other runs show."""
    task = pl.col("task_number")  # faster to group by than the id
    runs = runs.sort(*_TASK_KEY, "started", "run_number", "outcome")
    runs = runs.with_columns(task_number=pl.struct(_TASK_KEY).rle_id())
    runs = runs.with_columns(
        follows_same_task=((task == task.shift()) & pl.col("task_id").is_not_null()).fill_null(False)
    )
    follows, history_length = pl.col("follows_same_task"), pl.col("coverage_history_len")
    is_audited = (pl.col("judge_calls") + pl.col("reflexion_calls")) > 0
    lacks_opening = ~pl.col("is_opening").fill_null(True)
    overlaps = lacks_opening.shift() | (pl.col("last_line").shift() > pl.col("run_number")) | pl.col("has_foreign_step")
    return runs.with_columns(
        is_latest=~follows.shift(-1).fill_null(False),
        is_audited=is_audited,
        task_runs=(~lacks_opening).sum().over(task),
        task_audited_runs=is_audited.sum().over(task),
        has_earlier_reflexion=pl.col("reflexion_calls").sum().over(task) > pl.col("reflexion_calls"),
        earlier_history_length=pl.when(follows).then(history_length.shift()).forward_fill().over(task).fill_null(0),
        # Two processes worked on this article at once, so the state may be that of either.
        is_concurrent=follows & overlaps.fill_null(False),
    )


def _join_memory(runs: pl.LazyFrame, memory: pl.DataFrame) -> pl.LazyFrame:
    """A key does not depend on the file's path, nor on how its JSON is escaped."""
    prefix = pl.format("{} {}", "task_id", pl.col("timestamp").fill_null(""))
    nth = pl.int_range(pl.len()).over("task_number", "timestamp", "reply_hash")
    lacks_line = pl.col("outcome").is_null()
    runs = runs.with_columns(
        memory_key=pl.when(lacks_line).then(pl.format("{} {} {}", prefix, pl.col("reply_hash").fill_null(0), nth)),
        wildcard_key=pl.when(lacks_line).then(pl.format("{} {} {}", prefix, pl.lit(ANY_CONTENT), nth)),
    )
    is_known = pl.col("memory_key").is_in(memory["memory_key"].implode())
    runs = runs.with_columns(known_key=pl.when(is_known).then("memory_key").otherwise("wildcard_key"))
    remembered = memory.lazy().rename({"memory_key": "known_key"})
    return runs.join(remembered, "known_key", "left", suffix="_remembered", maintain_order="left")


def _resolve_status(runs: pl.LazyFrame) -> pl.LazyFrame:
    has_line, is_remembered = pl.col("outcome").is_not_null(), pl.col("status_remembered").is_not_null()
    # Concurrent runs can write their lines one after the other. The state then lacks the coverage of one of them.
    # An answer that was forced at max_steps seldom has a coverage, so it is no sign of that if this run was judged.
    has_answer, task = ~pl.col("is_open_ended").fill_null(True), pl.col("task_number")
    forced_answers = (has_answer & pl.col("has_forced_answer")).sum().over(task) * (pl.col("judge_calls") > 0)
    lacks_coverage = pl.col("below_threshold").list.len() + forced_answers < has_answer.sum().over(task)
    follows_unknown = pl.col("follows_same_task") & (has_answer & ~has_line & ~is_remembered).shift()
    has_counters = pl.col("attempts").is_not_null()
    may_be_others_pass = follows_unknown & lacks_coverage & has_counters & (pl.col("state_status") != SKIPPED)
    # Its history must also extend the one that the outcome line of the previous run describes.
    earlier_length = pl.col("earlier_history_length")
    is_shorter = pl.col("below_threshold").list.len() <= earlier_length
    earlier_entry = pl.col("coverages").list.get((earlier_length - 1).clip(0), null_on_oob=True)
    differs = _differs_from_line(earlier_entry, shift=1).fill_null(False) & pl.col("follows_same_task")
    may_be_others_pass |= (earlier_length > 0) & (is_shorter | differs) & (pl.col("state_status") == MAPPED)
    runs = runs.with_columns(is_concurrent=pl.col("is_concurrent") | may_be_others_pass.fill_null(False))
    # A status without counters is weaker proof than one that was read while this run was the latest.
    runs = runs.with_columns(is_proven=~has_line & _proves_status() & (has_counters | ~is_remembered))
    is_proven = pl.col("is_proven")

    def resolve(name: str, from_line: pl.Expr, from_state: pl.Expr) -> pl.Expr:
        remembered = pl.col(f"{name}_remembered")
        return pl.when(has_line).then(from_line).when(is_proven).then(from_state).otherwise(remembered).alias(name)

    is_revised = pl.col("is_rescued") | (pl.col("reflexion_calls") > 0)
    rescued_by_line = pl.when("is_ours").then(is_revised).otherwise(_was_edited(pl.col("coverage_history_len")))
    runs = runs.with_columns(
        resolve("status", pl.col("status"), pl.col("state_status")),
        resolve("is_rescued", rescued_by_line, _was_edited(pl.col("below_threshold").list.len())),
        *(resolve(name, pl.col(name), pl.col(f"state_{name}")) for name in STATE_SCORES),
        outcome_from=pl.when(has_line)
        .then(pl.lit("outcome line"))
        .when(is_proven | is_remembered)
        .then(pl.lit("state.json")),
    )
    coverage = pl.coalesce("coverage_pct", "best_coverage")
    return runs.with_columns(score=pl.coalesce("score", coverage), coverage_pct=coverage, coverage=coverage)


def _proves_status() -> pl.Expr:
    """Return whether the task's record in state.json is about this very run.

    Tablassert adds one to `attempts` for each run, and one for each try to improve a low coverage, so the
    number of runs follows. It differs from the runs in the file if one was not recorded, or if two
    processes overwrote each other's state.
    """
    attempts, recorded, below_threshold = pl.col("attempts"), pl.col("task_runs"), pl.col("below_threshold")
    runs = attempts - below_threshold.list.sum()
    has_passed = pl.col("state_status") != "SKIPPED"
    counts_agree = (
        (runs == recorded)
        # No improvement was tried: each run left one entry.
        | ((attempts == recorded) & (below_threshold.list.len() == recorded) & (pl.col("last_edits") == ""))
        # Runs are missing from the file, but each that got as far as a coverage is in it.
        | (
            has_passed
            & (runs > recorded)
            & (below_threshold.list.len() == pl.col("task_audited_runs"))
            & pl.col("is_audited")
        )
        | (~has_passed & (runs < recorded) & (recorded <= attempts))
    )
    without_counts = ~pl.col("is_ours") | (recorded == 1)
    return (
        pl.col("is_latest")
        & ~pl.col("is_concurrent")
        & ~pl.col("state_status").is_in([RUNNING, PENDING])
        & counts_agree.fill_null(without_counts)
    ).fill_null(False)


def _was_edited(history_length: pl.Expr) -> pl.Expr:
    """Return whether Tablassert may have changed the answer before it passed, by reflexion or by its own rules.

    Each edit adds an entry to coverage_history, after a low one, and leaves a note in last_edits.
    """
    grew_by_one = history_length - pl.col("earlier_history_length") <= 1
    covers_run = pl.col("below_threshold").list.len() >= history_length
    # A process beside this run's may have overwritten the state with a history of its own.
    entry = pl.col("coverages").list.get((history_length - 1).clip(0), null_on_oob=True)
    covers_run &= ~_differs_from_line(entry).fill_null(False)
    follows_high = ~pl.col("below_threshold").list.get((history_length - 2).clip(0), null_on_oob=True)
    note = pl.col("last_edits")
    note_is_older = note.str.contains("reflexion") & pl.col("has_earlier_reflexion") & pl.col("is_latest")
    is_cleared = (covers_run & ((note == "") | follows_high | note_is_older)).fill_null(False)
    return (pl.col("reflexion_calls") > 0) | ~(grew_by_one.fill_null(True) | is_cleared)


def _differs_from_line(coverage: pl.Expr, shift: int = 0) -> pl.Expr:
    """Return whether `coverage` is none of those in the outcome line of the run `shift` rows earlier."""
    distances = ((coverage - pl.col(name).shift(shift)).abs() for name in ("coverage_pct", "best_coverage"))
    return pl.min_horizontal(distances) > 1e-3
