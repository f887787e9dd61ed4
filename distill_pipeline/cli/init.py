"""Create a project."""

from pathlib import Path

import click

from distill_pipeline.cli.group import PATH, command
from distill_pipeline.core.starter import write_starter_files


@command()
@click.argument("directory", type=PATH, default=".")
def init(directory: Path) -> None:
    """Write a distill.toml, tasks, an agent and a workspace.yaml that run as they are, and a .gitignore."""
    write_starter_files(directory, click.echo)
    click.echo("\nIn that directory, run:  distill-pipeline run")
