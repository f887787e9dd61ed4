"""Write records and versions as files for other tools."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from distill_pipeline.cli.group import PATH, command, load_command_settings, log, state_dir_option

if TYPE_CHECKING:
    from distill_pipeline.training.exports.jsonl import RowConverter


@command("distill-export", exit_code=2, state_access="none")
@click.option("--distill-dir", "-dd", type=PATH, required=True, help="A directory of *.ndjson records.")
@click.option("--out", "-o", type=PATH, required=True, help="The directory to write, for load_from_disk.")
def distill_export(distill_dir: Path, out: Path) -> None:
    """Export every record, one row a call, with repaired and redacted text and no curation."""
    from distill_pipeline.core.redaction import Redactor
    from distill_pipeline.dataset.release.raw_export import export_records

    click.echo(
        f"{export_records(distill_dir, out, Redactor.from_settings(load_command_settings()), log)} records in {out}"
    )


@command()
@click.argument("config", default="sft")
@click.option("--out", "-o", type=PATH, required=True, help="The JSON Lines file to write.")
@click.option("--split", default="train", show_default=True)
@click.option("--version", default="latest", show_default=True)
@click.option("--tokenizer", metavar="NAME", help="Write input_ids and labels for this model or directory.")
@click.option("--openai", is_flag=True, help="Write OpenAI's fine-tuning format, without the other columns.")
@click.option("--llama-factory", is_flag=True, help="Write LLaMA-Factory's format, and its dataset_info.json.")
@click.option("--keep-mask", is_flag=True, help="Write the rows as published, for a trainer that reads is_target.")
@state_dir_option
def export(config: str, out: Path, split: str, version: str, state_dir: Path | None, **format_options: Any) -> None:
    """Write one config of a version as JSON Lines. A trainer may put loss on each of their assistant turns."""
    from distill_pipeline.core.redaction import Redactor
    from distill_pipeline.core.storage import StateDirectory
    from distill_pipeline.dataset.release.manifest import find_version
    from distill_pipeline.training.exports import llama_factory
    from distill_pipeline.training.exports.images import VisionRowConverter
    from distill_pipeline.training.exports.jsonl import export_jsonl

    if sum(map(bool, format_options.values())) > 1:
        raise click.UsageError("Choose one of --tokenizer, --openai, --llama-factory and --keep-mask.")
    if format_options["llama_factory"] and config not in llama_factory.CONFIGS:
        raise click.UsageError(f"--llama-factory takes one of {', '.join(llama_factory.CONFIGS)}.")
    if config == "vision" and (format_options["tokenizer"] or format_options["openai"]):
        raise click.UsageError("--tokenizer and --openai write no images, so they do not take `vision`.")
    settings = load_command_settings(state_dir=state_dir)
    version_directory = find_version(StateDirectory(settings.state_dir), version)
    redactor = Redactor.from_settings(settings) if settings.redact else None
    converter = _select_converter(**format_options)
    if config == "vision":
        converter = VisionRowConverter(converter, out, format_options["llama_factory"])
    line_count = export_jsonl(
        version_directory, config, split, out, converter, redactor, settings.student_system_prompt, log
    )
    click.echo(f"{line_count} rows in {out}")
    if format_options["llama_factory"]:
        llama_factory.register_dataset(out, config)
        click.echo(
            f"Set `cutoff_len: {llama_factory.compute_cutoff_length(out)}` or more in LLaMA-Factory. "
            f"It truncates longer rows, and its default is {llama_factory.DEFAULT_CUTOFF_LENGTH}."
        )


def _select_converter(tokenizer: str | None, openai: bool, llama_factory: bool, keep_mask: bool) -> RowConverter:
    from distill_pipeline.core.messages.token_counts import load_tokenizer
    from distill_pipeline.training.exports.llama_factory import to_llama_factory_rows
    from distill_pipeline.training.exports.openai import to_openai_rows
    from distill_pipeline.training.exports.tokenized import RowTokenizer
    from distill_pipeline.training.exports.unmasked import to_unmasked_rows

    if tokenizer:
        return RowTokenizer(load_tokenizer(tokenizer), log)
    if keep_mask:
        return lambda row: [row]
    return to_openai_rows if openai else to_llama_factory_rows if llama_factory else to_unmasked_rows
