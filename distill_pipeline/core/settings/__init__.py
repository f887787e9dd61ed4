"""Load the settings from distill.toml, DISTILL_* variables and overrides, in increasing precedence."""

import os
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from distill_pipeline.core.settings.dataset import CurationSettings, ReleaseSettings
from distill_pipeline.core.settings.deployment import DeploymentSettings
from distill_pipeline.core.settings.evaluation import EvaluationSettings
from distill_pipeline.core.settings.fields import reject_unknown_keys
from distill_pipeline.core.settings.redaction import RedactionSettings
from distill_pipeline.core.settings.rollout import RolloutSettings
from distill_pipeline.core.settings.rounds import RoundSettings
from distill_pipeline.core.settings.sources import SourceSettings
from distill_pipeline.core.settings.student import StudentSettings
from distill_pipeline.core.settings.teachers import TeacherSettings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.core.text import read_text
from distill_pipeline.errors import ConfigurationError

ENV_PREFIX = "DISTILL_"


# The manual and the Launchpad list the last group first.
class Settings(
    DeploymentSettings,
    RoundSettings,
    EvaluationSettings,
    StudentSettings,
    ReleaseSettings,
    RedactionSettings,
    CurationSettings,
    SourceSettings,
    TeacherSettings,
    RolloutSettings,
):
    @property
    def shard_count(self) -> int:
        # Each shard needs at least one attempt in flight, and together they may not exceed `concurrency`.
        return min(self.shards or (2 if self.ray_address else 1), self.concurrency)

    @property
    def secrets(self) -> list[str]:
        served_key = self.served_api_key.get_secret_value().strip() if self.served_api_key else ""
        return [*super().secrets, served_key] if served_key else super().secrets


def load_settings(
    overrides: Mapping[str, Any] | None = None,
    file: Path | None = None,
    defaults: Mapping[str, Any] | None = None,
    reset_keys: Collection[str] = (),
) -> Settings:
    """Merge and validate the layers. A None in `overrides` is ignored. `reset_keys` are read only from `defaults`."""
    if file is None and Path("distill.toml").exists():
        file = Path("distill.toml")
    environment = {
        name.removeprefix(ENV_PREFIX): value
        for name, value in os.environ.items()
        # CI sets unconfigured variables to "". An empty list of ids is kept, since it must not select all tasks.
        if name.startswith(ENV_PREFIX) and (value.strip() or name == f"{ENV_PREFIX}TASK_IDS")
    }
    layers = {
        "defaults": defaults or {},
        str(file): _read_toml(file) if file else {},
        f"{ENV_PREFIX}* variables": environment,
    }
    layers["options"] = {key: value for key, value in (overrides or {}).items() if value is not None}

    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, layer in layers.items():
        layer_values = {key.lower().replace("-", "_"): value for key, value in layer.items()}
        reject_unknown_keys(layer_values, Settings.model_fields, origin)
        if origin != "defaults":
            layer_values = {key: value for key, value in layer_values.items() if key not in reset_keys}
        values |= layer_values
        origins |= dict.fromkeys(layer_values, origin)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        # Pydantic's own text quotes the input, which may be a key.
        problems = [
            f"{origins[str(problem['loc'][0])]}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
            for problem in error.errors()
        ]
        raise ConfigurationError("\n".join(problems)) from None


def apply_upstream_tasks(settings: Settings) -> Settings:
    """Point an unset `tasks` at the stored value of `tasks_asset`, if `state_dir` holds one."""
    path = StateDirectory(settings.state_dir).upstream_tasks
    return settings if settings.tasks or not path.exists() else settings.model_copy(update={"tasks": [str(path)]})


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f"{file}: {error}") from None
