"""The dataset card and its training snippet, from the manifest alone."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from distill_pipeline.core.markdown import format_code_span
from distill_pipeline.dataset.configs import CONFIGS
from distill_pipeline.dataset.release.manifest import Manifest

EXAMPLE_STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE_VISION_STUDENT = "HuggingFaceTB/SmolVLM-256M-Instruct"
PREFERENCE_CONFIGS = ("dpo", "kto")
# Longer rows are trained one at a time and with gradient checkpointing, also on a CPU.
MAX_TOKENS_PER_PASS = 4096


class StudentScriptOptions(NamedTuple):
    """What the `student_model` asset adds to the card's snippet."""

    directory: str
    checkpoint_seconds: float
    lora_rank: int | None


def _to_python_literal(value: Any) -> str:
    # A backtick could end the code block that the snippet stands in.
    return re.sub("`", r"\\x60", repr(value))


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_templates.filters |= {"code": format_code_span, "python": _to_python_literal, "number": "{:,}".format}


def render_card(manifest: Manifest, location: str) -> str:
    snippets = [] if manifest.default_config == "vision" else [render_training_snippet(manifest, location)]
    if splits := manifest.rows.get("vision"):
        template = _templates.get_template("train_vision.py.j2")
        snippets.append(template.render(location=location, split=next(iter(splits)), model=EXAMPLE_VISION_STUDENT))
    meanings = {name: config.meaning for name, config in CONFIGS.items()}
    return _templates.get_template("card.md.j2").render(m=manifest, meanings=meanings, snippets=snippets)


def render_training_snippet(
    manifest: Manifest,
    location: str,
    model: str = EXAMPLE_STUDENT,
    output_dir: str = "student",
    is_export: bool = False,
    student: StudentScriptOptions | None = None,
    **options: Any,
) -> str:
    """A program that trains on the default config. `options` are further arguments of the trainer's config.

    `location` is the dataset's, or with `is_export` that of a JSON Lines export that needs no `is_target`.
    """
    config = manifest.default_config
    kind = config.upper() if config in PREFERENCE_CONFIGS else "SFT"
    fixed: dict[str, Any] = {"output_dir": output_dir, "max_length": manifest.max_length(config)}
    if kind == "SFT":  # agents' conversations are long and uneven, so a padded batch wastes memory and time
        fixed |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    has_mask = "is_target" in CONFIGS[config].columns and not is_export
    if has_mask:
        fixed["assistant_only_loss"] = True
    options = fixed | options
    return _templates.get_template("train.py.j2").render(
        kind=kind,
        is_export=is_export,
        has_mask=has_mask and manifest.format_version > 1,
        location=location,
        config=config,
        split=next(iter(manifest.rows[config])),
        model=model,
        student=student,
        has_long_rows=(options["max_length"] or 0) > MAX_TOKENS_PER_PASS,
        options=options,
    )
