"""Upgrade what only memory/ holds: outcomes that state.json no longer shows, splits, reviews and judgements."""

import shutil

from distill_pipeline.core.identity import ANY_CONTENT
from distill_pipeline.core.parquet import scan_table, write_table
from distill_pipeline.core.records import FORMAT_VERSION
from distill_pipeline.core.storage import StateDirectory, write_atomically
from distill_pipeline.migration.identities import list_former_identities
from distill_pipeline.migration.marker import mark_current, read_format_version

_OBSOLETE_CACHE_FILES = ("index.json", "merged_runs.msgpack", "curation.json")


def upgrade_memory(state: StateDirectory) -> None:
    directory = state.remembered_outcomes.parent
    if (version := read_format_version(directory)) == FORMAT_VERSION:
        return
    if state.remembered_outcomes.exists():
        _remove_content_hashes(state)
    if version == 1 and state.remembered_splits.exists():
        # Some tasks now have another id. The next curated table gives them the split of their old one.
        with write_atomically(state.former_splits) as temporary:
            temporary.write_bytes(state.remembered_splits.read_bytes())
    if version == 2:
        list_former_identities(state)
    shutil.rmtree(state.cache / "chunks", ignore_errors=True)
    for name in _OBSOLETE_CACHE_FILES:
        (state.cache / name).unlink(missing_ok=True)
    mark_current(directory)


def _remove_content_hashes(state: StateDirectory) -> None:
    """A key is "task timestamp hash nth", and each earlier format defined that hash otherwise."""
    import polars as pl  # slow to import

    key = pl.col("memory_key")
    outcomes = scan_table(state.remembered_outcomes).collect()
    outcomes = outcomes.with_columns(
        key.str.replace(r" \d+ (\d+)$", f" {ANY_CONTENT} $1"), has_hash=key.str.contains(r" \d+ \d+$")
    )
    # A key with a hash was proven later than the same key without one.
    outcomes = outcomes.filter(pl.col("has_hash") == pl.col("has_hash").max().over(key)).drop("has_hash").unique()
    # If only the hash told two different outcomes apart, neither is proven.
    write_table(state.remembered_outcomes, outcomes.filter(key.is_unique()))
