"""Write the rows of a dataset version as JSON Lines."""

from collections.abc import Callable, Iterable
from pathlib import Path

from distill_pipeline.core.messages.rendering import replace_system_turn
from distill_pipeline.core.progress import format_count
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.storage import LogFunction, write_atomically
from distill_pipeline.core.text import to_json
from distill_pipeline.dataset.configs.config import Row
from distill_pipeline.dataset.release.manifest import read_manifest
from distill_pipeline.dataset.release.reading import read_rows
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.training.exports.grounding import mask_ungrounded_targets
from distill_pipeline.training.exports.unmasked import to_unmasked_rows

RowConverter = Callable[[Row], Iterable[Row]]
AUXILIARY_CONFIGS = ("judge", "reflexion")  # their system prompts are not the agent's


def export_jsonl(
    version_directory: Path,
    config: str,
    split: str,
    output_path: Path,
    converter: RowConverter = to_unmasked_rows,
    redactor: Redactor | None = None,
    system_prompt: str | None = None,
    log: LogFunction = print,
) -> int:
    """Write one `config` and `split` to `output_path`, and return the line count.

    `redactor` replaces what the rules of an older release missed.
    """
    manifest, line_count = read_manifest(version_directory), 0
    if split not in manifest.rows.get(config, {}):
        raise ConfigurationError(
            f"{version_directory.name} has no {split} rows of '{config}'. It has: {manifest.rows}."
        )
    is_in_dataset = output_path.resolve().is_relative_to(version_directory.resolve().parent)
    if is_in_dataset or output_path.name in ("records.ndjson", "outcomes.ndjson"):
        raise ConfigurationError(
            f"{output_path}: an export may not replace a part of a corpus or a version. Choose another path."
        )
    is_redacted, masked_count = redactor or manifest.settings.get("redact"), 0
    with write_atomically(output_path) as temporary_path, temporary_path.open("wb") as file:
        for row in read_rows(version_directory, manifest, config, split, redactor):
            if system_prompt and config not in AUXILIARY_CONFIGS:
                row = replace_system_prompt(row, system_prompt)
            grounded_row = mask_ungrounded_targets(row) if is_redacted else row
            masked_count += grounded_row is not row
            for line in converter(grounded_row) if grounded_row else []:
                file.write(to_json(line) + b"\n")
                line_count += 1
    if masked_count:
        log(f"{format_count(masked_count, 'row')} lost a target whose placeholder is not in its context.")
    return line_count


def replace_system_prompt(row: Row, system_prompt: str) -> Row:
    if "prompt" in row:
        return row | {"prompt": replace_system_turn(row["prompt"], system_prompt)}
    messages = replace_system_turn(row["messages"], system_prompt)
    return row | {"messages": messages, "is_target": [False, *row["is_target"]][-len(messages) :]}
