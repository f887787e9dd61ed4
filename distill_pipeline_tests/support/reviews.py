"""Review runs as the review page does."""

from pathlib import Path

import polars as pl

from distill_pipeline.core import identity
from distill_pipeline.core.human_reviews import HumanReview, append_reviews
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.ingest.summary import CONTENT_HASHES

STATE = StateDirectory(Path(".distill"))


def review_rows(decision, *indexes):
    """Give `decision` to the runs at these `indexes` of the curated table."""
    runs = pl.read_parquet(STATE.locations)[list(indexes)].select("run_id", *CONTENT_HASHES).rows()
    reviews = [
        HumanReview(decision=decision, content_id=identity.format_content_id(*hashes), run_id=run_id)
        for run_id, *hashes in runs
    ]
    append_reviews(STATE.verdicts, reviews)
