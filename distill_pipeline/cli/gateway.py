"""The `gateway` command."""

from pathlib import Path

import click

from distill_pipeline.cli.group import command, load_command_settings, log, state_dir_option


@command("gateway", state_access="append")
@click.option("--port", type=click.IntRange(0, 65535), default=4010, show_default=True, help="0 picks a free port.")
@state_dir_option
def run_gateway(port: int, state_dir: Path | None) -> None:
    """Forward any client's calls to the teacher, and record them. It listens on 127.0.0.1 only."""
    import uvloop

    from distill_pipeline.models.server.standalone import serve_gateway

    settings = load_command_settings(state_dir=state_dir)

    def print_variables(url: str, key: str) -> None:
        key = "$DISTILL_GATEWAY_KEY" if settings.gateway_key else key
        log(f"Recording the calls to {settings.model_id} in {settings.state_dir}. Give your application:")
        click.echo(f"export OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY={key}")
        click.echo(f"export ANTHROPIC_BASE_URL={url} ANTHROPIC_API_KEY={key}")

    uvloop.run(serve_gateway(settings, port, log, print_variables))
