"""Build the pipeline's Definitions, for this package's own code location or for another project's."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import dagster as dg

from distill_pipeline.core.settings.deployment import DeploymentSettings
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.orchestration.agent_runs import build_agent_runs_asset
from distill_pipeline.orchestration.assets import build_dataset_assets
from distill_pipeline.orchestration.console import plain_console
from distill_pipeline.orchestration.dataset_version import build_dataset_io_manager
from distill_pipeline.orchestration.generated_tasks import build_generated_tasks_asset
from distill_pipeline.orchestration.inputs import build_input_sensor, build_input_specs
from distill_pipeline.orchestration.launchpad import build_settings_resource
from distill_pipeline.orchestration.pipeline import CorpusPipeline
from distill_pipeline.orchestration.upstream_tasks import build_tasks_asset

AssetReference = str | Sequence[str] | dg.AssetKey | dg.AssetSpec | dg.AssetsDefinition


def build_definitions(
    key_prefix: str | None = None,
    settings_file: str | Path | None = None,
    *,
    tasks_asset: AssetReference | dg.AssetIn | None = None,
    deps: Sequence[AssetReference] = (),
    automation_condition: dg.AutomationCondition | None = None,
    pool: str | None = None,
    **overrides: Any,
) -> dg.Definitions:
    """Build the assets, their job, their schedule and their sensor.

    Args:
        key_prefix: Prefixes every name, and makes `.distill/<prefix>` the default `state_dir`.
        settings_file: A TOML file to read in place of `distill.toml`.
        tasks_asset: The upstream asset whose value holds the tasks.
        deps: Further assets that `agent_runs` waits for.
        automation_condition: The condition of every executable asset. With one, the schedule starts stopped.
        pool: The concurrency pool of every step.
        overrides: Settings. Only the Launchpad takes precedence over them.

    With `key_prefix`, `tasks_asset` or `deps`, the result sets no default executor or logger, so that it merges
    into another project's definitions.
    """
    if tasks_asset is not None and not isinstance(tasks_asset, dg.AssetIn):
        tasks_asset = dg.AssetIn(_to_asset_key(tasks_asset), metadata={"allow_missing_partitions": True})
    pipeline = CorpusPipeline(
        key_prefix,
        overrides,
        Path(settings_file) if settings_file else None,
        tasks_asset,
        [_to_asset_key(dep) for dep in deps],
        automation_condition,
        pool,
        is_standalone=not (key_prefix or tasks_asset or deps),
    )
    settings = pipeline.load_settings()
    assets = [
        build_agent_runs_asset(pipeline, bool(settings.generated_task_count)),
        *build_dataset_assets(
            pipeline, _estimate_schedule_interval(settings.schedule_cron), bool(settings.student_model)
        ),
    ]
    if settings.generated_task_count:
        assets.insert(0, build_generated_tasks_asset(pipeline))
    if tasks_asset:
        if settings.tasks:
            raise ConfigurationError("Both tasks_asset and the setting `tasks` are set. Remove one of them.")
        if tasks_asset.key == pipeline.get_asset_key("tasks"):
            raise ConfigurationError("tasks_asset has the key of the pipeline's own `tasks` asset. Set key_prefix.")
        assets.insert(0, build_tasks_asset(pipeline, tasks_asset))
    if settings.student_model:
        from distill_pipeline.orchestration.round_assets import build_rounds_asset
        from distill_pipeline.orchestration.student_assets import build_student_assets  # polars is slow to import

        assets += [build_rounds_asset(pipeline), *build_student_assets(pipeline)]
    if settings.served_model_id:
        from distill_pipeline.orchestration.student_assets import build_served_model_asset

        assets.append(build_served_model_asset(pipeline))

    executor = _build_executor(settings)
    job = dg.define_asset_job(
        pipeline.get_name("refresh_dataset"),
        assets,
        description="Run the pending tasks, and release a new dataset version if its content changed.",
        executor_def=executor,
    )
    is_scheduled = (settings.tasks or settings.sources or tasks_asset) and not automation_condition
    schedule = dg.ScheduleDefinition(
        name=pipeline.get_name("nightly"),
        job=job,
        cron_schedule=settings.schedule_cron,
        execution_timezone=settings.schedule_timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING if is_scheduled else dg.DefaultScheduleStatus.STOPPED,
    )
    return dg.Definitions(
        assets=[*build_input_specs(pipeline), *assets],
        jobs=[job],
        schedules=[schedule],
        sensors=[build_input_sensor(pipeline)],
        resources={
            pipeline.resource_key: build_settings_resource(settings),
            pipeline.get_name("dataset_io_manager"): build_dataset_io_manager(pipeline),
        },
        executor=executor if pipeline.is_standalone else None,
        loggers={"console": plain_console} if pipeline.is_standalone else None,
    )


def _to_asset_key(reference: AssetReference) -> dg.AssetKey:
    return dg.AssetKey.from_user_string(reference) if isinstance(reference, str) else dg.AssetDep(reference).asset_key


def _build_executor(settings: DeploymentSettings) -> dg.ExecutorDefinition:
    if settings.ray_address is None:
        # The stages use every core themselves, and a process per step would cost seconds each.
        return dg.in_process_executor
    try:
        from dagster_ray import ray_executor
    except ModuleNotFoundError:
        raise ConfigurationError(
            "`ray_address` needs dagster-ray: install distill-pipeline with its [ray] extra."
        ) from None
    return ray_executor.configured({"ray": {"address": settings.ray_address, "runtime_env": {}, "num_cpus": 1}})


def _estimate_schedule_interval(cron: str) -> timedelta:
    """Return an upper bound on the time between two ticks of `cron`: one day, unless it restricts days or months."""
    if cron.startswith("@"):
        return timedelta(days={"@weekly": 7, "@monthly": 31, "@yearly": 366, "@annually": 366}.get(cron.lower(), 1))
    periods = [days for field, days in zip(cron.split()[2:], (31, 366, 7), strict=False) if field not in ("*", "?")]
    return timedelta(days=max(periods, default=1))
