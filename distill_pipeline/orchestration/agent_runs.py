"""The `agent_runs` asset: plan the attempts, run them in shards, and summarize them."""

import shutil
from collections.abc import Iterator
from typing import Any

import dagster as dg

from distill_pipeline.core.outcomes import FAILED, MAPPED, PENDING, SKIPPED
from distill_pipeline.core.progress import STATUS_LABELS
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.storage import read_cache, write_json
from distill_pipeline.errors import ConfigurationError, RunError
from distill_pipeline.models.budget import save_cost, subtract_cost
from distill_pipeline.orchestration.checks import build_check_results, build_check_specs
from distill_pipeline.orchestration.generated_tasks import read_writer_cost, write_missing_tasks
from distill_pipeline.orchestration.inputs import report_inputs
from distill_pipeline.orchestration.metadata import OUTCOME_COLUMNS, Metadata, build_table
from distill_pipeline.orchestration.pipeline import CorpusPipeline, get_report_directory
from distill_pipeline.rollout import batch
from distill_pipeline.rollout.report import BatchReport, RolloutSummary

FAILURE_CHECK = {"few_failed_attempts": "No more than max_failed_share of the tasks are FAILED."}
WARNING_CHECK = {"nothing_left_undone": "No attempt waits for a budget, is given up or lacks a grade. Only a warning."}


def build_agent_runs_asset(pipeline: CorpusPipeline, has_generated_tasks_asset: bool) -> dg.AssetsDefinition:
    """Build a graph whose ops have no output values, and so need no IO manager that all their processes can reach."""
    key = pipeline.get_asset_key("agent_runs")
    check_specs = build_check_specs(key, FAILURE_CHECK | WARNING_CHECK, is_blocking=False)
    failure_output, warning_output = (spec.get_python_identifier() for spec in check_specs)
    input_keys = {"tasks": pipeline.get_asset_key("tasks")}
    if has_generated_tasks_asset:
        input_keys["generated_tasks"] = pipeline.get_asset_key("generated_tasks")
    input_keys |= {f"dependency_{index}": dependency for index, dependency in enumerate(pipeline.deps)}

    @dg.op(
        name=pipeline.get_name("plan"),
        ins={name: dg.In(dg.Nothing) for name in input_keys},
        out=dg.DynamicOut(dg.Nothing),
        **pipeline.op_options,
    )
    def plan(context: dg.OpExecutionContext) -> Iterator[Any]:
        with pipeline.open_step(context, audits_objects=True) as settings:
            if pipeline.tasks_asset and not settings.tasks:
                raise RunError(f"{settings.state_dir} has no stored tasks. Materialize tasks first.")
            if settings.round_count > 1 and not settings.student_model:
                raise ConfigurationError("round_count above 1 needs student_model, the model to train between rounds.")
            report_inputs(context.instance, pipeline, settings, is_run_start=True)
            if settings.generated_task_count and not has_generated_tasks_asset:  # it was set in the Launchpad
                write_missing_tasks(context, settings)
            shard_indexes, summary = batch.plan_batch(settings, context.log.info)
            if not shard_indexes:
                write_json(get_report_directory(context, settings.state_dir) / "plan.json", summary)
        for shard_index in shard_indexes:
            yield dg.DynamicOutput(None, str(shard_index))

    @dg.op(
        name=pipeline.get_name("run_shard"),
        ins={"shard": dg.In(dg.Nothing)},
        out=dg.Out(dg.Nothing),
        **pipeline.op_options,
    )
    def run_shard(context: dg.OpExecutionContext) -> None:
        shard_index = int(context.get_mapping_key() or 0)
        with pipeline.open_step(context, is_shard=True) as settings:
            report = batch.run_shard(
                subtract_cost(settings, read_writer_cost(context, settings)), shard_index, context.log.info
            )
            if report.is_fatal:  # this step fails, so that re-execution from failure runs the shard again
                batch.finish_batch(settings, [report], context.log.info)
                raise RunError(report.problem)
            write_json(get_report_directory(context, settings.state_dir) / f"shard-{shard_index}.json", report)

    @dg.op(
        name=pipeline.get_name("finish"),
        ins={"shards": dg.In(dg.Nothing)},
        out={"result": dg.Out(dg.Nothing), warning_output: dg.Out(dg.Nothing)},
        **pipeline.op_options,
    )
    def finish(context: dg.OpExecutionContext) -> Iterator[Any]:
        with pipeline.open_step(context) as settings:
            directory = get_report_directory(context, settings.state_dir)
            summary = read_cache(directory / "plan.json", RolloutSummary)
            if has_shards := summary is None:
                reports = [read_cache(path, BatchReport) for path in sorted(directory.glob("shard-*.json"))]
                summary = batch.finish_batch(settings, filter(None, reports), context.log.info)
            save_cost(settings, summary.batch.total + read_writer_cost(context, settings))
            shutil.rmtree(directory, ignore_errors=True)
        redactor, metadata = Redactor.from_settings(settings), _describe_rollout(summary)
        if problem := summary.get_problem(settings.max_failed_share):
            metadata["problem"] = redactor.redact_text(problem)
        yield dg.Output(None, metadata=metadata, data_version=dg.DataVersion(summary.tasks.data_version))
        if has_shards:
            report_inputs(context.instance, pipeline, settings, is_run_start=False)
        warnings = dict.fromkeys(WARNING_CHECK, " ".join(summary.get_warnings()))
        yield from build_check_results(key, WARNING_CHECK, redactor, {}, warnings)

    @dg.op(
        name=pipeline.get_name("check"), ins={"attempts": dg.In(dg.Nothing)}, out={failure_output: dg.Out(dg.Nothing)}
    )
    def check(context: dg.OpExecutionContext) -> Iterator[Any]:
        """Fail the run if too many attempts failed. No asset depends on this step, so it blocks no release."""
        event = context.instance.get_latest_materialization_event(key)
        entry = event and event.asset_materialization and event.asset_materialization.metadata.get("problem")
        problem = str(entry.value) if entry else None
        yield from build_check_results(
            key, FAILURE_CHECK, Redactor(emails=False), dict.fromkeys(FAILURE_CHECK, problem)
        )
        if problem:
            raise dg.Failure(problem, allow_retries=False)

    @dg.graph_asset(
        key=key,
        ins={name: dg.AssetIn(input_key, dagster_type=dg.Nothing) for name, input_key in input_keys.items()},
        description="Each attempt's grade by the current grader in outcomes.ndjson, and each task's status in "
        "state.json. A call is requested again only if the model's input has changed.",
        metadata=OUTCOME_COLUMNS,
        kinds={"python", "huggingface"},
        check_specs=check_specs,
        **pipeline.asset_options,
    )
    def agent_runs(**inputs: Any) -> Any:
        result, warning = finish(plan(**inputs).map(run_shard).collect())
        return {"result": result, warning_output: warning, failure_output: check(result)}

    return agent_runs


def _describe_rollout(summary: RolloutSummary) -> Metadata:
    report, total, statuses = summary.batch, summary.batch.total, summary.tasks.task_statuses
    metadata: Metadata = {"tasks": sum(statuses.values())}
    for status in (MAPPED, SKIPPED, FAILED, PENDING):
        metadata[f"tasks_{STATUS_LABELS[status].replace(' ', '_')}"] = statuses.get(status, 0)
    if report.is_priced:
        metadata["cost_usd"] = round(total.usd, 6)
    metadata |= {
        "attempts": report.attempts,
        "graded_again_or_replayed": report.revalidated_count,
        "tool_calls_executed_again": report.rerun_tool_call_count,
        "abandoned_calls_in_total": summary.tasks.abandoned_call_count,
        "calls": total.calls,
        "tokens": total.tokens,
    }
    if report.attempts:
        cost_rows = [
            (
                purpose,
                cost.calls,
                cost.input_tokens,
                cost.output_tokens,
                f"{cost.usd:.4f}" if report.is_priced else "no price",
            )
            for purpose, cost in report.spend.items()
        ]
        metadata |= {
            "pass_rate": round(report.statuses.get(MAPPED, 0) / report.attempts, 4),
            "retries": report.retries,
            "unrecorded_calls": report.unrecorded_calls,
            "spend_by_purpose": build_table(["Purpose", "Calls", "Input tokens", "Output tokens", "USD"], cost_rows),
        }
    teacher_rows = [
        (
            teacher.model_id,
            teacher.attempts,
            f"{teacher.pass_rate:.0%}",
            f"{teacher.solved} of {teacher.tasks}",
            teacher.cost_per_solved_task,
        )
        for teacher in summary.tasks.teachers
        if teacher.attempts
    ]
    if teacher_rows:
        header = ["Teacher", "Attempts", "Pass rate", "Tasks solved", "Cost per solved task"]
        metadata["teachers"] = build_table(header, teacher_rows)
    if report.waiting:
        metadata["stopped_early"] = summary.get_warnings()[0]
    if failures := [(text.partition(": "), count) for text, count in summary.tasks.commonest_failures]:
        failure_rows = [(f"{STATUS_LABELS[status]}: {note}", count) for (status, _, note), count in failures]
        metadata["commonest_failures"] = build_table(["Reason", "Tasks"], failure_rows)
    return metadata
