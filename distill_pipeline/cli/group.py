"""The command group, and the helpers of its subcommands."""

import functools
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from distill_pipeline.errors import PipelineError

if TYPE_CHECKING:
    from distill_pipeline.core.settings import Settings

_loaded_settings: list[Settings] = []  # of this command, for redacting its configured keys

StateAccess = Literal["none", "read", "append", "write"]
PATH = click.Path(path_type=Path)
state_dir_option = click.option(
    "--state-dir", "-sd", type=PATH, help="Where everything is written.  [default: .distill]"
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Record agent runs and publish them as a dataset. Options override distill.toml and DISTILL_* variables."""


def command(
    name: str | None = None, exit_code: int = 1, state_access: StateAccess = "read"
) -> Callable[[Callable[..., None]], click.Command]:
    """Register a subcommand. Its errors are redacted, and a `PipelineError` is printed without a traceback.

    With `state_url`, `load_command_settings` restores the state unless `state_access` is "none". A command that only
    appends records needs "append", and one that changes other files needs "write", which holds the lease.
    """

    def register(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def run(**options: Any) -> None:
            try:
                with ExitStack() as exit_stack:
                    click.get_current_context().obj = state_access, exit_stack
                    function(**options)
            except BrokenPipeError:
                raise
            except (PipelineError, OSError) as error:
                log(f"Error: {error}")
                raise SystemExit(exit_code) from None
            except click.ClickException, click.Abort, click.exceptions.Exit:
                raise
            except Exception:
                log(traceback.format_exc())
                raise SystemExit(exit_code) from None

        return main.command(name)(run)

    return register


def load_command_settings(**options: Any) -> Settings:
    """Load the settings. The command's first call also opens the state, as its `state_access` says."""
    from distill_pipeline.core import remote
    from distill_pipeline.core.settings import apply_upstream_tasks, load_settings

    settings, context = load_settings(options), click.get_current_context()
    _loaded_settings[:] = [settings]
    state_access, exit_stack = context.obj
    context.obj = "none", exit_stack
    match state_access:
        case "read":
            remote.fetch_state(settings, log)
            exit_stack.callback(remote.upload_reviews, settings, log)
        case "append":
            exit_stack.enter_context(remote.stream_records(settings, log))
        case "write":
            exit_stack.enter_context(remote.lease_state(settings, log))
    return apply_upstream_tasks(settings)


def redact_text(text: str) -> str:
    from distill_pipeline.core.redaction import Redactor

    return (Redactor.from_settings(_loaded_settings[0]) if _loaded_settings else Redactor()).redact_text(text)


def log(message: str) -> None:
    click.echo(redact_text(message), err=True)
