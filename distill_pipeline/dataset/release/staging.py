"""Assemble the next version in a staging directory: new shards are written, and unchanged ones hard-linked."""

import os
from collections import Counter, defaultdict
from pathlib import Path

import msgspec
import polars as pl
import xxhash

from distill_pipeline.core.identity import compute_code_version
from distill_pipeline.core.images.store import ImageStore
from distill_pipeline.core.parallel import map_in_processes
from distill_pipeline.core.parquet import scan_table
from distill_pipeline.core.records import get_timestamp
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.redaction.tables import redact_columns
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction, StateDirectory, sync_to_disk
from distill_pipeline.core.summaries import CurationSummary, SourceSummary
from distill_pipeline.core.text import compute_digest
from distill_pipeline.dataset.configs import CONFIGS
from distill_pipeline.dataset.release.manifest import (
    SPLITS,
    DatasetShard,
    InputSummary,
    Manifest,
    VersionChanges,
    get_row_settings,
)
from distill_pipeline.dataset.release.segments import split_into_segments
from distill_pipeline.dataset.release.shard_writer import ShardJob, write_shard
from distill_pipeline.tasks.task import GENERATED_ID_PREFIX

MAX_LISTED_FILES = 20
_WORK_BYTES = pl.col("size").sum() + pl.col("image_count").sum() * (1 << 16)


def stage_shards(
    settings: Settings,
    summary: CurationSummary,
    known: dict[str, DatasetShard],
    last: Path | None,
    directory: Path,
    log: LogFunction,
) -> dict[str, DatasetShard]:
    """Return the version's shards by the hash of their inputs. `known` are those of the version in `last`."""
    has_partner = pl.col("partner_pack").is_not_null()
    is_required = pl.any_horizontal(
        pl.col("kind").is_in(config.kinds) & (has_partner | (not config.needs_partner))
        for config in map(CONFIGS.__getitem__, settings.formats)
    )
    state, paths = (
        StateDirectory(settings.state_dir),
        pl.Series([source.path for source in summary.sources], dtype=pl.String),
    )
    selection = scan_table(state.selection).collect().filter(is_required)
    selection = selection.with_columns(source_path=pl.lit(paths).gather("source"))
    # Every shard has the column or none does, so that a dataset without generated tasks keeps its files.
    if (is_generated := selection["task_id"].str.starts_with(GENERATED_ID_PREFIX).fill_null(False)).any():
        selection = selection.with_columns(is_generated=is_generated)
    options = [compute_code_version(), get_row_settings(settings)]

    redactor = Redactor.from_settings(settings) if settings.redact else None
    if redactor:  # by today's keys
        selection = selection.with_columns(redact_columns(selection.select("task_id", "run_id", "model_id"), redactor))
    shards: dict[str, DatasetShard] = {}
    jobs: dict[str, ShardJob] = {}
    for name, runs in split_into_segments(selection, summary.sources):
        key = compute_digest([options, _compute_content_key(runs)])
        shard = shards[key] = known.get(key, DatasetShard())
        if key not in known or not last or not all((last / file.path).exists() for file in shard.files):
            jobs[key] = ShardJob(
                name, runs, settings, redactor, state.trajectories.absolute(), ImageStore(state), directory.absolute()
            )
    sizes = {key: int(job.selection.select(_WORK_BYTES).item()) for key, job in jobs.items()}
    pending = sorted(jobs, key=sizes.__getitem__, reverse=True)  # so that no core is left with a large one at the end
    work_bytes = sum(sizes.values()) * (100 if settings.tokenizer else 4)
    built = map_in_processes(write_shard, [jobs[key] for key in pending], "Writing shards", log, work_bytes)
    for key, shard in zip(pending, built, strict=True):
        shards[key] = shard
        for file in shard.files:
            sync_to_disk(directory / file.path)  # here, so that no worker waits for the disk

    for file in (file for shard in shards.values() for file in shard.files):
        if last and (last / file.path).exists():  # the name holds the hash, so it is the same file
            (directory / file.path).parent.mkdir(parents=True, exist_ok=True)
            (directory / file.path).unlink(missing_ok=True)
            os.link(last / file.path, directory / file.path)
    return shards


def _compute_content_key(runs: pl.DataFrame) -> str:
    """Hash the selection's rows without the sources' numbers, which shift when a directory gains a file."""
    return xxhash.xxh3_128_hexdigest(runs.drop("source", "segment", "started").write_csv().encode())


def _summarize_inputs(sources: list[SourceSummary]) -> list[InputSummary]:
    """Return one summary for each file, or one for a directory of many."""
    by_root: dict[str, list[SourceSummary]] = defaultdict(list)
    for source in sources:
        by_root[source.root].append(source)
    groups = [
        group
        for root, files in by_root.items()
        for group in ([(root, files)] if len(files) > MAX_LISTED_FILES else [(file.path, [file]) for file in files])
    ]
    return [
        InputSummary(
            path, sum(file.lines for file in files), sum(file.bad_lines for file in files), files[0].source.license
        )
        for path, files in groups
    ]


def build_manifest(settings: Settings, summary: CurationSummary, shards: list[DatasetShard], version: str) -> Manifest:
    files = sorted((file for shard in shards for file in shard.files), key=lambda file: file.path)
    counts: Counter[tuple[str, str]] = Counter()
    for file in files:
        counts[file.config, file.split] += file.rows
    rows = {config: {split: counts[config, split] for split in SPLITS if counts[config, split]} for config in CONFIGS}
    sources = [source for source in summary.sources if source.lines]
    inputs = _summarize_inputs(sources)
    paths, curation_settings, teachers = Redactor.from_settings(settings).redact(
        [[one.path for one in inputs], summary.settings, summary.teachers]
    )
    return Manifest(
        version=version,
        created=get_timestamp(),
        content_hash=compute_digest(sorted((file.config, file.split, file.hash) for file in files)),
        is_sample=summary.is_sample,
        inputs=[msgspec.structs.replace(one, path=path) for path, one in zip(paths, inputs, strict=True)],
        settings=curation_settings | get_row_settings(settings),
        teachers=teachers,
        article_licenses=summary.article_licenses,
        counts={
            "calls": summary.calls,
            "bad_lines": sum(source.bad_lines for source in sources),
            "runs": summary.runs,
            "kept_runs": summary.kept,
            "kept_runs_with_undeclared_tools": summary.kept_with_undeclared_tools,
            "rows_of_generated_tasks": sum(shard.generated_count for shard in shards),
            "rows_over_token_limit": sum(shard.too_long for shard in shards),
        },
        rejected=summary.rejected,
        redacted=dict(sum((Counter(shard.redacted) for shard in shards), Counter())),
        rows={config: splits for config, splits in rows.items() if splits},
        mix=summary.mix,
        code_versions=summary.code_versions,
        changes=VersionChanges(),
        files=files,
    )
