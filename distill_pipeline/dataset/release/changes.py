"""The rows that differ between two versions, and why."""

from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from distill_pipeline.core.outcomes import SKIPPED
from distill_pipeline.core.parquet import scan_table
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.dataset.curation.rules import REASONS_LIFTED_BY_APPROVAL
from distill_pipeline.dataset.release.manifest import DataFile, Manifest, VersionChanges, read_manifest
from distill_pipeline.ingest.archive import read_manifest as read_archive_manifest
from distill_pipeline.migration.run_ids import replace_line_based_run_ids

_KEY = ["config", "run_id", "nth"]
_LOCATION = {"source_path": pl.String, "source_line": pl.Int64}
_SCHEMA = dict.fromkeys(["config", "run_id", "task_id"], pl.String) | {"text": pl.UInt64, "origin": pl.UInt64}


def find_differing_rows(state: StateDirectory, old: Path, before: Manifest, new: Path, after: Manifest) -> pl.DataFrame:
    """Return config, run_id, task_id, source_path, `change` and `is_text_same`. A row that only moved is unchanged."""
    old_files, new_files = ({(file.config, file.split, file.hash) for file in own.files} for own in (before, after))
    shared = old_files & new_files if (before.format_version == 1) == (after.format_version == 1) else set()

    def read_hashes(directory: Path, manifest: Manifest) -> pl.DataFrame:
        files = [file for file in manifest.files if (file.config, file.split, file.hash) not in shared]
        frame = pl.concat([pl.DataFrame(schema=_SCHEMA | _LOCATION), *(_hash_rows(directory, file) for file in files)])
        if manifest.format_version == 1 < max(before.format_version, after.format_version):
            frame = replace_line_based_run_ids(frame, state)
        return frame.with_columns(nth=pl.int_range(pl.len()).over("config", "run_id"))

    both = read_hashes(old, before).join(read_hashes(new, after), _KEY, "full", coalesce=True, suffix="_new")
    is_text_same = pl.col("text") == pl.col("text_new")
    change = (
        pl.when(pl.col("text").is_null())
        .then(pl.lit("added"))
        .when(pl.col("text_new").is_null())
        .then(pl.lit("removed"))
        .when(~is_text_same | (pl.col("origin") != pl.col("origin_new")))
        .then(pl.lit("changed"))
    )
    task_id = pl.coalesce("task_id", "task_id_new")
    differing = both.select(*_KEY, task_id, "source_path", change=change, is_text_same=is_text_same).drop_nulls(
        "change"
    )
    return differing.sort("change", *_KEY)


def compute_changes(
    state: StateDirectory,
    last: Path,
    previous: Manifest,
    directory: Path,
    manifest: Manifest,
    source_paths: list[str],
    redactor: Redactor,
) -> VersionChanges:
    """Compare the version in `directory` with the one in `last`. `source_paths` are the files that were read."""
    rows = find_differing_rows(state, last, previous, directory, manifest)

    def count_by(column: str, change: str, *conditions: pl.Expr) -> dict[str, int]:
        return dict(rows.filter(*conditions, change=change).group_by(column).len().sort(column).iter_rows())

    added, removed_counts, changed = (count_by("config", change) for change in ("added", "removed", "changed"))
    changes = VersionChanges(previous.version, added, removed_counts, changed, since_created=previous.created)
    changes.added_runs = rows.filter(change="added")["run_id"].unique().sort().to_list()
    changes.changed_code = [
        name for name, old in previous.code_versions.items() if old and set(manifest.code_versions[name]) - set(old)
    ]
    if (removed := rows.filter(change="removed")).height:
        path, known_ids = pl.col("source_path"), scan_table(state.runs).select("run_id").collect().to_series()
        # A row holds its path in redacted form.
        is_forgotten = path.is_in(
            list(map(redactor.redact_text, read_archive_manifest(state.imported).forgotten_paths))
        )
        unread = set(removed["source_path"]) - set(map(redactor.redact_text, source_paths))
        is_deleted = path.is_in([name for name in unread if not Path(name).exists()])
        is_lost = is_deleted & ~is_forgotten & ~pl.col("run_id").is_in(known_ids.implode())
        changes.removed_on_purpose = count_by("config", "removed", _is_intentional(state) | is_forgotten)
        changes.removed_with_files = count_by("source_path", "removed", is_lost)
        reasons = _find_removal_reasons(state, removed, manifest)
        changes.removed_runs = {redactor.redact_id(run_id): reason for run_id, reason in reasons.items()}
    return changes


def explain_changes(state: StateDirectory, old: Path, new: Path) -> pl.DataFrame:
    """Return change, config, task_id, run_id and why, for any two versions."""
    before, after = read_manifest(old), read_manifest(new)
    rows = find_differing_rows(state, old, before, new, after)
    reasons: dict[str, str] = {}
    for directory in state.versions():
        if min(old.name, new.name) < directory.name <= max(old.name, new.name):
            reasons |= read_manifest(directory).changes.removed_runs
    names = [name for name in after.settings if after.settings[name] != before.settings.get(name)]
    settings = f"settings changed: {', '.join(names)}" if names else None
    why = (
        pl.when(pl.col("change") == "removed")
        .then(pl.col("run_id").replace_strict(reasons, default=f"not in {new.name}", return_dtype=pl.String))
        .when(pl.col("change") == "added")
        .then(pl.lit(f"new run, or newly kept ({settings})" if settings else "new run"))
        .when("is_text_same")
        .then(pl.lit("its split, its task's id or its teacher's name changed"))
        .otherwise(pl.lit(f"its raw lines changed, or {settings}" if settings else "its raw lines changed"))
    )
    return rows.select("change", "config", "task_id", "run_id", why=why)


def _hash_rows(directory: Path, file: DataFile) -> pl.DataFrame:
    """Hash one row group at a time, since a file of `steps` rows is hundreds of times larger once it is decoded."""
    parquet, hashed = pq.ParquetFile(directory / file.path), []
    for index in range(parquet.num_row_groups):
        frame = pl.DataFrame(parquet.read_row_group(index))
        text = (
            frame.drop("run_id", "task_id", "model_id", "is_generated", *_LOCATION, strict=False)
            .hash_rows()
            .alias("text")
        )
        origin = frame.select("task_id", "model_id", split=pl.lit(file.split)).hash_rows().alias("origin")
        hashed.append(frame.select(pl.lit(file.config).alias("config"), "run_id", "task_id", text, origin, *_LOCATION))
    return pl.concat(hashed)


def _is_intentional(state: StateDirectory) -> pl.Expr:
    """Select the removed rows that were meant to go. Correcting a mistake must not leave the wrong rows in `latest`."""
    runs = scan_table(state.runs).select("run_id", "reject_reason", "status", "grader_version").collect()
    runs = runs.hstack(scan_table(state.locations).select("is_review_cleared").collect())

    def is_run(*conditions: pl.Expr) -> pl.Expr:
        return pl.col("run_id").is_in(runs.filter(*conditions)["run_id"].implode())

    reason, is_graded_here = pl.col("reject_reason"), pl.col("grader_version") != ""
    is_corrected = reason.is_in(["rejected_in_review", "superseded"]) | (is_graded_here & (pl.col("status") == SKIPPED))
    has_lost_approval = pl.col("is_review_cleared") & reason.is_in(REASONS_LIFTED_BY_APPROVAL)
    # A run that passes by itself now is no half of a pair, and needs no revision.
    has_come_in = pl.col("config").is_in(["dpo", "reflexion"]) & is_run(is_graded_here, reason.is_null())
    return is_run(is_corrected | has_lost_approval) | has_come_in


def _find_removal_reasons(state: StateDirectory, removed: pl.DataFrame, manifest: Manifest) -> dict[str, str]:
    runs = scan_table(state.runs).select("run_id", "reject_reason").collect().with_columns(is_there=True)
    formats = pl.Series(manifest.settings["formats"], dtype=pl.String).implode()
    why = (
        pl.when(pl.col("is_there").is_null())
        .then(pl.lit("it is gone from its source"))
        .when(~pl.col("config").is_in(formats))
        .then(pl.lit("its config is not in `formats`"))
        .otherwise(pl.col("reject_reason").fill_null("another row took its place, or it is over token_limit"))
    )
    return dict(removed.join(runs, "run_id", "left").select("run_id", why).sort("run_id").iter_rows())
