"""Read, search and review runs."""

import random
import shutil
from pathlib import Path
from typing import Any

import click

from distill_pipeline.cli.group import command, load_command_settings, log, state_dir_option
from distill_pipeline.core.progress import format_count
from distill_pipeline.errors import ConfigurationError


@command("review")
@click.option("--port", "review_port", type=click.IntRange(0, 65535), help="0 takes a free one.  [default: 8377]")
@state_dir_option
def serve_review_page(**options: Any) -> None:
    """Serve the page for reading and judging runs, on this computer only."""
    from distill_pipeline.review.server import run_server

    run_server(load_command_settings(**options), click.echo)


@command("show")
@click.argument("run_or_task")
@state_dir_option
def show_run(run_or_task: str, state_dir: Path | None) -> None:
    """Print a run with its outcome and its conversation. A task id shows the task's current run."""
    from distill_pipeline.review import terminal
    from distill_pipeline.review.project import ReviewProject

    click.echo(terminal.format_run_or_task(ReviewProject(load_command_settings(state_dir=state_dir)), run_or_task))


@command("runs")
@click.option("--reason", help="kept, rejected, or one reject reason.")
@click.option("--source", help="A path in `sources`, or one raw file.")
@click.option("--teacher", help="A model id.")
@click.option("--tool", help="A tool that the run called.")
@click.option("--column", "columns", multiple=True, metavar="NAME=VALUE", help="A value in a column of the tasks.")
@click.option("--split", type=click.Choice(["train", "validation"]))
@click.option("--version", help="The version that added the run, such as v0003 or latest.")
@click.option("--removed-in", help="A version that removed the run.")
@click.option("--task", help="A task id.")
@click.option("--review", type=click.Choice(["approved", "rejected", "none", "pending"]), help="A person's verdict.")
@click.option("--search", help="Text in the ids, the conversation, the notes or the error.")
@click.option("--sort", type=click.Choice(["longest", "errors", "tokens", "score"]), help="[default: newest first]")
@click.option("--sample", type=click.IntRange(min=1), help="Draw this many at random.")
@click.option("--seed", type=click.IntRange(min=0), help="Draws the same sample again.")
@click.option("--limit", type=click.IntRange(min=0), help="Runs to list; 0 lists all.  [default: 50]")
@click.option("--ids", is_flag=True, help="Print only the ids, of all the runs that match.")
@state_dir_option
def list_runs(limit: int | None, ids: bool, columns: tuple[str, ...], state_dir: Path | None, **filters: Any) -> None:
    """List, search and sample the runs of the curated table."""
    from distill_pipeline.dataset.curation.groups import NO_VALUE
    from distill_pipeline.dataset.release.manifest import find_version
    from distill_pipeline.review import terminal
    from distill_pipeline.review.filters import TASK_FILTER_PREFIX
    from distill_pipeline.review.project import ReviewProject
    from distill_pipeline.review.query import find_candidates, parse_query, select_runs, validate_query
    from distill_pipeline.review.search import SearchIndex

    project = ReviewProject(load_command_settings(state_dir=state_dir))
    table, index = project.get_table(), SearchIndex(project)
    for name in ("version", "removed_in"):
        if filters[name]:
            filters[name] = find_version(project.state_directory, filters[name]).name
    if filters["sample"] and filters["seed"] is None:
        filters["seed"] = random.randrange(1, 10_000)
    for column in columns:
        name, separator, value = column.partition("=")
        if not separator:
            raise ConfigurationError(f"--column needs NAME=VALUE, not '{column}'.")
        filters[TASK_FILTER_PREFIX + name.strip()] = value.strip() or NO_VALUE
    query = parse_query({name: value for name, value in filters.items() if value is not None})
    validate_query(query, table)
    if query.search:
        index.update(table, log)
    matches = select_runs(find_candidates(table, query, index), query)
    if limit is None:
        limit = 0 if ids or query.sample else 50
    listed_runs = matches.head(limit or matches.height)
    if listed_runs.height and ids:
        click.echo(terminal.replace_control_characters("\n".join(listed_runs["run_id"])))
    elif listed_runs.height:
        previews = index.get_previews(table, listed_runs, query.search.strip())
        click.echo(terminal.format_run_list(listed_runs, previews, shutil.get_terminal_size((160, 0)).columns))
    seed_notice = f", drawn with --seed {query.seed}" if query.sample else ""
    limit_notice = f" The first {limit:,} are listed; --limit 0 lists all." if 0 < limit < matches.height else ""
    log(f"{format_count(matches.height, 'run')}{seed_notice}.{limit_notice}")


def _add_review_command(name: str, decision: Any, description: str) -> None:
    @click.argument("run_ids", nargs=-1, required=True, metavar="RUN_ID...")
    @click.option("--note", default="", help="Why. It is kept with the verdict.")
    @state_dir_option
    def review_runs(run_ids: tuple[str, ...], note: str, state_dir: Path | None) -> None:
        from distill_pipeline.review import labels, reviews, terminal
        from distill_pipeline.review.project import ReviewProject

        project = ReviewProject(load_command_settings(state_dir=state_dir))
        redacted_ids = list(map(project.redactor.redact_id, run_ids))
        matches = reviews.find_runs(project.get_table(), redacted_ids)
        if decision == "undone" and (unreviewed_ids := [run["run_id"] for run in matches if not run["review"]]):
            raise ConfigurationError(f"The run '{unreviewed_ids[0]}' has no verdict to undo. Nothing was changed.")
        reviews.record_reviews(project, matches, decision, note)
        for run in reviews.find_runs(project.get_table(), redacted_ids):
            line = f"{run['run_id']}: {decision}. {labels.describe_review_effect(run)}"
            click.echo(terminal.replace_control_characters(line.strip()))

    review_runs.__doc__ = description
    command(name)(review_runs)


_add_review_command("reject", "rejected", "Keep runs, and all with the same text, out of future versions.")
_add_review_command("approve", "approved", "Count runs as passed, whatever their grader said.")
_add_review_command("undo", "undone", "Take back the verdict on runs.")
