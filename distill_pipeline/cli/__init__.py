"""The `distill-pipeline` command. Each subcommand imports what it needs, so that `--help` is instant."""

from distill_pipeline.cli import agent, evaluate, exports, gateway, init, materialize, runs, versions  # noqa: F401 (they register their commands)
from distill_pipeline.cli.group import main

__all__ = ["main"]
