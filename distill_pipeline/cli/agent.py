"""Run the agent without Dagster, and see what a run would do."""

from pathlib import Path
from typing import Any

import click

from distill_pipeline.cli.group import PATH, command, load_command_settings, log, state_dir_option
from distill_pipeline.core.outcomes import MAPPED
from distill_pipeline.core.progress import format_status_counts
from distill_pipeline.errors import RunError


@command(state_access="write")
@click.argument("task_ids", nargs=-1, metavar="[TASK_ID]...")
@click.option("--distill", "-d", "-dt", "distill", is_flag=True, help="Record the calls.")
@state_dir_option
@click.option("--tasks", multiple=True, help="A table of tasks or a folder of articles.")
@click.option("--local", "-l", multiple=True, metavar="DIR|ID=DIR", help="Read articles from here, not from PMC.")
@click.option("--vocabulary", type=PATH, help="The table mapper's vocabulary.")
@click.option("--model-id", "-m", help="The teacher.")
@click.option("--api-base", "-ab", help="An OpenAI-compatible endpoint.")
@click.option("--api-key", "-ak", help="The teacher's key. DISTILL_API_KEY is safer: others can list command lines.")
@click.option("--backend", "-b", type=click.Choice(["openai", "litellm"]), help="With litellm, it reaches the models.")
@click.option("--judge-model", help="A model that scores each passing answer.")
@click.option("--judge-threshold", type=float, help="The judge's score that an answer must reach.")
@click.option("--reflexion", is_flag=True, default=None, help="Give a failed answer one revision call.")
@click.option("--max-steps", "-ms", type=int, help="Steps per attempt.")
@click.option("--map-threshold", "-mt", type=float, help="Share of a table's rows that a mapping must resolve.")
@click.option("--min-rows", "-mr", type=int, help="Rows that a table needs for the mapper to see it.")
@click.option("--retry-skipped", is_flag=True, default=None, help="Try SKIPPED tasks again.")
@click.option("--rerun", is_flag=True, default=None, help="Try the tasks again, passed or not.")
def agent(task_ids: tuple[str, ...], tasks: tuple[str, ...], local: tuple[str, ...], **options: Any) -> None:
    """Run the agent on the tasks that are due, or on the named ones. A PMC id without local files is fetched."""
    from distill_pipeline.models.budget import subtract_cost
    from distill_pipeline.rollout.batch import run_batch
    from distill_pipeline.rollout.generation.writer import generate_tasks

    entries = [*tasks, *(entry for value in local for entry in _expand_local_option(value, task_ids))]
    if options.pop("backend") == "litellm":
        for name, model in load_command_settings(**options).pick("model_id", "judge_model").items():
            options[name] = model and f"litellm/{str(model).removeprefix('litellm/')}"
    settings = load_command_settings(task_ids=list(task_ids) or None, tasks=entries or None, **options)
    summary = run_batch(subtract_cost(settings, generate_tasks(settings, log).report.total), log)
    click.echo(f"Tasks: {format_status_counts(summary.task_statuses)}. See {settings.state_dir / 'state.json'}.")
    if not settings.distill:
        log("No call was recorded: --distill does that.")
    if problem := summary.get_problem(settings.max_failed_share):
        raise RunError(problem)
    for warning in summary.get_warnings():
        log(f"Warning: {warning}")


@command()
@state_dir_option
def plan(**options: Any) -> None:
    """Say what the next run would do, why, and about what it would cost. Calls no model and changes nothing."""
    from distill_pipeline.core.redaction import Redactor
    from distill_pipeline.rollout.forecast import format_forecast, make_forecast

    settings = load_command_settings(**options)
    click.echo(format_forecast(make_forecast(settings), Redactor.from_settings(settings)))


@command("try", state_access="write")
@click.argument("task_id")
@state_dir_option
def try_command(task_id: str, **options: Any) -> None:
    """Run one attempt at a task in the foreground, with its steps, prints and tracebacks. Its calls are used again."""
    from distill_pipeline.rollout.foreground import try_task

    outcome = try_task(task_id, click.echo, state_dir=load_command_settings(**options).state_dir)
    if outcome.run_status != MAPPED:
        raise SystemExit(1)


def _expand_local_option(value: str, task_ids: tuple[str, ...]) -> list[str]:
    """Return the `tasks` entries for `value`. As in Tablassert, a directory of files is each named id's article."""
    directory = Path(value)
    is_one_article = directory.is_dir() and not any((directory / name).is_dir() for name in task_ids)
    if task_ids and is_one_article and any(child.is_file() for child in directory.iterdir()):
        return [f"{task_id}={value}" for task_id in task_ids]
    return [value]
