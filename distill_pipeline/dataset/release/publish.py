"""Release the curated table as a new version, if its content is new and every check passes."""

import shutil
from pathlib import Path

import msgspec

from distill_pipeline.core.identity import compute_code_version
from distill_pipeline.core.progress import format_count
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction, StateDirectory, read_cache, sync_to_disk, write_json
from distill_pipeline.core.summaries import CurationSummary
from distill_pipeline.core.symlinks import replace_symlink
from distill_pipeline.core.text import compute_digest
from distill_pipeline.dataset.curation.schema import format_vision_advice
from distill_pipeline.dataset.release.audit import SecretAudit
from distill_pipeline.dataset.release.manifest import (
    MANIFEST_NAME,
    DatasetShard,
    Manifest,
    get_row_settings,
    read_manifest,
)
from distill_pipeline.dataset.release.status import ReleaseStatus
from distill_pipeline.errors import RunError, StateError

CHECKS = {
    "has_rows": "There are rows to release. Only a warning before the first version, while runs await a verdict.",
    "roles_alternate": "Every conversation has valid roles: a system turn at most, then user and assistant in turn.",
    "no_empty_targets": "No target is empty.",
    "no_secrets": "A second scan of the redacted text finds no secret. With `redact` off, only a warning.",
    "no_secrets_in_older_versions": "Today's rules find no secret in the versions before it. Only a warning.",
    "no_rows_lost_with_a_file": "No row of the last version was lost because its file was deleted. Only a warning.",
    "no_sudden_shrink": "The version does not lose more than max_shrink_share of the last one's rows.",
}


class AwaitingReviewError(RunError):
    """There is no version yet, and no row for one until the unjudged runs are graded or approved."""


class _ReleaseCache(msgspec.Struct):
    inputs: str = ""
    content_hash: str = ""
    shards: dict[str, DatasetShard] = {}
    sample: list[dict[str, str]] = []


class ReleaseResult(msgspec.Struct):
    manifest: Manifest
    is_new: bool
    sample: list[dict[str, str]]  # one conversation, for previews
    problems: dict[str, str] = {}  # by check; with any, nothing was released
    warnings: dict[str, str] = {}  # by check


def publish_version(settings: Settings, log: LogFunction = print) -> ReleaseResult:
    state = StateDirectory(settings.state_dir)
    with state.lock(log):
        summary = read_cache(state.curation, CurationSummary)
        if summary is None:
            raise StateError(f"{state.root} has no curated table yet. Materialize curated_table first.")
        try:
            release = _publish_summary(settings, summary, log)
        except RunError as error:
            problem = (
                ""
                if isinstance(error, AwaitingReviewError)
                else Redactor.from_settings(settings).redact_text(str(error))
            )
            write_json(state.release_status, ReleaseStatus(problem=problem))
            raise
        problem = Redactor.from_settings(settings).redact_text(" ".join(release.problems.values()))
        write_json(state.release_status, ReleaseStatus("" if problem else summary.data_version, problem))
    return release


def _publish_summary(settings: Settings, summary: CurationSummary, log: LogFunction) -> ReleaseResult:
    state = StateDirectory(settings.state_dir)
    if summary.problems:
        raise RunError(f"The curated table failed its checks. {' '.join(summary.problems.values())}")
    last = next(reversed(state.versions()), None)
    previous = read_manifest(last) if last else None
    cache = read_cache(state.release, _ReleaseCache) or _ReleaseCache()
    inputs = compute_digest([summary.data_version, compute_code_version(), get_row_settings(settings)])
    audit = SecretAudit(state, Redactor.from_settings(settings), log)
    if settings.redact and previous and previous.version in audit.find_secrets():  # nothing is carried on unscanned
        cache = _ReleaseCache(
            shards={key: shard for key, shard in cache.shards.items() if audit.are_clean(shard.files)}
        )
    if previous and (cache.inputs, cache.content_hash) == (inputs, previous.content_hash):
        release = ReleaseResult(previous, False, cache.sample)
    else:
        staging = state.datasets / ".staging"
        shutil.rmtree(staging, ignore_errors=True)
        try:
            release, shards = _stage_version(settings, summary, cache.shards, previous, staging, log)
            if release.problems:
                release.warnings = audit.get_warnings(None, settings.redact, settings.hub_repo) | _check_lost_files(
                    release
                )
                return release
            if settings.redact:
                audit.mark_files_scanned(release.manifest.files)
            if release.is_new:
                staging.rename(state.datasets / release.manifest.version)
            write_json(state.release, _ReleaseCache(inputs, release.manifest.content_hash, shards, release.sample))
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    replace_symlink(state.latest, release.manifest.version)
    release.warnings = audit.get_warnings(release.manifest.version, settings.redact, settings.hub_repo)
    release.warnings |= _check_lost_files(release)
    return release


def _check_lost_files(release: ReleaseResult) -> dict[str, str]:
    if not release.is_new or not (lost := release.manifest.changes.removed_with_files):
        return {}
    paths = ", ".join(list(lost)[:5]) + (f" and {len(lost) - 5:,} more" if len(lost) > 5 else "")
    rows = format_count(sum(lost.values()), "row")
    advice = "Set keep_deleted = true in their source to keep the rows of files that are deleted from now on."
    return {"no_rows_lost_with_a_file": f"This version lost {rows} of deleted files: {paths}. {advice}"}


def _stage_version(
    settings: Settings,
    summary: CurationSummary,
    known: dict[str, DatasetShard],
    previous: Manifest | None,
    directory: Path,
    log: LogFunction,
) -> tuple[ReleaseResult, dict[str, DatasetShard]]:
    # Imported here: polars and pyarrow are slow to load, and a night with nothing new needs neither.
    from distill_pipeline.dataset.configs import KEPT_RUN_CONFIGS
    from distill_pipeline.dataset.release.card import render_card
    from distill_pipeline.dataset.release.changes import compute_changes
    from distill_pipeline.dataset.release.reading import read_first_conversation
    from distill_pipeline.dataset.release.staging import build_manifest, stage_shards

    state_directory, redactor = StateDirectory(settings.state_dir), Redactor.from_settings(settings)
    last = state_directory.datasets / previous.version if previous else None
    shards = stage_shards(settings, summary, known, last, directory, log)
    version = f"v{int(previous.version[1:]) + 1 if previous else 1:04}"
    manifest = build_manifest(settings, summary, list(shards.values()), version)
    if not manifest.files or (not summary.kept and set(KEPT_RUN_CONFIGS) & set(settings.formats)):
        if summary.advice and not summary.kept and (previous is None or previous.is_sample):
            raise AwaitingReviewError(f"Nothing is released yet. {summary.advice}")
        raise RunError(_explain_empty_dataset(summary, settings))
    sample = read_first_conversation(directory, manifest, redactor)
    if previous and previous.content_hash == manifest.content_hash:
        return ReleaseResult(previous, False, sample), shards

    problems = {name: problem for shard in shards.values() for name, problem in shard.problems.items()}
    if previous and last:
        paths = [source.path for source in summary.sources]
        manifest.changes = compute_changes(state_directory, last, previous, directory, manifest, paths, redactor)
        problems |= _check_shrinkage(settings, previous, manifest)
    (directory / "README.md").write_text(
        render_card(manifest, str(state_directory.datasets / version)), encoding="utf-8"
    )
    sync_to_disk(directory / "README.md")
    write_json(directory / MANIFEST_NAME, manifest)
    return ReleaseResult(manifest, True, sample, problems), shards


def _explain_empty_dataset(summary: CurationSummary, settings: Settings) -> str:
    if not summary.runs and summary.unusable:
        found = "; ".join(f"{count} {reason}" for reason, count in summary.unusable.items())
        return f"There is no row to publish: the sources hold only {found}."
    if not summary.runs:
        return "There is no row to publish: no run was recorded. Set `tasks` or `sources`, and leave `distill` on."
    if summary.kept:
        return f"There is no row to publish: the {summary.kept} kept runs give none in formats={settings.formats}."
    reasons = ", ".join(f"{count} {reason}" for reason, count in summary.rejected.items())
    table = StateDirectory(settings.state_dir).runs
    advice = format_vision_advice(summary.rejected, settings.formats) or summary.advice or f"See {table}."
    return f"There is no row to publish: all {summary.runs} runs were rejected ({reasons}). {advice}"


def _check_shrinkage(settings: Settings, previous: Manifest, manifest: Manifest) -> dict[str, str]:
    configs = [config for config in previous.rows if config in settings.formats]
    if settings.allow_shrink or previous.is_sample or not configs:
        return {}
    before = {config: sum(previous.rows[config].values()) for config in configs}
    removed, intentional = manifest.changes.removed, manifest.changes.removed_on_purpose
    lost = {config: removed.get(config, 0) - intentional.get(config, 0) for config in configs}
    # In all, or in the main config, which many small judge rows could hide.
    for what, lost_count, total in (
        ("all", sum(lost.values()), sum(before.values())),
        (configs[0], lost[configs[0]], before[configs[0]]),
    ):
        if lost_count > settings.max_shrink_share * total:
            reasons = ", ".join(sorted(set(manifest.changes.removed_runs.values())))
            return {
                "no_sudden_shrink": f"{lost_count} of {total} rows ({what}) of {previous.version} would be lost: "
                f"{reasons}. If that is meant, run once with allow_shrink (DISTILL_ALLOW_SHRINK=true)."
            }
    return {}


def prune_versions(settings: Settings, keep: int) -> list[str]:
    """Delete all but the newest versions. Return their names."""
    state = StateDirectory(settings.state_dir)
    with state.lock():
        old = state.versions()[:-keep]
        for directory in old:
            trash = state.datasets / ".staging"  # a version is there whole or not at all
            shutil.rmtree(trash, ignore_errors=True)
            shutil.rmtree(directory.rename(trash))
    return [directory.name for directory in old]
