"""The `generated_tasks` asset. It shares the budget of its materialization with `agent_runs`."""

from pathlib import Path

import dagster as dg

from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import read_cache, write_json
from distill_pipeline.core.text import compute_digest
from distill_pipeline.models.budget import CostTotals
from distill_pipeline.orchestration.inputs import report_inputs
from distill_pipeline.orchestration.metadata import Metadata, describe_tasks
from distill_pipeline.orchestration.pipeline import CorpusPipeline, StepContext, get_report_directory


def build_generated_tasks_asset(pipeline: CorpusPipeline) -> dg.AssetsDefinition:
    @dg.asset(
        key=pipeline.get_asset_key("generated_tasks"),
        deps=[pipeline.get_asset_key("tasks"), *pipeline.deps],
        description="Tasks that the teacher wrote from the given ones and the agent's tools, up to "
        "generated_task_count. Stored tasks are kept, so only the missing ones cost calls.",
        kinds={"python", "json"},
        **pipeline.asset_options,
        **pipeline.op_options,
    )
    def generated_tasks(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        with pipeline.open_step(context) as settings:
            report_inputs(context.instance, pipeline, settings, is_run_start=True)
            return write_missing_tasks(context, settings)

    return generated_tasks


def write_missing_tasks(context: StepContext, settings: Settings) -> dg.MaterializeResult:
    """Write the tasks, and store their cost for `read_writer_cost`."""
    from distill_pipeline.rollout.generation.writer import generate_tasks  # aiohttp is slow to import

    summary = generate_tasks(settings, context.log.info)
    report, total = summary.report, summary.report.total
    if total.calls:
        write_json(_get_cost_path(context, settings.state_dir), total)
    metadata: Metadata = {"new_tasks": summary.new_count, "calls": total.calls, "tokens": total.tokens}
    if report.is_priced:
        metadata["cost_usd"] = round(total.usd, 6)
    if report.stop_reason:
        metadata["stopped_early"] = report.stop_reason
    metadata |= describe_tasks(summary.tasks, Redactor.from_settings(settings))
    return dg.MaterializeResult(metadata=metadata, data_version=dg.DataVersion(compute_digest(summary.tasks)))


def read_writer_cost(context: StepContext, settings: Settings) -> CostTotals:
    """Return what this materialization has spent on writing tasks."""
    return read_cache(_get_cost_path(context, settings.state_dir), CostTotals) or CostTotals()


def _get_cost_path(context: StepContext, state_dir: Path) -> Path:
    return get_report_directory(context, state_dir) / "task-writer.json"
