"""List, compare and delete the dataset's versions."""

from pathlib import Path

import click

from distill_pipeline.cli.group import command, load_command_settings, redact_text, state_dir_option


@command()
@state_dir_option
def versions(state_dir: Path | None) -> None:
    """List the dataset's versions, and say how to load the newest."""
    from distill_pipeline.core.storage import StateDirectory
    from distill_pipeline.dataset.release.manifest import read_manifest

    state = StateDirectory(load_command_settings(state_dir=state_dir).state_dir)
    manifests = [read_manifest(directory) for directory in state.versions()]
    for manifest in manifests:
        rows = ", ".join(f"{config} {sum(splits.values()):,}" for config, splits in manifest.rows.items())
        click.echo(
            f"{manifest.version}  {manifest.created[:16].replace('T', ' ')}  {manifest.content_hash[:12]}  {rows}"
        )
    if not manifests:
        click.echo(f"There is no version in {state.datasets} yet.")
        return
    click.echo(
        f"\nThe dataset is in {state.latest}. Load it with:\n\n    from datasets import load_dataset\n"
        f"    dataset = load_dataset({str(state.latest)!r}, {manifests[-1].default_config!r})"
    )


@command()
@click.argument("old")
@click.argument("new")
@click.option("--limit", default=50, show_default=True, help="Rows to list; 0 lists all.")
@state_dir_option
def diff(old: str, new: str, limit: int, state_dir: Path | None) -> None:
    """Show the rows added, removed and changed between two versions, and why."""
    from distill_pipeline.core.storage import StateDirectory
    from distill_pipeline.dataset.release.changes import explain_changes
    from distill_pipeline.dataset.release.manifest import find_version

    state = StateDirectory(load_command_settings(state_dir=state_dir).state_dir)
    rows = explain_changes(state, find_version(state, old), find_version(state, new))
    for change, config, reason, count in rows.group_by("change", "config", "why", maintain_order=True).len().rows():
        click.echo(f"{count:>7,} {change} in {config}: {reason}")
    click.echo("" if rows.height else "No row differs.")
    for change, config, task_id, run_id, reason in (
        rows.sort("change", descending=True, maintain_order=True).head(limit or rows.height).rows()
    ):
        click.echo(redact_text(f"{change:8}{config:10}task {task_id!r}  run {run_id!r}  {reason}"))
    if 0 < limit < rows.height:
        click.echo(f"... and {rows.height - limit:,} more (--limit 0 lists all)")


@command(state_access="write")
@click.option("--keep", type=click.IntRange(min=1), required=True, help="How many of the newest to keep.")
@state_dir_option
def prune(keep: int, state_dir: Path | None) -> None:
    """Delete old dataset versions. The raw records stay."""
    from distill_pipeline.dataset.release.publish import prune_versions

    click.echo(f"Deleted: {', '.join(prune_versions(load_command_settings(state_dir=state_dir), keep)) or 'nothing'}")


@command(state_access="write")
@click.argument("path", type=click.Path(path_type=Path))
@state_dir_option
def forget(path: Path, state_dir: Path | None) -> None:
    """Delete the stored copy of an imported file, or of all files below a directory.

    Their rows leave the next dataset version. Earlier versions keep them until they are pruned.
    """
    from distill_pipeline.ingest.update import forget_files

    for name in forget_files(load_command_settings(state_dir=state_dir), path):
        click.echo(f"Forgot {name}")
