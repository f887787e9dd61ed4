"""The current state of a project. Reading takes no lock, so it works during a materialization."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import polars as pl
import polars.selectors as cs

from distill_pipeline.core.human_reviews import HumanReview, read_reviews
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory, read_cache
from distill_pipeline.core.summaries import CurationSummary
from distill_pipeline.dataset.configs import KEPT_RUN_CONFIGS
from distill_pipeline.dataset.curation.manual_overrides import add_review_columns
from distill_pipeline.dataset.curation.rules import IS_KEPT, REASONS_LIFTED_BY_APPROVAL
from distill_pipeline.dataset.curation.task_columns import TASK_COLUMN_PREFIX
from distill_pipeline.dataset.release.status import ReleaseStatus, read_release_status
from distill_pipeline.review.caching import cache_last_result
from distill_pipeline.review.errors import NotFoundError, TableNotReadyError
from distill_pipeline.review.run_store import RunRow, TrajectoryReader, get_file_signature, read_curated_runs
from distill_pipeline.review.versions import read_version_columns

_IDENTIFIER_COLUMNS = (
    "run_id",
    "task_id",
    "duplicate_of",
    "parent_run_id",
    "model_id",
    "source_root",
    "source_path",
    "status",
)
_CONFIGS = pl.col("configs").fill_null([])
_IS_RELEASED_AS_KEPT = pl.any_horizontal(_CONFIGS.list.contains(config) for config in KEPT_RUN_CONFIGS)
_HAS_LOST_APPROVAL = pl.col("is_review_cleared") & pl.col("reject_reason").is_in(REASONS_LIFTED_BY_APPROVAL)
# The curated table reflects the review, and the latest version does not.
_IS_REVIEW_UNRELEASED = pl.any_horizontal(
    (pl.col("review") == "rejected") & (_CONFIGS.list.len() > 0),
    ((pl.col("review") == "approved") | pl.col("is_review_cleared")) & IS_KEPT & ~_IS_RELEASED_AS_KEPT,
    _HAS_LOST_APPROVAL & _IS_RELEASED_AS_KEPT,
).fill_null(False)


@dataclass(eq=False)
class RunTable:
    """The curated table, newest run first, joined with the released versions and the current reviews.

    The column `is_pending` marks a review that the table or the latest version does not reflect yet.
    """

    runs: pl.DataFrame
    summary: CurationSummary
    trajectories: TrajectoryReader
    release_status: ReleaseStatus = field(default_factory=ReleaseStatus)
    reviews: list[HumanReview] = field(default_factory=list)  # in the order of their file

    def apply_reviews(self, reviews: list[HumanReview]) -> RunTable:
        """Return the table with `review`, `review_note` and `is_pending` as `reviews` leave them."""
        runs = add_review_columns(self.runs.drop("review", "review_note"), reviews, self.summary.content_columns)
        is_pending = pl.col("review").ne_missing(pl.col("applied_review"))
        if self.release_status.released_data_version != self.summary.data_version:
            is_pending |= _IS_REVIEW_UNRELEASED
        return replace(self, runs=runs.with_columns(is_pending=is_pending), reviews=reviews)

    @cache_last_result
    def rewind_reviews(self, review_count: int) -> RunTable:
        """Return the table as it was when only the first `review_count` reviews existed."""
        return self.apply_reviews(self.reviews[:review_count])

    @cached_property
    def pending_review_count(self) -> int:
        """Runs with the same text share one review."""
        return self.runs.select(*self.summary.content_columns, "is_pending").filter("is_pending").n_unique()

    def get_run(self, run_id: str) -> RunRow:
        matches = self.runs.filter(run_id=run_id)
        if matches.is_empty():
            raise NotFoundError(f"There is no run '{run_id}'.")
        return matches.row(0, named=True)


class ReviewProject:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.state_directory = StateDirectory(settings.state_dir)
        self.redactor = Redactor.from_settings(settings)
        self._last_complete_table: RunTable | None = None

    def get_table(self) -> RunTable:
        """Return the current table. Only the files that changed since the last call are read."""
        table = self._read_curated_table(get_file_signature(self.state_directory.curation))
        table = self._add_version_columns(table, tuple(self.state_directory.versions()))
        return self._add_review_columns(
            table, read_release_status(self.state_directory), get_file_signature(self.state_directory.verdicts)
        )

    @cache_last_result
    def _read_curated_table(self, summary_signature: object) -> RunTable:
        # Curation deletes the summary before it replaces the other files, and writes it after them.
        state_directory = self.state_directory
        if summary := read_cache(state_directory.curation, CurationSummary):
            runs = read_curated_runs(state_directory)
            if get_file_signature(state_directory.curation) == summary_signature:
                self._last_complete_table = RunTable(
                    self._prepare_runs(runs), summary, TrajectoryReader(state_directory)
                )
        if self._last_complete_table is None:
            raise TableNotReadyError(
                f"{state_directory.root} has no curated table yet. Materialize curated_table first."
            )
        return self._last_complete_table

    def _prepare_runs(self, runs: pl.DataFrame) -> pl.DataFrame:
        runs = runs.with_columns(
            *(self._redact_identifiers(runs[column]) for column in _IDENTIFIER_COLUMNS),
            *map(self._redact_identifiers, runs.select(cs.starts_with(TASK_COLUMN_PREFIX) & cs.string())),
            *map(self._redact_name_lists, runs.select("tools_called", "tools_declared")),
            tokens=pl.col("input_tokens") + pl.col("output_tokens"),
            usd=pl.coalesce("usd", pl.when(pl.col("paid_tokens") == 0).then(0.0)),  # free at any price
            applied_review="review",
        )
        return runs.sort("started", descending=True, nulls_last=True, maintain_order=True)

    def _redact_identifiers(self, identifiers: pl.Series) -> pl.Series:
        """Redact `identifiers` again, since a key can be configured after the table was written."""
        distinct = identifiers.drop_nulls().unique().to_list()
        if self.redactor.redact_text(joined := "\n".join(distinct)) == joined:
            return identifiers
        return identifiers.replace({identifier: self.redactor.redact_id(identifier) for identifier in distinct})

    def _redact_name_lists(self, lists: pl.Series) -> pl.Series:
        names = lists.explode().drop_nulls().unique()
        redacted = self._redact_identifiers(names)
        return lists if redacted.equals(names) else lists.list.eval(pl.element().replace(names, redacted))

    @cache_last_result
    def _add_version_columns(self, table: RunTable, version_directories: tuple[Path, ...]) -> RunTable:
        columns = read_version_columns(self.state_directory, version_directories, self.redactor)
        return replace(table, runs=table.runs.join(columns, "run_id", "left", maintain_order="left"))

    @cache_last_result
    def _add_review_columns(self, table: RunTable, status: ReleaseStatus, reviews_signature: object) -> RunTable:
        reviews = read_reviews(self.state_directory.verdicts)
        for review in reviews:  # a key can be configured after the note was written
            review.note = self.redactor.redact_text(review.note)
        return replace(table, release_status=status).apply_reviews(reviews)
