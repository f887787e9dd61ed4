"""Select the runs of a list. A query is both the page's URL and the options of `distill-pipeline runs`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlencode

import msgspec
import polars as pl

from distill_pipeline.dataset.curation.schema import REJECT_REASONS
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.review.errors import NotFoundError
from distill_pipeline.review.filters import TASK_FILTER_PREFIX, is_filter_name, list_filter_values, match_filter
from distill_pipeline.review.project import RunTable
from distill_pipeline.review.search import SearchIndex

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
_SORT_COLUMNS = {"longest": "turns", "errors": "errors", "tokens": "tokens", "score": "score"}
_REASON = pl.col("reject_reason").fill_null("kept")


class RunQuery(msgspec.Struct, frozen=True, omit_defaults=True):
    search: Annotated[str, msgspec.Meta(max_length=500)] = ""
    reason: str = ""  # "kept", "rejected", or one reject reason
    filters: dict[str, str] = {}  # values by filter name; see filters.py
    review: Literal["", "approved", "rejected", "none", "pending"] = ""
    sort: Literal["", "longest", "errors", "tokens", "score"] = ""
    sample: _Count = 0
    seed: _Count = 0
    # How many reviews existed when the sample was drawn. Later ones do not change which runs are in it.
    review_count: _Count | None = None

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def with_filter(self, name: str, value: str) -> Self:
        """Return the query with the filter `name` set to `value`, or without it if `value` is empty."""
        return self.replace(filters={key: item for key, item in (self.filters | {name: value}).items() if item})

    def to_url(self, path: str = "/", **extra_parameters: Any) -> str:
        parameters = {name: value for name, value in extra_parameters.items() if value}
        parameters |= msgspec.to_builtins(self.replace(filters={})) | self.filters
        return f"{path}?{urlencode(parameters)}" if parameters else path


def parse_query(parameters: Mapping[str, Any]) -> RunQuery:
    fields = {name: value for name, value in parameters.items() if value != ""}
    fields["filters"] = {name: value for name, value in fields.items() if is_filter_name(name)}
    try:
        return msgspec.convert(fields, RunQuery, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigurationError(f"Invalid filter: {error}") from None


def validate_query(query: RunQuery, table: RunTable) -> None:
    """Raise NotFoundError for a filter value that matches nothing, since an empty list would hide a typo."""
    if query.reason not in ("", *(reasons := ["kept", "rejected", *REJECT_REASONS])):
        raise NotFoundError(f"There is no such reason. There are: {', '.join(reasons)}.")
    for name, value in query.filters.items():
        is_open_ended = name in ("source", "teacher", "tool") or name.startswith(TASK_FILTER_PREFIX)
        if is_open_ended and table.runs.filter(match_filter(table.runs, name, value)).is_empty():
            values = ", ".join(option[:80] for option in list_filter_values(table.runs, name)[:40])
            raise NotFoundError(f"There is no such {name.removeprefix(TASK_FILTER_PREFIX)}. There are: {values}.")


def find_candidates(table: RunTable, query: RunQuery, index: SearchIndex, open_run_id: str = "") -> pl.DataFrame:
    """Return the runs that the funnel counts: those that match every filter of `query` but `reason`.

    `open_run_id` stays in the list after its review changes.
    """
    runs = table.runs
    for name, value in query.filters.items():
        runs = runs.filter(match_filter(runs, name, value))
    if query.review:
        runs = runs.filter(_match_review(table, query, open_run_id))
    if phrase := query.search.strip():
        pattern = f"(?i){pl.escape_regex(phrase)}"
        is_column_match = pl.any_horizontal(pl.col("run_id", "task_id", "review_note").str.contains(pattern))
        runs = runs.filter(is_column_match | pl.col("text_key").is_in(index.find_text_keys(phrase).implode()))
        runs = runs.sort(~((pl.col("run_id") == phrase) | (pl.col("task_id") == phrase)), maintain_order=True)
    return runs


def _match_review(table: RunTable, query: RunQuery, open_run_id: str) -> pl.Expr:
    is_match = pl.col("is_pending") if query.review == "pending" else pl.col("review").fill_null("none") == query.review
    if query.sample and query.review_count is not None:
        run_ids = table.rewind_reviews(query.review_count).runs.select(pl.col("run_id").filter(is_match)).to_series()
        return pl.col("run_id").is_in(run_ids.implode())
    return is_match | (pl.col("run_id") == open_run_id)


def select_runs(runs: pl.DataFrame, query: RunQuery) -> pl.DataFrame:
    """Filter the candidate `runs` by reason, then sample and sort them."""
    if query.reason:
        runs = runs.filter(_REASON != "kept" if query.reason == "rejected" else query.reason == _REASON)
    if query.sample:
        random_key = pl.col("run_id").hash(query.seed)
        runs = runs.filter(pl.col("turns") > 0).bottom_k(query.sample, by=random_key).sort(random_key)
    if query.sort:
        runs = runs.sort(_SORT_COLUMNS[query.sort], descending=True, nulls_last=True, maintain_order=True)
    return runs


def count_by_reason(runs: pl.DataFrame) -> dict[str, int]:
    """Return the count of kept `runs`, then that of each reject reason in descending order."""
    counts = runs.group_by(reason=_REASON).len()
    return dict(counts.sort(pl.col("reason") != "kept", -pl.col("len").cast(pl.Int64), "reason").rows())
