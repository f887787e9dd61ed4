"""Train the student by running the card's snippet in a subprocess."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec

from distill_pipeline.core.messages.token_counts import load_tokenizer
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.settings.student import StudentSettings
from distill_pipeline.core.storage import LogFunction, StateDirectory, open_locked, read_cache
from distill_pipeline.core.text import compute_digest, compute_file_digest
from distill_pipeline.dataset.release.card import (
    MAX_TOKENS_PER_PASS,
    PREFERENCE_CONFIGS,
    StudentScriptOptions,
    render_training_snippet,
)
from distill_pipeline.dataset.release.manifest import Manifest, find_version, read_manifest
from distill_pipeline.errors import ConfigurationError, RunError
from distill_pipeline.training.exports.jsonl import RowConverter, export_jsonl
from distill_pipeline.training.exports.tokenized import RowTokenizer
from distill_pipeline.training.exports.unmasked import to_unmasked_rows
from distill_pipeline.training.final_replies import limit_final_replies

_ALWAYS_HASHED_KEYS = ("student_steps", "student_batch_size", "student_learning_rate")
_CHECKPOINT_DIRECTORY = "checkpoints.tmp"  # the suffix excludes it from `state_url`


class TrainingCost(msgspec.Struct):
    token_count: int  # of all steps, without padding
    seconds: float


def locate_student(settings: Settings) -> tuple[Path, Manifest]:
    """Return the student directory for the latest version and `settings`, and that version's manifest."""
    state = StateDirectory(settings.state_dir)
    if not settings.student_model:
        raise ConfigurationError("Set `student_model` to the model to fine-tune.")
    manifest = read_manifest(find_version(state, "latest"))
    if manifest.default_config == "vision":
        raise ConfigurationError(
            f"student_model trains on text, and {manifest.version} has only runs with images. "
            "Train with the snippet in its README.md."
        )
    return state.students / f"{manifest.version}-{compute_settings_hash(settings)}", manifest


def compute_settings_hash(settings: StudentSettings) -> str:
    """Hash the `StudentSettings`. One at its default counts only if it is in `_ALWAYS_HASHED_KEYS`."""
    keys = StudentSettings.model_fields.keys() - {"student_checkpoint_seconds"}  # it does not affect the weights
    changed = settings.model_dump(mode="json", include=keys, exclude_defaults=True)
    return compute_digest(sorted((settings.pick(*_ALWAYS_HASHED_KEYS) | changed).items()))[:8]


def find_previous_student(student_directory: Path) -> Path | None:
    """Return the directory of the latest earlier version's student that has the same settings hash, if any."""
    settings_hash = student_directory.name.partition("-")[2]
    trained = (model.parent for model in student_directory.parent.glob(f"v*-{settings_hash}/model"))
    return max((other for other in trained if other.name < student_directory.name), default=None)


def train_student(settings: Settings, log: LogFunction = print) -> Path:
    """Train the student unless it exists, and return its model directory."""
    student_directory, manifest = locate_student(settings)
    with StateDirectory(student_directory).lock(log):
        if not (student_directory / "model").exists():
            log(f"Training {settings.student_model} on {manifest.version} for {settings.student_steps} steps.")
            export_training_rows(settings, manifest, rows := student_directory / "rows.jsonl", log)
            fine_tune(settings, manifest, rows)
    return student_directory / "model"


def export_training_rows(settings: Settings, manifest: Manifest, rows: Path, log: LogFunction) -> None:
    """Write the training split of the default config of `manifest` to the JSON Lines file `rows`."""
    dataset, config = StateDirectory(settings.state_dir).datasets / manifest.version, manifest.default_config
    converter: RowConverter = to_unmasked_rows
    if config not in PREFERENCE_CONFIGS:  # tokenizing proves that every turn survives the chat template
        converter = RowTokenizer(load_tokenizer(str(settings.student_model)), log)
    if settings.student_final_reply_limit:
        converter = limit_final_replies(converter, settings.student_final_reply_limit)
    split = next(iter(manifest.rows[config]))
    export_jsonl(dataset, config, split, rows, converter, system_prompt=settings.student_system_prompt, log=log)


def fine_tune(settings: StudentSettings, manifest: Manifest, rows: Path) -> None:
    """Train on the JSON Lines file `rows`, and save `model` and `training.json` next to it.

    An interrupted training on the same `settings` and `rows` resumes from its last checkpoint.
    """
    for package in ("trl", "peft") if settings.student_lora_rank else ("trl",):
        if importlib.util.find_spec(package) is None:
            raise ConfigurationError(f"Training needs {package}: install distill-pipeline with its [student] extra.")
    student_directory = rows.parent
    temporary_directory, checkpoints = student_directory / "model.tmp", student_directory / _CHECKPOINT_DIRECTORY
    # The subprocess inherits the lock, so one that outlives a killed parent never trains beside its successor.
    with open_locked(checkpoints / "lock") as lock:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        script = write_training_script(settings, manifest, rows)
        if exit_code := subprocess.run([sys.executable, str(script)], check=False, pass_fds=[lock.fileno()]).returncode:
            raise RunError(
                f"{script} ended with exit code {exit_code}. Its output is in this step's log. The next run resumes "
                "from the last checkpoint. If it ran out of memory, set student_lora_rank or token_limit."
            )
        temporary_directory.rename(student_directory / "model")
        shutil.rmtree(checkpoints)


def write_training_script(settings: StudentSettings, manifest: Manifest, rows: Path) -> Path:
    """Write `train.py` next to the JSON Lines file `rows`, and return its path."""
    input_digest = compute_digest([compute_settings_hash(settings), compute_file_digest(rows)])[:16]
    snippet = render_training_snippet(
        manifest,
        str(rows),
        str(settings.student_model),
        str(rows.parent / _CHECKPOINT_DIRECTORY / input_digest),
        is_export=True,
        student=StudentScriptOptions(str(rows.parent), settings.student_checkpoint_seconds, settings.student_lora_rank),
        max_steps=settings.student_steps,
        learning_rate=settings.student_learning_rate,
        seed=settings.student_seed,
        save_strategy="no",  # `CheckpointCallback` requests the checkpoints
        include_num_input_tokens_seen="non_padding",
        report_to="none",
        **_compute_batch_options(settings.student_batch_size, rows),
    )
    script = rows.with_name("train.py")
    script.write_text(snippet, encoding="utf-8")
    return script


def read_training_cost(student_directory: Path) -> TrainingCost | None:
    """Return the content of `training.json`, or None for a student that has no such file."""
    return read_cache(student_directory / "training.json", TrainingCost)


def _compute_batch_options(batch_size: int, rows: Path) -> dict[str, Any]:
    """Split `batch_size` into micro-batches of at most `MAX_TOKENS_PER_PASS` tokens, or of one long row."""
    with rows.open("rb") as lines:
        max_length = max(len(json.loads(line).get("input_ids", [])) for line in lines)
    if not max_length:  # the preference trainers tokenize for themselves
        return {"gradient_accumulation_steps": batch_size}
    # With two micro-batches or more the sampler separates long rows from short ones, which then need less padding.
    candidate_sizes = range(1, max(min(MAX_TOKENS_PER_PASS // max_length, batch_size // 2), 1) + 1)
    micro_batch_size = max(count for count in candidate_sizes if batch_size % count == 0)
    return {
        "max_length": max_length,
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": batch_size // micro_batch_size,
        "train_sampling_strategy": "batch_rebalance" if micro_batch_size > 1 else "random",
    }
