"""The `student_rounds` asset, between `agent_runs` and `raw_records`."""

import dagster as dg

from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.models.budget import CostTotals, save_cost, take_cost
from distill_pipeline.orchestration.charts import render_line_chart
from distill_pipeline.orchestration.metadata import Metadata, build_dialog, build_table
from distill_pipeline.orchestration.pipeline import CorpusPipeline
from distill_pipeline.training.cost_curve import compute_cost_curve
from distill_pipeline.training.rounds import RoundsReport, run_rounds


def build_rounds_asset(pipeline: CorpusPipeline) -> dg.AssetsDefinition:
    agent_runs_key = pipeline.get_asset_key("agent_runs")

    @dg.asset(
        key=pipeline.get_asset_key("student_rounds"),
        deps=[agent_runs_key],
        description="Rounds 2 to `round_count`. Each trains a student, lets it try the unsolved tasks, and sends the "
        "rest to the teacher.",
        kinds={"pytorch"},
        **pipeline.asset_options | pipeline.op_options,
    )
    def student_rounds(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        with pipeline.open_step(context) as settings:
            follows_agent_runs = context.job_def.asset_layer.get(agent_runs_key).is_executable
            spent = take_cost(settings) if follows_agent_runs else CostTotals()
            report = run_rounds(settings, spent, context.log.info)
            save_cost(settings, report.spend)
            metadata = _describe_rounds(report, Redactor.from_settings(settings))
            unit, points = compute_cost_curve(StateDirectory(settings.state_dir))
        metadata |= {"solved_share": round(points[-1][1] / 100, 4), f"total_{unit.lower()}": round(points[-1][0], 6)}
        chart = render_line_chart("Tasks solved, in percent", f"{unit} spent", points)
        return dg.MaterializeResult(metadata=metadata | {"solved_against_cost": build_dialog(chart)})

    return student_rounds


def _describe_rounds(report: RoundsReport, redactor: Redactor) -> Metadata:
    metadata: Metadata = {"stopped_because": redactor.redact_text(report.stop_reason)}
    if report.rounds:
        header = ["Round", "Solved by the student", "Solved by the teacher", "Tokens", "USD"]
        rows = [
            (each.number, each.solved_by_student, each.solved_by_teacher, each.spend.tokens, f"{each.spend.usd:.4f}")
            for each in report.rounds
        ]
        metadata["rounds"] = build_table(header, rows)
    return metadata
