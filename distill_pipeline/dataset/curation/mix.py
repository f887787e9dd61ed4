"""The short form of the mix, for the dataset's card."""

import polars as pl

from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.summaries import GroupSize
from distill_pipeline.dataset.curation.groups import GROUP_ALIASES, explode_groups, is_categorical
from distill_pipeline.dataset.curation.rules import IS_KEPT
from distill_pipeline.dataset.curation.task_columns import TASK_COLUMN_PREFIX, get_task_columns

MAX_LISTED_GROUPS, MAX_CATEGORY_COUNT = 10, 50


def summarize_mix(runs: pl.DataFrame, redactor: Redactor) -> list[GroupSize]:
    """Return the largest groups of kept `runs` by source, by tool, and by each task column that holds categories."""
    columns = [(name.capitalize(), GROUP_ALIASES[name]) for name in ("source", "tool")]
    task_columns = [(name, TASK_COLUMN_PREFIX + name) for name in get_task_columns(runs)]
    kept = runs.select("task_id", "target_tokens", "reject_reason", *(column for _, column in columns + task_columns))
    kept = kept.filter(IS_KEPT)
    tasks = kept.unique("task_id")  # several runs of one task do not make its value a category
    columns += [(name, column) for name, column in task_columns if is_categorical(tasks[column], MAX_CATEGORY_COUNT)]
    sizes = []
    for name, column in columns:
        groups = explode_groups(kept, column, "target_tokens").group_by("value").agg(pl.len(), pl.sum("target_tokens"))
        largest = groups.sort("len", "value", descending=[True, False]).head(MAX_LISTED_GROUPS)
        sizes += [GroupSize(name, redactor.redact_id(value), *counts) for value, *counts in largest.rows()]
    return sizes
