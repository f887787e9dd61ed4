"""The assets from the raw files to the dataset."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import dagster as dg

from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.dataset.curation.curate import judge_and_curate
from distill_pipeline.dataset.release import publish
from distill_pipeline.dataset.release.hub import push_latest_version
from distill_pipeline.ingest.update import update_index
from distill_pipeline.orchestration import curation_rules, metadata
from distill_pipeline.orchestration.checks import build_check_results, build_check_specs, build_skipped_check_results
from distill_pipeline.orchestration.pipeline import CorpusPipeline

CURATION_CHECKS = {
    "few_bad_lines": "No raw file has more than max_bad_line_share of invalid lines. "
    "bad_lines.ndjson in state_dir lists each one with its cause.",
    "funnel_adds_up": "Every call is accounted for, and every run is kept or has a named reject_reason.",
}


def build_dataset_assets(
    pipeline: CorpusPipeline, schedule_interval: timedelta, has_rounds_asset: bool
) -> list[dg.AssetsDefinition]:
    raw_key, curated_key, dataset_key, rules_key = map(
        pipeline.get_asset_key, ("raw_records", "curated_table", "hf_dataset", "curation_rules")
    )
    options = pipeline.asset_options | pipeline.op_options

    @dg.asset(
        key=raw_key,
        deps=list(map(pipeline.get_asset_key, ["agent_runs", "sources", *["student_rounds"] * has_rounds_asset])),
        description="One ChatML line per LLM call, append-only, with the sources' lines. Only new lines are read.",
        metadata=metadata.RECORD_COLUMNS,
        kinds={"json"},
        **options,
    )
    def raw_records(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        with pipeline.open_step(context) as settings:
            index = update_index(settings, context.log.info)
        data_version = dg.DataVersion(index.data_version)
        return dg.MaterializeResult(metadata=metadata.describe_raw_records(index, settings), data_version=data_version)

    @dg.asset(
        key=curated_key,
        deps=[raw_key, rules_key],
        description="One row per run, joined with its own outcome: kept, or with a named reject_reason.",
        metadata=metadata.CURATED_TABLE_COLUMNS,
        kinds={"polars", "parquet"},
        check_specs=build_check_specs(curated_key, CURATION_CHECKS),
        **options,
    )
    def curated_table(context: dg.AssetExecutionContext) -> Iterator[Any]:
        with pipeline.open_step(context) as settings:
            state_directory, version = (
                StateDirectory(settings.state_dir),
                curation_rules.compute_curation_version(settings),
            )
            summary = judge_and_curate(settings, context.log.info)
            curation_rules.save_curation_version(state_directory, version)
        entries = metadata.describe_curated_table(summary, settings)
        yield dg.MaterializeResult(metadata=entries, data_version=dg.DataVersion(summary.data_version))
        yield from build_check_results(curated_key, CURATION_CHECKS, Redactor.from_settings(settings), summary.problems)

    @dg.asset(
        key=dataset_key,
        deps=[curated_key, rules_key],
        description="An immutable version in the Hub's layout, with a card and a manifest. Its checks run before "
        "it is released, and the same content makes no new version. Its value is a `DatasetVersion`.",
        metadata=metadata.DATASET_COLUMNS,
        kinds={"huggingface", "parquet"},
        check_specs=build_check_specs(dataset_key, publish.CHECKS),
        freshness_policy=dg.FreshnessPolicy.time_window(
            fail_window=schedule_interval * 2.1, warn_window=schedule_interval * 1.25
        ),
        output_required=False,
        io_manager_key=pipeline.get_name("dataset_io_manager"),
        **options,
    )
    def hf_dataset(context: dg.AssetExecutionContext) -> Iterator[Any]:
        with pipeline.open_step(context) as settings:
            if not context.job_def.asset_layer.get(curated_key).is_executable:
                curation_rules.require_current_curation(settings)
            try:
                release = publish.publish_version(settings, context.log.info)
            except publish.AwaitingReviewError as error:
                yield from build_skipped_check_results(dataset_key, publish.CHECKS.keys() - {"has_rows"}, "No rows.")
                warnings = {"has_rows": "There are no rows, since the runs have no verdict."}
                yield from build_check_results(dataset_key, warnings, Redactor.from_settings(settings), {}, warnings)
                context.log.warning(Redactor.from_settings(settings).redact_text(str(error)))
                return
        if not release.problems:
            entries = metadata.describe_dataset(release, settings)
            yield dg.MaterializeResult(metadata=entries, data_version=dg.DataVersion(release.manifest.content_hash))
        redactor = Redactor.from_settings(settings)
        yield from build_check_results(dataset_key, publish.CHECKS, redactor, release.problems, release.warnings)
        if release.problems:
            return
        if settings.hub_repo:
            with pipeline.open_step(context):
                push_latest_version(settings, release.manifest, context.log.info)
        context.log.info(_format_release_summary(release, StateDirectory(settings.state_dir).latest))

    return [raw_records, curated_table, hf_dataset]


def _format_release_summary(release: publish.ReleaseResult, directory: Path) -> str:
    manifest, changes = release.manifest, release.manifest.changes
    config = manifest.default_config
    row_counts = ", ".join(f"{name} {sum(splits.values()):,}" for name, splits in manifest.rows.items())
    status = "is new" if release.is_new else "is up to date"
    if release.is_new and changes.since:
        added_count, removed_count = changes.added.get(config, 0), changes.removed.get(config, 0)
        status += f" ({config} rows: {added_count:,} added, {removed_count:,} removed)"
    return (
        f"{manifest.version} {status}. Rows: {row_counts}.\n"
        f"It is in {directory}. To read it, run: distill-pipeline review"
    )
