"""The optional assets that show whether a student learns from the dataset."""

from collections.abc import Callable
from typing import Any

import dagster as dg

from distill_pipeline.core.markdown import format_code_block, format_table
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.orchestration.charts import GREEN, render_bar_chart
from distill_pipeline.orchestration.checks import build_check_specs
from distill_pipeline.orchestration.exit_summary import register_exit_message
from distill_pipeline.orchestration.metadata import build_dialog
from distill_pipeline.orchestration.pipeline import CorpusPipeline
from distill_pipeline.training.fine_tuning import read_training_cost, train_student
from distill_pipeline.training.gate import run_gate
from distill_pipeline.training.scores import COMPARISON_COLUMNS, EvaluationScore, build_comparison_rows
from distill_pipeline.training.students import Student, create_served_student, find_trained_student

GATE_CHECK = "not_worse_than_best"
_GATE_DESCRIPTION = "The student passes at least as many tasks as `students/best`, which moves only then."


def build_student_assets(pipeline: CorpusPipeline) -> list[dg.AssetsDefinition]:
    options = pipeline.asset_options | pipeline.op_options

    @dg.asset(
        key=pipeline.get_asset_key("student_model"),
        deps=[pipeline.get_asset_key("hf_dataset")],
        description="`student_model`, fine-tuned on the newest version by the card's training snippet.",
        kinds={"pytorch", "huggingface"},
        **options,
    )
    def student_model(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        with pipeline.open_step(context) as settings:
            directory = train_student(settings, context.log.info)
        metadata: dict[str, Any] = {"path": dg.MetadataValue.path(directory), "steps": settings.student_steps}
        if cost := read_training_cost(directory.parent):
            metadata |= {"training_tokens": cost.token_count, "training_seconds": cost.seconds}
        return dg.MaterializeResult(metadata=metadata, data_version=dg.DataVersion(directory.parent.name))

    evaluation = _build_evaluation_asset(
        pipeline, "student_evaluation", student_model.key, find_trained_student, "The student", "pytorch"
    )
    return [student_model, evaluation]


def build_served_model_asset(pipeline: CorpusPipeline) -> dg.AssetsDefinition:
    upstream_key = pipeline.get_asset_key("curated_table")  # which assigns the validation split
    return _build_evaluation_asset(
        pipeline, "served_model_evaluation", upstream_key, create_served_student, "`served_model_id`", "openai"
    )


def _build_evaluation_asset(
    pipeline: CorpusPipeline,
    name: str,
    upstream_key: dg.AssetKey,
    get_student: Callable[[Settings], Student],
    subject: str,
    kind: str,
) -> dg.AssetsDefinition:
    key = pipeline.get_asset_key(name)

    @dg.asset(
        key=key,
        deps=[upstream_key],
        description=f"{subject} as the agent on `test_tasks`, or else the validation tasks, beside the teacher's "
        "first attempts and the best student so far.",
        kinds={kind},
        check_specs=build_check_specs(key, {GATE_CHECK: _GATE_DESCRIPTION}),
        **pipeline.asset_options | pipeline.op_options,
    )
    def evaluation(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        with pipeline.open_step(context) as settings:
            result = run_gate(settings, get_student(settings), context.log.info)
        rows = build_comparison_rows(result.scores)
        context.log.info("; ".join(f"{agent} passed {passed} ({interval})" for agent, passed, interval, *_ in rows))
        explanation = Redactor.from_settings(settings).redact_text(result.explanation)
        if result.passed:
            context.log.info(explanation)
        else:
            context.log.error(explanation)
            register_exit_message(explanation)
        check_result = dg.AssetCheckResult(
            passed=result.passed, check_name=GATE_CHECK, description=format_code_block(explanation)
        )
        return dg.MaterializeResult(metadata=_describe_scores(result.scores), check_results=[check_result])

    return evaluation


def _describe_scores(scores: dict[str, EvaluationScore]) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for agent_name, score in scores.items():
        metadata[f"{agent_name}_pass_rate"] = round(score.rate, 4)
        if agent_name != "student":
            metadata[f"lead_over_{agent_name}"] = round(scores["student"].compute_lead(score)[0], 4)
        if score.usd and score.pass_count:
            metadata[f"{agent_name}_usd_per_solved_task"] = score.usd / score.pass_count
    percents: dict[str, float] = {agent_name: round(100 * score.rate) for agent_name, score in scores.items()}
    chart = render_bar_chart("Held-out tasks passed, in percent", percents, {"student": GREEN})
    table = format_table(COMPARISON_COLUMNS, build_comparison_rows(scores))
    return metadata | {"student_beside_teacher": build_dialog(f"{chart}\n\n{table}")}
