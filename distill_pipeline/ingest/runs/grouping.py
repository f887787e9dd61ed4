"""Assign each fragment to its run. A run's key is its `source` and its `run_number`, which is its first line."""

from collections import defaultdict

import polars as pl

RUN_KEY = ["source", "run_number"]
IS_AGENT = pl.col("purpose") == "agent"


def assign_runs(fragments: pl.DataFrame) -> pl.DataFrame:
    """Add `run_number`, sort by run, and drop the calls that either of two processes could have written."""
    line, opens = pl.col("first_line"), pl.col("is_opening")
    rows = (
        fragments.with_row_index("row")
        .select(
            "row",
            "source",
            "first_line",
            "last_line",
            "purpose",
            "run_id",
            "task_id",
            "is_opening",
            "is_ours",
            first_index=pl.col("call_indexes").list.first(),
            last_index=pl.col("call_indexes").list.last(),
        )
        .sort("source", "first_line")
    )
    is_schema_1 = pl.col("run_id").is_null()

    # Schema 2 gives two runs of one article in one invocation the same run_id.
    begins = (opens & ~pl.col("is_ours")) | pl.struct("source", "run_id").is_first_distinct()
    named = rows.filter(~is_schema_1).with_columns(run_number=pl.when(begins).then(line))
    named = named.with_columns(pl.col("run_number").forward_fill().over("source", "run_id"))
    # In schema 1, a step continues its article's run only if it is its process's very next call.
    begins = (opens | (pl.col("first_index") != pl.col("last_index").shift() + 1)).fill_null(True)
    steps = rows.filter(is_schema_1 & IS_AGENT)
    steps = steps.with_columns(run_number=pl.when(begins).then(line).forward_fill().over("source", "task_id"))
    side_calls = [
        _assign_side_calls(steps.filter(source=source), calls)
        for (source,), calls in rows.filter(is_schema_1 & ~IS_AGENT).group_by("source")
    ]
    assigned = pl.concat([named, steps, *side_calls]).sort(*RUN_KEY, "first_line")
    return fragments[assigned["row"]].with_columns(assigned["run_number"])


def _assign_side_calls(steps: pl.DataFrame, side_calls: pl.DataFrame) -> pl.DataFrame:
    """Schema 1 names no article on judge and reflexion lines. Each follows its process's last call, by call_index."""
    line, index = pl.col("first_line"), pl.col("first_index")
    runs = steps.group_by("run_number").agg(index.first(), pl.col("last_line", "last_index").last())
    # Each event consumes a process whose next call has an index, or leaves one at the following index, or both.
    none = pl.lit(None, pl.Int64)
    events = pl.concat(
        [
            runs.select(line="run_number", consumed=index, produced=none, run="run_number"),
            runs.select(line="last_line", consumed=none, produced=pl.col("last_index") + 1, run="run_number"),
            side_calls.select(line=line, consumed=index, produced=index + 1, run=none),
        ]
    ).sort("line", maintain_order=True)

    waiting: dict[int, list[tuple[int, int]]] = defaultdict(list)  # index: (run, the line since which it waits)
    consumers: dict[int, list[int]] = defaultdict(list)  # index: the lines that consumed it
    owners: dict[int, int] = {}
    ambiguous: set[int] = set()
    for number, consumed, produced, run in events.iter_rows():
        owner = number  # with no process waiting, a line is a run of its own
        if consumed is not None and waiting[consumed]:
            # Take the process seen last. The others at this index are invocations that ended there...
            owner, since = waiting[consumed].pop()
            if consumers[consumed] and consumers[consumed][-1] > since:
                # ...unless one continues after all. Then the lines since could belong to either.
                ambiguous.update([number, *(other for other in consumers[consumed] if other > since)])
            consumers[consumed].append(number)
        if run is None:
            run = owners[number] = owner
        if produced is not None:
            waiting[produced].append((run, number))
    assigned = side_calls.with_columns(run_number=line.replace_strict(owners, return_dtype=pl.Int64))
    # What follows an ambiguous line is ambiguous too.
    return assigned.filter(~line.is_in(list(ambiguous)).cum_max().over("run_number"))
