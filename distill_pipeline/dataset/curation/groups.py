"""Group runs by the values of a column, for `group_limits`, the card and the review page."""

import polars as pl

NO_VALUE = "(none)"  # the group of a null, an empty string or an empty list
# Short names for the columns that runs are commonly grouped by.
GROUP_ALIASES = {"source": "source_root", "teacher": "model_id", "tool": "tools_called"}


def explode_groups(runs: pl.DataFrame, column: str, *kept_columns: str) -> pl.DataFrame:
    """Return `kept_columns` and `value`, with one row for each group that a run is in."""
    rows = runs.select(*kept_columns, value=column)
    if rows.schema["value"] == pl.List:
        rows = rows.explode("value", empty_as_null=True)
    return rows.with_columns(_to_group_value(pl.col("value")))


def is_in_group(runs: pl.DataFrame, column: str, value: str) -> pl.Expr:
    """Match the `runs` to which `explode_groups` gives `value`."""
    if runs.schema[column] != pl.List:
        return _to_group_value(pl.col(column)) == value
    has_value = pl.col(column).list.contains(value)
    return has_value | (pl.col(column).list.len().fill_null(0) == 0) if value == NO_VALUE else has_value


def is_categorical(values: pl.Series, max_group_count: int) -> bool:
    """Return whether `values` are short labels that repeat, as opposed to ids or free text."""
    distinct = values.drop_nulls().unique().cast(pl.String)
    return 0 < len(distinct) <= min(max_group_count, values.count() - 1) and bool(
        (distinct.str.len_chars() <= 80).all()
    )


def _to_group_value(values: pl.Expr) -> pl.Expr:
    return values.cast(pl.String).replace("", None).fill_null(NO_VALUE)
