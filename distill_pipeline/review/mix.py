"""Compute the charts of the Mix view. Each bar has the query that lists exactly the runs it counts."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import polars as pl

from distill_pipeline.core.outcomes import FAILED, SUPERSEDED, UNGRADED
from distill_pipeline.dataset.curation.groups import NO_VALUE, explode_groups
from distill_pipeline.dataset.curation.rules import IS_KEPT
from distill_pipeline.review.costs import COST_AGGREGATIONS, CostSummary
from distill_pipeline.review.filters import RANGE_COLUMNS, get_filter_column, list_task_filters
from distill_pipeline.review.project import RunTable
from distill_pipeline.review.query import RunQuery, find_candidates
from distill_pipeline.review.search import SearchIndex

MAX_BARS, MAX_BARS_OF_SINGLE_CHART = 10, 500
# The inclusive upper bound of each bin.
_BIN_BOUNDS = {"turns": [1 << n for n in range(24)], "length": [256 << n for n in range(24)]}
_METRIC_COLUMNS = ("reject_reason", "target_tokens", "has_passed", "is_graded", "is_own", "usd", "paid_tokens")
_METRICS = {
    "kept_count": IS_KEPT.sum(),
    "target_tokens": pl.col("target_tokens").filter(IS_KEPT).sum(),
    "passed_count": pl.col("has_passed").sum(),
    "graded_count": pl.col("is_graded").sum(),
    "cost": pl.struct(value.alias(name) for name, value in COST_AGGREGATIONS.items()),
}


@dataclass
class GroupMetrics:
    """`kept_count` and `target_tokens` are of the kept runs. The pass rate and the cost are of all runs."""

    value: str
    query: RunQuery
    kept_count: int
    target_tokens: int
    passed_count: int
    graded_count: int
    cost: CostSummary


@dataclass
class GroupChart:
    filter_name: str
    groups: list[GroupMetrics]  # the largest ones
    group_count: int


@dataclass
class CountBar:
    label: str
    query: RunQuery
    kept_count: int


class MixCalculator:
    """A chart ignores the filter on its own column, which each of its bars replaces."""

    def __init__(self, table: RunTable, query: RunQuery, index: SearchIndex) -> None:
        self._table, self._query, self._index = table, query, index
        self._matching_runs = self._find_runs(query)

    def compute_totals(self) -> GroupMetrics:
        return _to_metrics(self._matching_runs.select(**_METRICS).row(0, named=True) | {"value": ""}, self._query)

    def list_chart_filters(self) -> dict[str, bool]:
        """Return each filter name that runs can be grouped by, and whether its chart is shown by default."""
        return dict.fromkeys(["source", "teacher", "tool"], True) | list_task_filters(self._table.runs)

    def compute_group_chart(self, filter_name: str, max_bars: int) -> GroupChart:
        runs = self._get_runs_without_filter(filter_name)
        rows = explode_groups(runs, get_filter_column(runs, filter_name), *_METRIC_COLUMNS)
        groups = rows.group_by("value").agg(**_METRICS)
        largest = groups.sort("kept_count", "graded_count", "value", descending=[True, True, False]).head(max_bars)
        metrics = [_to_metrics(row, self._query.with_filter(filter_name, row["value"])) for row in largest.to_dicts()]
        return GroupChart(filter_name, metrics, groups.height)

    def compute_histogram(self, filter_name: str) -> list[CountBar]:
        """Count the kept runs in each bin, from the first that is not empty to the last."""
        values = self._get_runs_without_filter(filter_name).select(pl.col(RANGE_COLUMNS[filter_name]).filter(IS_KEPT))
        bars = []
        for previous_bound, high in pairwise([0, *_BIN_BOUNDS[filter_name]]):
            low = previous_bound + 1
            query = self._query.with_filter(filter_name, f"{low}-{high}" if low < high else str(high))
            kept_count = int(values.to_series().is_between(low, high).sum())
            bars.append(CountBar(f"{low:,}–{high:,}" if low < high else str(high), query, kept_count))
        filled = [index for index, bar in enumerate(bars) if bar.kept_count]
        return bars[filled[0] : filled[-1] + 1] if filled else []

    def find_uncalled_tools(self) -> list[CountBar]:
        """Count the kept runs that declare each tool that no kept run calls."""
        kept = self._get_runs_without_filter("declared_tool").select("tools_declared", "tools_called", "reject_reason")
        kept = kept.filter(IS_KEPT)
        called_names = [NO_VALUE, *explode_groups(kept, "tools_called")["value"].unique()]
        counts = explode_groups(kept, "tools_declared").group_by("value").len()
        counts = counts.filter(~pl.col("value").is_in(called_names)).sort("len", "value", descending=[True, False])
        return [CountBar(name, self._query.with_filter("declared_tool", name), count) for name, count in counts.rows()]

    def _get_runs_without_filter(self, filter_name: str) -> pl.DataFrame:
        if filter_name not in self._query.filters:
            return self._matching_runs
        return self._find_runs(self._query.with_filter(filter_name, ""))

    def _find_runs(self, query: RunQuery) -> pl.DataFrame:
        passed_statuses = cast(list[str], self._table.summary.settings["passed_statuses"])
        has_passed = pl.col("status").is_in([status.upper() for status in passed_statuses])
        is_graded = has_passed | ~pl.col("status").is_in([FAILED, SUPERSEDED, UNGRADED])
        return find_candidates(self._table, query, self._index).with_columns(has_passed=has_passed, is_graded=is_graded)


def _to_metrics(row: dict[str, Any], query: RunQuery) -> GroupMetrics:
    cost = CostSummary(**row.pop("cost"))
    return GroupMetrics(**row, cost=cost, query=query)
