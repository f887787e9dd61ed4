"""Derive the settings of an evaluation's batches from the project's."""

from pathlib import Path
from typing import Any

from distill_pipeline.core.settings import Settings
from distill_pipeline.core.settings.redaction import RedactionSettings
from distill_pipeline.core.settings.rollout import RolloutSettings
from distill_pipeline.core.settings.teachers import Endpoint
from distill_pipeline.models.prices import has_prices

# No evaluation repeats an attempt, or uses a method that finds more training rows.
_DISABLED_KEYS = ("rerun", "retry_skipped", "retrieved_example_count", "generated_task_count", "round_count")
# `max_errors` helps only when a retry follows.
_SINGLE_ATTEMPT_KEYS = (
    "samples",
    "enough_passes",
    "max_errors",
    "stronger_teachers",
    "judge_model",
    "reflexion",
    "test_tasks",
)
# The other `TeacherSettings` belong to the teacher's provider, and a student must not inherit them.
_STUDENT_KEYS = ("max_tokens", "max_retries", "user_model", "student_system_prompt")


class _StudentBatchSettings(Settings):
    """`model_id` is a student, while `user_model` stays at the teacher's provider."""

    project: Settings

    @property
    def user(self) -> Endpoint | None:
        return self.project.user

    @property
    def secrets(self) -> list[str]:
        return list(dict.fromkeys([*super().secrets, *self.project.secrets]))


def disable_training_methods(settings: Settings) -> Settings:
    """Return `settings` with `_DISABLED_KEYS` at their defaults. No stored run depends on those."""
    return settings.model_copy(update=_get_defaults(_DISABLED_KEYS))


def build_teacher_settings(settings: Settings, state_dir: Path) -> Settings:
    """Return the settings for one attempt per task of the first teacher, in `state_dir`."""
    changes = {"temperature": settings.temperature and 0.0, "allow_low_pass_rate": True, "state_dir": state_dir}
    return disable_training_methods(settings).model_copy(update=_get_defaults(_SINGLE_ATTEMPT_KEYS) | changes)


def build_evaluation_settings(
    settings: Settings, model: str | Endpoint, state_dir: Path, is_student: bool = True
) -> Settings:
    """Return the tasks, agent and grader of `settings`, for one attempt per task of `model` in `state_dir`.

    A string names a local model. The budget applies unless no call leaves this process.
    """
    endpoint = Endpoint(model_id=model) if isinstance(model, str) else model
    prices = {"price_input": settings.student_price_input, "price_output": settings.student_price_output}
    keys = {*RolloutSettings.model_fields, *RedactionSettings.model_fields, *_STUDENT_KEYS} - {"distill"}
    if settings.user_model:
        keys |= {"requests_per_minute", "tokens_per_minute"}
    if settings.user_model or not endpoint.is_local:
        keys |= {"budget_tokens", "budget_usd"}
        if settings.budget_usd is not None and not has_prices(endpoint.model_copy(update=prices)):
            prices = {name: price or 0.0 for name, price in prices.items()}  # the user's own server
    values = build_teacher_settings(settings, state_dir).model_dump(include={*keys, "state_dir"})
    values |= endpoint.model_dump(include={"model_id", "api_base", "api_key", "request"}) | prices
    return _StudentBatchSettings(**values, is_student=is_student, project=settings)


def _get_defaults(keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: Settings.model_fields[key].default for key in keys}
