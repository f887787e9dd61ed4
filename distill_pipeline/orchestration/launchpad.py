"""The settings as a Dagster resource, so that the Launchpad can override each for one run."""

from typing import Any, get_args, get_origin

import dagster as dg

from distill_pipeline.core.settings import Settings
from distill_pipeline.core.settings.teachers import SECRET_KEYS, RequestFields

# Dagster stores the run config, so it takes no secret. The other keys determine the definitions, not one run.
EXCLUDED_KEYS = (*SECRET_KEYS, "schedule_cron", "schedule_timezone", "ray_address")
# The keys that a single run most often overrides.
PREFILLED_KEYS = ("task_ids", "budget_usd", "budget_tokens", "retry_skipped", "rerun", "regrade", "allow_shrink")


def build_settings_resource(settings: Settings) -> dg.ResourceDefinition:
    """Build a resource whose value holds the keys that the run config changes. None resets a key to its default."""
    prefilled = settings.pick(*PREFILLED_KEYS)
    if prefilled.pop("task_ids") == []:  # configured ids are not shown, since an id may be an e-mail address
        prefilled["task_ids"] = None
    defaults: dict[str, dict[str, Any]] = {key: {"default_value": value} for key, value in prefilled.items()}
    schema = {
        key: dg.Field(
            dg.Noneable(_get_config_type(field.annotation)),
            is_required=False,
            description=field.description,
            **defaults.get(key, {}),
        )
        for key, field in Settings.model_fields.items()
        if key not in EXCLUDED_KEYS
    }

    def get_run_overrides(context: dg.InitResourceContext) -> dict[str, Any]:
        # An unchanged prefilled value must not override a settings file that was edited after it was loaded.
        return {key: value for key, value in context.resource_config.items() if (key, value) not in prefilled.items()}

    description = "Overrides distill.toml and the DISTILL_* variables for one run. null resets a key to its default."
    return dg.ResourceDefinition(get_run_overrides, schema, description)


def _get_config_type(annotation: Any) -> Any:
    if get_origin(annotation) is list:
        return dg.Any  # a list, or one comma-separated string
    if get_origin(annotation) is dict or RequestFields in get_args(annotation):
        return dg.Permissive()
    member_types = {annotation, *get_args(annotation)}
    return next((scalar_type for scalar_type in (bool, int, float) if scalar_type in member_types), str)
