"""The runs of state directories, ours and Tablassert's: fragments are joined, and each run gets its outcome."""

import polars as pl

from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.redaction.tables import redact_columns
from distill_pipeline.ingest.fragments import FragmentRow, store_fragment
from distill_pipeline.ingest.runs.grouping import IS_AGENT, RUN_KEY, assign_runs
from distill_pipeline.ingest.runs.outcome_join import join_outcome_lines, parse_time, select_last_own_lines
from distill_pipeline.ingest.runs.store_tables import StoreTables
from distill_pipeline.ingest.runs.tablassert_state import apply_state_files
from distill_pipeline.ingest.store import PackWriter, TrajectoryStore

# For each fragment: its pack, its calls' record, its chunk's line base, and the positions of the calls that count.
FragmentsJob = list[tuple[str, int, int, list[int] | None]]


def find_recorded_runs(tables: StoreTables, redactor: Redactor) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return one row per run, and one per call of a judge, a revision or a simulated user."""
    outcomes = tables.read_table("outcomes").drop("pack", "line_base")
    fragments = tables.read_table("fragments")
    fragments = assign_runs(fragments.with_columns(pl.col("line", "first_line", "last_line") + pl.col("line_base")))
    recorded = fragments.group_by(RUN_KEY).agg(
        recorded_tokens=(pl.col("input_tokens") + pl.col("output_tokens")).sum(), recorded_usd=pl.col("cost_usd").sum()
    )
    fragments = _keep_listed_calls(fragments, outcomes)
    agent_parts, side_calls = _join_fragments(fragments.filter(IS_AGENT), tables), fragments.filter(~IS_AGENT)
    runs = _aggregate_runs(agent_parts, side_calls).join(recorded, RUN_KEY, "left")
    runs = join_outcome_lines(runs, outcomes)
    runs = runs.with_columns(redact_columns(runs.select("task_id"), redactor))  # memory/ stores it
    runs = apply_state_files(runs, tables, redactor)
    task_id = pl.col("task_id").fill_null("")
    runs = runs.with_columns(
        run_id=pl.coalesce("run_id", pl.format("{}:{}", task_id, pl.col("timestamp").fill_null("").str.head(26))),
        task_id=task_id,
        is_incomplete=_is_incomplete(),
    )
    return runs, side_calls


def _keep_listed_calls(fragments: pl.DataFrame, outcomes: pl.DataFrame) -> pl.DataFrame:
    """Add `positions`, which is null if all of a fragment's calls count, and drop the fragments in which none does.

    A resumed run leaves lines behind that its outcome does not list. A run whose outcome line was lost is made again
    under the same run_id, and then its later lines count.
    """
    listed = select_last_own_lines(outcomes).select("source", "run_id", "call_indexes").explode("call_indexes")
    listed = listed.drop_nulls("call_indexes").unique().with_columns(is_listed=True)
    fragments = fragments.with_row_index("row")
    own = fragments.filter("is_ours").select("row", "source", "run_id", "first_line", "calls", "call_indexes")
    calls = own.with_columns(position=pl.int_ranges("calls")).explode("call_indexes", "position")
    calls = calls.join(listed, ["source", "run_id", "call_indexes"], "left", maintain_order="left")
    has_list = pl.col("run_id").is_in(listed["run_id"].unique().implode())
    counts = pl.col("is_listed").fill_null(~has_list) & pl.struct("source", "run_id", "call_indexes").is_last_distinct()
    calls = calls.with_columns(counts=counts)
    partial = calls.join(calls.filter(~pl.col("counts")), "row", "semi", maintain_order="left")
    partial = partial.group_by("row").agg(positions=pl.col("position").filter("counts"))
    fragments = fragments.join(partial, "row", "left", maintain_order="left").drop("row")
    return fragments.filter(pl.col("positions").list.len().ne_missing(0))


def _join_fragments(fragments: pl.DataFrame, tables: StoreTables) -> pl.DataFrame:
    """Return one fragment per run, with all the agent calls that count."""
    is_whole_run = pl.struct(RUN_KEY).is_unique() & pl.col("positions").is_null()
    parts = pl.struct("pack", "calls_record", "line_base", "positions")
    groups = fragments.filter(~is_whole_run).group_by(RUN_KEY, maintain_order=True)
    runs = groups.agg(pl.col("size").sum(), parts=parts, key=parts.struct.json_encode().str.join())

    def get_job(index: int) -> tuple[FragmentsJob, int]:
        run = runs.row(index, named=True)
        return [tuple(part.values()) for part in run["parts"]], run["size"]

    joined = tables.derive_rows("runs", FragmentRow, runs["key"], get_job, _store_run).hstack(runs.select(RUN_KEY))
    return pl.concat([fragments.filter(is_whole_run).select(joined.columns), joined])


def _store_run(job: FragmentsJob, store: TrajectoryStore, writer: PackWriter) -> FragmentRow:
    run_calls = []
    for (_, _, line_base, positions), calls in zip(job, store.load_calls([part[:2] for part in job]), strict=True):
        for call in calls if positions is None else map(calls.__getitem__, positions):
            call.line += line_base
            run_calls.append(call)
    return store_fragment(run_calls, writer)


def _aggregate_runs(agent_parts: pl.DataFrame, side_calls: pl.DataFrame) -> pl.DataFrame:
    """Return the agent's row of each run, with counts that include its side calls."""
    first = ["run_id", "is_ours", "is_sample", "timestamp"]
    summed = ["calls", "input_tokens", "output_tokens"]
    shared = [*RUN_KEY, *first, *summed, "task_id", "purpose", "first_line", "last_line", "last_timestamp"]
    indexes = pl.col("call_indexes").list
    rows = pl.concat(
        part.select(*shared, min_index=indexes.min(), max_index=indexes.max()) for part in (agent_parts, side_calls)
    )
    groups = rows.sort(*RUN_KEY, "first_line").group_by(RUN_KEY)
    totals = groups.agg(
        pl.col(*first, "first_line").first(),
        pl.col(*summed).sum(),
        pl.col("task_id").first(ignore_nulls=True),
        pl.col("last_timestamp").last(),
        pl.col("last_line", "max_index").max(),
        pl.col("min_index").min(),
        **{f"{purpose}_calls": (pl.col("purpose") == purpose).sum() for purpose in ("judge", "reflexion")},
    )
    runs = totals.join(agent_parts.drop(*shared[len(RUN_KEY) :], "call_indexes"), RUN_KEY, "left")
    return runs.with_columns(started=parse_time("timestamp"), ended=parse_time("last_timestamp"))


def _is_incomplete() -> pl.Expr:
    calls, listed_count = pl.col("calls"), pl.col("call_indexes").list.len()
    has_gap = calls != pl.col("max_index") - pl.col("min_index") + 1
    ours = (calls != listed_count).fill_null(has_gap) | (pl.col("unrecorded_calls") > 0).fill_null(False)
    # A judge's line may be missing from a run of Tablassert's without harm to the agent's lines.
    theirs = ~pl.col("is_opening") | pl.col("is_open_ended") | pl.col("has_index_gap")
    theirs |= (pl.col("steps") > pl.col("turns") + 1).fill_null(False)
    return pl.when("is_ours").then(ours).otherwise(theirs)
