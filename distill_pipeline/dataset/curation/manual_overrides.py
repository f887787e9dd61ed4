"""What people decided about single runs: their reviews, and the ids that they named in settings.

Each decision holds for every run with the same text, or a duplicate would take the place of what was removed.
"""

import re

import polars as pl

from distill_pipeline.core import identity
from distill_pipeline.core.human_reviews import HumanReview
from distill_pipeline.dataset.curation import rules
from distill_pipeline.ingest.summary import CONTENT_HASHES

_IDS = ("run_id", "task_id")
_QUOTED = r"'(?:[^']|'')*'"
_ID_COMPARISON = re.compile(
    rf"\b(run_id|task_id)\"?\s*(?:(?:not\s+)?in\s*\(|=|<>|!=)((?:[\s,]*{_QUOTED})+)", re.IGNORECASE
)
_REVIEW = ["review", "review_note"]
_SCHEMA = (
    dict.fromkeys(CONTENT_HASHES, pl.UInt64)
    | dict.fromkeys([*_REVIEW, "run_id"], pl.String)
    | {"reviewed_turns": pl.Int64}
)


def add_review_columns(runs: pl.DataFrame, reviews: list[HumanReview], content: list[str]) -> pl.DataFrame:
    """Add `review` and `review_note`. Runs that agree in the columns of `content` share them."""
    latest_reviews = _select_latest_reviews(reviews, content)
    # A log that has grown since it was rejected still holds the rejected text. An approval does not cover new turns.
    grown = runs.select("run_id", "turns", *content).join(
        latest_reviews.filter(review="rejected").drop(CONTENT_HASHES), "run_id"
    )
    both = [
        frame.select(*content, *_REVIEW)
        for frame in (grown.filter(pl.col("turns") > pl.col("reviewed_turns")), latest_reviews)
    ]
    latest = pl.concat(both).unique(content, keep="last").filter(pl.col("review") != "undone")
    return runs.join(latest, content, "left", maintain_order="left")


def is_review_cleared(runs: pl.DataFrame, reviews: list[HumanReview], content: list[str]) -> pl.Expr:
    """Select the runs whose last review was undone."""
    cleared = _select_latest_reviews(reviews, content).filter(review="undone")
    return pl.col("run_id").is_in(runs.select("run_id", *content).join(cleared, content, "semi")["run_id"].implode())


def is_filtered_by_id(runs: pl.DataFrame, condition: str | None) -> pl.Expr:
    """Select the runs that `filter` leaves out by name, as in `task_id <> 'a'`: under another id they would meet it.

    A filter that lets only some ids in, or that reads other columns, says nothing against a run's text.
    """
    if condition is None or not any(name in condition for name in _IDS):
        return pl.lit(False)
    renamed = (runs.with_columns(pl.col(*_IDS) + "\0"), runs.with_columns(**dict.fromkeys(_IDS, pl.lit("\0"))))
    would_meet = pl.any_horizontal(~rules.fails_filter(other, condition) for other in renamed)
    return rules.include_duplicates(rules.fails_filter(runs, condition) & would_meet)


def describe_unmatched_overrides(
    runs: pl.DataFrame, reviews: list[HumanReview], content: list[str], withdrawn: list[str], condition: str | None
) -> list[str]:
    """Return a sentence for each kind of override that matches no run, as after a typo."""

    def find_missing(names: list[str], *columns: str) -> list[str]:
        known = pl.concat([runs[column] for column in columns]).implode()
        named = pl.Series(names, dtype=pl.String)
        return named.filter(~named.is_in(known)).to_list()

    in_filter = [
        name
        for column, listed in _ID_COMPARISON.findall(condition or "")
        for name in find_missing(
            [text[1:-1].replace("''", "'") for text in re.findall(_QUOTED, listed)], column.lower()
        )
    ]
    lost = _select_latest_reviews(reviews, content).filter(pl.col("review") != "undone").join(runs, content, "anti")
    lost = lost.join(runs.drop_nulls("review"), "run_id", "anti")
    found = {
        "`withdraw` names tasks that have no run": find_missing(withdrawn, *rules.TASK_ID_COLUMNS),
        "`filter` names ids that match no run": in_filter,
        "These runs have a verdict, but their text is no longer in any source": sorted(lost["run_id"]),
    }
    return [f"{what}: {_format_names(names)}." for what, names in found.items() if names]


def _select_latest_reviews(reviews: list[HumanReview], content: list[str]) -> pl.DataFrame:
    """Select the last review of each text."""
    rows = [
        (*identity.parse_content_id(own.content_id), own.decision, own.note, own.run_id, own.turns) for own in reviews
    ]
    return pl.DataFrame(rows, _SCHEMA, orient="row").unique(content, keep="last", maintain_order=True)


def _format_names(names: list[str]) -> str:
    return ", ".join(map(repr, names[:20])) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")
