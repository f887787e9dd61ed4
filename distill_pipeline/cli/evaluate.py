"""Score a model that was trained elsewhere."""

from typing import Any

import click

from distill_pipeline.cli.group import command, load_command_settings, log, redact_text, state_dir_option


@command(state_access="write")
@click.option("--model-id", "-m", "served_model_id", help="The model to score. Local unless it has an endpoint.")
@click.option("--api-base", "-ab", "served_api_base", help="Its OpenAI-compatible endpoint.")
@click.option("--api-key", "-ak", "served_api_key", help="Its key. DISTILL_SERVED_API_KEY is safer.")
@click.option("--revision", "served_revision", help="A name for its weights, under which its answers are reused.")
@click.option(
    "--student/--no-student",
    "served_is_student",
    default=None,
    help="Whether it was trained on sft rows, and gets its prompts in their form.  [default: student]",
)
@click.option("--price-input", "student_price_input", type=float, help="Its USD per million input tokens.")
@click.option("--price-output", "student_price_output", type=float, help="Its USD per million output tokens.")
@click.option("--test-tasks", multiple=True, help="A table of tasks or a folder of articles.")
@click.option("--promote/--no-promote", "promote_student", default=None, help="Whether students/best may move.")
@click.option("--reset-best", "reset_best_student", is_flag=True, default=None, help="Ignore the best student so far.")
@click.option("--check", is_flag=True, help="Exit with status 1 if it does not pass the gate.")
@state_dir_option
def evaluate(test_tasks: tuple[str, ...], check: bool, **options: Any) -> None:
    """Score a model on test_tasks, beside the teacher and the best student so far."""
    from distill_pipeline.training.gate import run_gate
    from distill_pipeline.training.scores import COMPARISON_COLUMNS, build_comparison_rows
    from distill_pipeline.training.students import create_served_student

    settings = load_command_settings(test_tasks=list(test_tasks) or None, **options)
    result = run_gate(settings, create_served_student(settings), log)
    rows = [COMPARISON_COLUMNS, *build_comparison_rows(result.scores)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
    click.echo(redact_text(f"\n{result.explanation}"))
    if check and not result.passed:
        raise SystemExit(1)
