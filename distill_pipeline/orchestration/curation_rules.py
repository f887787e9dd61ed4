"""Fingerprint the settings and reviews that select the dataset's rows, so that a change to them is detected."""

from pathlib import Path

from distill_pipeline.core.settings import Settings
from distill_pipeline.core.settings.dataset import CurationSettings, RowSettings
from distill_pipeline.core.settings.redaction import RedactionSettings
from distill_pipeline.core.storage import StateDirectory, read_cache, write_json
from distill_pipeline.core.text import compute_digest, compute_file_digest
from distill_pipeline.errors import StateError


def compute_curation_version(settings: Settings) -> str:
    """Hash everything but the records that `curated_table` depends on."""
    keys = [*CurationSettings.model_fields, *RedactionSettings.model_fields, "test_tasks", "sources"]
    paths = [StateDirectory(settings.state_dir).verdicts, settings.decontaminate, *settings.test_tasks]
    files = [Path(path).expanduser() for path in paths if path]
    return compute_digest([settings.pick(*keys), [compute_file_digest(file) for file in files if file.is_file()]])


def compute_rules_version(settings: Settings) -> str:
    """Hash everything but the records that `curated_table` or `hf_dataset` depends on."""
    return compute_digest([compute_curation_version(settings), settings.pick(*RowSettings.model_fields)])


def save_curation_version(state: StateDirectory, version: str) -> None:
    write_json(state.curation_version, version)


def require_current_curation(settings: Settings) -> None:
    """Raise `StateError` unless the curated table was built with today's settings and reviews."""
    state = StateDirectory(settings.state_dir)
    if read_cache(state.curation_version, str) != compute_curation_version(settings):
        raise StateError(
            f"{state.root} has no curated table for the current settings and reviews. Materialize curated_table first."
        )
