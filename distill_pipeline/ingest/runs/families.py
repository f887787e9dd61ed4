"""A family is a conversation with its sub-agents, its forks and its continuations after a compaction."""

import polars as pl


def add_family_columns(runs: pl.DataFrame) -> pl.DataFrame:
    """Add the task of each family's first conversation, whose split the whole family takes, and `parent_run_id`."""
    runs = runs.sort("is_sub_agent", "time", "run_id")
    members = runs.with_row_index("number").filter(pl.col("family").list.len() > 0)
    roots = list(range(runs.height))

    def find_root(number: int) -> int:
        while roots[number] != number:
            roots[number] = roots[roots[number]]
            number = roots[number]
        return number

    first_members: dict[int, int] = {}
    for number, family in members.select("number", "family").rows():
        for key in family:
            earlier, later = sorted((find_root(number), find_root(first_members.setdefault(key, number))))
            roots[later] = earlier
    root = pl.lit(pl.Series(list(map(find_root, range(runs.height))), dtype=pl.Int64))
    runs = runs.with_columns(
        family_task_id=pl.col("task_id").gather(root),
        family_task_hash=pl.col("task_hash").gather(root),
        parent_run_id=pl.when(root != pl.int_range(pl.len())).then(pl.col("run_id").gather(root)),
    )
    # A sub-agent is no attempt at its parent's task, so it must not compete with the parent for `best_n`.
    has_parents_task_id = (pl.col("task_id") == pl.col("family_task_id")) & (
        pl.col("task_hash") != pl.col("family_task_hash")
    )
    own_task_id = pl.format("{}/{}", "task_id", "task_hash")
    return runs.with_columns(task_id=pl.when(has_parents_task_id).then(own_task_id).otherwise("task_id"))
