"""The external assets `tasks`, `sources` and `curation_rules`, whose data versions mark other assets as stale."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import dagster as dg

from distill_pipeline.core.human_reviews import read_reviews
from distill_pipeline.core.markdown import format_code_block
from distill_pipeline.core.outcomes import PENDING, RUNNING
from distill_pipeline.core.progress import format_status_counts
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.remote import fetch_task_state
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory, read_state
from distill_pipeline.core.text import compute_digest, compute_file_digest
from distill_pipeline.errors import PipelineError
from distill_pipeline.orchestration.curation_rules import compute_rules_version
from distill_pipeline.orchestration.killed_runs import fail_killed_runs
from distill_pipeline.orchestration.metadata import Metadata, build_dialog, build_table, describe_tasks
from distill_pipeline.orchestration.pipeline import CorpusPipeline
from distill_pipeline.tasks import load_tasks

_DESCRIPTIONS = {
    "tasks": "What the agent is asked to do: the `tasks` setting, or the synthetic sample.",
    "sources": "Other state directories and log files: the `sources` setting.",
    "curation_rules": "The settings that select and shape the rows, such as `withdraw`, and the human reviews.",
}


def build_input_specs(pipeline: CorpusPipeline) -> list[dg.AssetSpec]:
    group_name = pipeline.asset_options["group_name"]
    return [
        dg.AssetSpec(pipeline.get_asset_key(name), description=description, group_name=group_name, kinds={"file"})
        for name, description in _DESCRIPTIONS.items()
        if name != "tasks" or not pipeline.tasks_asset
    ]


def build_input_sensor(pipeline: CorpusPipeline) -> dg.SensorDefinition:
    @dg.sensor(
        name=pipeline.get_name("watch_inputs"),
        description="Marks assets as unsynced when their inputs change, and killed runs as failed. It starts no run.",
        minimum_interval_seconds=60,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def watch_inputs(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        fail_killed_runs(context.instance)
        # A step records the latest event as the version that it read, so none may arrive during a run.
        if context.instance.get_runs_count(dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED])):
            return dg.SensorResult(skip_reason="A run is in progress.")
        with fetch_task_state(pipeline.load_settings()) as settings:
            state_path = StateDirectory(settings.state_dir).state
            state_version = state_path.exists() and compute_file_digest(state_path)
            versions = [_compute_tasks_version(settings), _compute_sources_version(settings), state_version]
            if (cursor := compute_digest([*versions, compute_rules_version(settings)])) == context.cursor:
                return dg.SensorResult(skip_reason="Nothing has changed.")
            return dg.SensorResult(asset_events=_build_new_events(context.instance, pipeline, settings), cursor=cursor)

    return watch_inputs


def report_inputs(
    instance: dg.DagsterInstance, pipeline: CorpusPipeline, settings: Settings, is_run_start: bool
) -> None:
    """Report each input that has changed. After `is_run_start`, the run reads the reported versions."""
    for event in _build_new_events(instance, pipeline, settings, is_run_start):
        instance.report_runless_asset_event(event)


def _build_new_events(
    instance: dg.DagsterInstance, pipeline: CorpusPipeline, settings: Settings, is_run_start: bool = False
) -> list[dg.AssetMaterialization]:
    """Omit an event that repeats the latest one, since each event triggers downstream automation conditions."""
    states = {"sources": _describe_sources(settings), "curation_rules": _describe_curation_rules(settings)}
    if not pipeline.tasks_asset:
        states["tasks"] = _describe_task_files(settings, is_run_start, not pipeline.automation_condition)
    # An observation would not mark the assets downstream of an unobservable asset as stale.
    events = [
        dg.AssetMaterialization(
            pipeline.get_asset_key(name),
            metadata=metadata,
            tags={"dagster/data_version": version, "dagster/data_version_is_user_provided": "true"},
        )
        for name, (version, metadata) in states.items()
    ]
    latest_entries = instance.get_latest_materialization_events([event.asset_key for event in events])
    latest_events = [entry.asset_materialization for entry in latest_entries.values() if entry]
    return [event for event in events if event not in latest_events]


def _describe_task_files(settings: Settings, is_run_start: bool, includes_progress: bool) -> tuple[str, Metadata]:
    """Return the version and metadata of `tasks`.

    With `includes_progress`, pending tasks give a version that no run has read, so that `agent_runs` is stale.
    Under an automation condition that would start run after run, each with a new budget.
    """
    redactor, version = Redactor.from_settings(settings), _compute_tasks_version(settings)
    metadata: Metadata = {"files": redactor.redact_text(", ".join(settings.tasks)) or "none"}
    try:
        tasks, records = load_tasks(settings), read_state(StateDirectory(settings.state_dir).state)["records"]
    except PipelineError as error:
        return version, metadata | {"problem": build_dialog(format_code_block(redactor.redact_text(str(error))))}
    if includes_progress:
        statuses = Counter(str(records.get(redactor.redact_id(task.id), {}).get("status", PENDING)) for task in tasks)
        pending_count = statuses[PENDING] + statuses[RUNNING]
        metadata |= {"waiting": pending_count, "statuses": format_status_counts(statuses)}
        if pending_count and not is_run_start:
            version += "-waiting"
    return version, metadata | describe_tasks(tasks, redactor)


def _describe_sources(settings: Settings) -> tuple[str, Metadata]:
    sizes = [[size for _, size, _ in _list_file_signatures([source.path])] for source in settings.sources]
    metadata: Metadata = {"sources": len(sizes), "megabytes": round(sum(map(sum, sizes)) / 1e6, 2)}
    if sizes:
        paths = Redactor.from_settings(settings).redact([str(source.path) for source in settings.sources])
        rows = [(path, len(files), f"{sum(files) / 1e6:,.1f}") for path, files in zip(paths, sizes, strict=True)]
        metadata["paths"] = build_table(["Path", "Files", "MB"], rows)
    return _compute_sources_version(settings), metadata


def _describe_curation_rules(settings: Settings) -> tuple[str, Metadata]:
    metadata: Metadata = {"withdrawn_tasks": len(settings.withdraw), "formats": ", ".join(settings.formats)}
    with suppress(PipelineError):  # curated_table names the invalid line
        metadata["reviews"] = len(read_reviews(StateDirectory(settings.state_dir).verdicts))
    return compute_rules_version(settings), metadata


def _compute_tasks_version(settings: Settings) -> str:
    """Hash a file by its content, since containers may give their copies of it different modification times."""
    names = [str(name) for name in (*settings.tasks, *settings.test_tasks, settings.agent, settings.vocabulary) if name]
    paths = [Path(name).expanduser() for name in names]
    digests = [compute_file_digest(path) for path in paths if path.is_file()]
    return compute_digest([names, digests, sorted(_list_file_signatures(filter(Path.is_dir, paths)))])


def _compute_sources_version(settings: Settings) -> str:
    paths = [path for source in settings.sources for path in (source.path, source.outcomes) if path]
    return compute_digest([paths, sorted(_list_file_signatures(paths))])


def _list_file_signatures(paths: Iterable[Path]) -> Iterator[tuple[str, int, int]]:
    """Yield the name, size and modification time of each file in `paths`. A hidden directory may be state_dir."""
    for path in paths:
        names = [] if path.is_dir() else [str(path)]
        for directory, subdirectories, file_names in os.walk(path):
            subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
            names += (f"{directory}/{name}" for name in file_names)
        for name in names:
            with suppress(OSError):
                status = Path(name).stat()
                yield name, status.st_size, status.st_mtime_ns
