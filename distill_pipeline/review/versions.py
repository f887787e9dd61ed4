"""Describe the dataset's versions: their rows, their cost, and the runs that each added and removed."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl

from distill_pipeline.core.parquet import scan_table
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.dataset.release.manifest import Manifest, read_manifest
from distill_pipeline.migration.run_ids import replace_line_based_run_ids
from distill_pipeline.review.costs import CostSummary, compute_cost

_CHANGE_COLUMNS = ("added_in", "removed_in")
_ROW_SCHEMA = {"run_id": pl.String, "source_path": pl.String, "source_line": pl.Int64}


@dataclass
class VersionView:
    manifest: Manifest
    row_counts: dict[str, int]  # by config
    tokens: int  # in the rows of the default config
    cost: CostSummary | None  # since the previous version; None if the time of that is unknown
    added_run_count: int  # of those that are still in the curated table
    removed_run_count: int  # likewise
    removal_reasons: dict[str, int]  # run counts
    changed_settings: list[tuple[str, Any, Any]]  # name, old value, new value

    @property
    def default_row_count(self) -> int:
        return self.row_counts[self.manifest.default_config]


def read_version_history(state: StateDirectory, runs: pl.DataFrame, redactor: Redactor) -> list[VersionView]:
    """Return the versions, newest first. `runs` has the columns of `read_version_columns`."""
    added_counts, removed_counts = (dict(runs[name].explode().value_counts().rows()) for name in _CHANGE_COLUMNS)
    runs = runs.select("is_own", "started", "usd", "paid_tokens")
    versions: list[VersionView] = []
    previous: Manifest | None = None
    for manifest in map(read_manifest, state.versions()):
        (manifest.settings,) = redactor.redact([manifest.settings])
        lengths, old_settings = manifest.lengths(manifest.default_config), previous.settings if previous else {}
        start = manifest.changes.since_created or (previous.created if previous else "")
        has_start = start or not manifest.changes.since
        view = VersionView(
            manifest=manifest,
            row_counts={config: sum(splits.values()) for config, splits in manifest.rows.items()},
            tokens=sum(length * count for length, count in lengths.items()),
            cost=compute_cost(select_started_between(runs, start, manifest.created)) if has_start else None,
            added_run_count=added_counts.get(manifest.version, 0),
            removed_run_count=removed_counts.get(manifest.version, 0),
            removal_reasons=dict(Counter(manifest.changes.removed_runs.values()).most_common()),
            changed_settings=[
                (name, old_settings[name], value)
                for name, value in manifest.settings.items()
                if old_settings.get(name, value) != value
            ],
        )
        versions.append(view)
        previous = manifest
    return versions[::-1]


def select_started_between(runs: pl.DataFrame, start: str, end: str = "") -> pl.DataFrame:
    """Return the `runs` that started after the timestamp `start` and no later than `end`. "" is no bound."""
    if start:
        runs = runs.filter(pl.col("started") > datetime.fromisoformat(start))
    return runs.filter(pl.col("started") <= datetime.fromisoformat(end)) if end else runs


def read_version_columns(state: StateDirectory, directories: tuple[Path, ...], redactor: Redactor) -> pl.DataFrame:
    """Return `run_id` and three list columns.

    `added_in` and `removed_in` are the versions that gained or lost a row of the run. `configs` are those in which
    the newest version has one.
    """
    frames = [pl.DataFrame(schema=dict.fromkeys(["run_id", *_CHANGE_COLUMNS, "configs"], pl.String))]
    # A file's name holds the hash of its content, so only the files that differ between versions are compared.
    rows_by_path: dict[str, pl.DataFrame] = {}
    previous_version = ""
    for directory in directories:
        manifest, previous_rows = read_manifest(directory), rows_by_path
        paths = {file.path for file in manifest.files}
        new_rows = _read_row_keys(state, directory, manifest, paths - previous_rows.keys())
        rows_by_path = {path: rows for path, rows in previous_rows.items() if path in paths} | new_rows
        added_ids = pl.Series("run_id", manifest.changes.added_runs, pl.String)
        if added_ids.is_empty() and manifest.changes.since == previous_version:  # the first version lists none
            replaced = _concat_row_keys([rows for path, rows in previous_rows.items() if path not in paths])
            added = _concat_row_keys(list(new_rows.values())).join(replaced, ["run_id", "config"], "anti")
            added_ids = added["run_id"].unique()
        removed_ids = pl.Series("run_id", map(redactor.redact_id, manifest.changes.removed_runs), pl.String)
        for column, run_ids in zip(_CHANGE_COLUMNS, (added_ids, removed_ids), strict=True):
            frames.append(run_ids.to_frame().with_columns(pl.lit(manifest.version).alias(column)))
        previous_version = manifest.version
    frames.append(_concat_row_keys(list(rows_by_path.values())).rename({"config": "configs"}))
    return pl.concat(frames, how="diagonal").group_by("run_id").agg(pl.all().drop_nulls())


def _read_row_keys(
    state: StateDirectory, directory: Path, manifest: Manifest, paths: set[str]
) -> dict[str, pl.DataFrame]:
    scans = {
        file.path: scan_table(directory / file.path).select(*_ROW_SCHEMA, config=pl.lit(file.config))
        for file in manifest.files
        if file.path in paths
    }
    frames = pl.collect_all(scans.values())
    if manifest.format_version == 1:
        frames = [replace_line_based_run_ids(frame, state) for frame in frames]
    return {path: frame.select("run_id", "config").unique() for path, frame in zip(scans, frames, strict=True)}


def _concat_row_keys(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat([pl.DataFrame(schema={"run_id": pl.String, "config": pl.String}), *frames])
