"""The filters that select runs by the value of one column. Their names are the page's URL parameters."""

import re

import polars as pl

from distill_pipeline.dataset.curation.groups import GROUP_ALIASES, explode_groups, is_categorical, is_in_group
from distill_pipeline.dataset.curation.task_columns import TASK_COLUMN_PREFIX, get_task_columns
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.review.caching import cache_last_result
from distill_pipeline.review.errors import NotFoundError
from distill_pipeline.review.project import RunTable

MAX_OPTION_COUNT = 500
TASK_FILTER_PREFIX = "column."
RANGE_COLUMNS = {"turns": "turns", "length": "conversation_tokens"}
_COLUMNS = {
    **GROUP_ALIASES,
    **RANGE_COLUMNS,
    "declared_tool": "tools_declared",
    "split": "split",
    "task": "task_id",
    "parent": "parent_run_id",
    "version": "added_in",
    "removed_in": "removed_in",
}
_LABELS = {"version": "Added in version", "length": "Tokens"}
_RANGE = re.compile(r"(\d{1,15})(?:-(\d{1,15}))?")


def is_filter_name(name: str) -> bool:
    return name in _COLUMNS or name.startswith(TASK_FILTER_PREFIX)


def format_filter_name(name: str) -> str:
    if name.startswith(TASK_FILTER_PREFIX):
        return name.removeprefix(TASK_FILTER_PREFIX)
    return _LABELS.get(name) or name.replace("_", " ").capitalize()


def get_filter_column(runs: pl.DataFrame, name: str) -> str:
    if name in _COLUMNS:
        return _COLUMNS[name]
    column, task_columns = name.removeprefix(TASK_FILTER_PREFIX), get_task_columns(runs)
    if column not in task_columns:
        raise NotFoundError(f"The tasks have no column '{column}'. They have: {', '.join(task_columns) or 'none'}.")
    return TASK_COLUMN_PREFIX + column


def match_filter(runs: pl.DataFrame, name: str, value: str) -> pl.Expr:
    """Match the `runs` that the filter `name` selects. The `value` of a range is "3", or "3-5" with both ends."""
    column = get_filter_column(runs, name)
    if name in RANGE_COLUMNS:
        if not (bounds := _RANGE.fullmatch(value)):
            raise ConfigurationError(f"{name} must be a number or a range such as 3-5, not '{value}'.")
        return pl.col(column).is_between(int(bounds[1]), int(bounds[2] or bounds[1]))
    is_match = is_in_group(runs, column, value)
    return is_match | (pl.col("source_path") == value) if name == "source" else is_match


def list_filter_values(runs: pl.DataFrame, name: str) -> list[str]:
    return explode_groups(runs, get_filter_column(runs, name))["value"].unique().sort().to_list()


def list_task_filters(runs: pl.DataFrame) -> dict[str, bool]:
    """Return the filter name of each task column, and whether the column holds categories."""
    return {
        TASK_FILTER_PREFIX + column: is_categorical(runs[TASK_COLUMN_PREFIX + column], MAX_OPTION_COUNT)
        for column in get_task_columns(runs)
    }


@cache_last_result
def list_filter_options(table: RunTable) -> dict[str, list[str]]:
    """Return the options of each filter that has a drop-down list."""
    task_filters = [name for name, has_categories in list_task_filters(table.runs).items() if has_categories]
    names = ["source", "teacher", "tool", *task_filters, "split", "version"]
    return {name: list_filter_values(table.runs, name)[:MAX_OPTION_COUNT] for name in names}
