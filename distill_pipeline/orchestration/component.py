"""The pipeline as a Dagster component, for projects that `dg` manages."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import dagster as dg

from distill_pipeline.core.starter import write_starter_files
from distill_pipeline.orchestration.factory import build_definitions


class _StarterScaffolder(dg.Scaffolder):
    def scaffold(self, request: dg.ScaffoldRequest) -> None:
        """Write defs.yaml, and the starter project's settings, tasks and agent to the project root."""
        write_starter_files(request.project_root or Path(), print, includes_dagster_files=False)
        key_prefix = (request.target_path.parent if request.append else request.target_path).name.replace("-", "_")
        # The `distill-pipeline` command finds .distill without an option.
        dg.scaffold_component(request, {"key_prefix": key_prefix, "settings": {"state_dir": ".distill"}})


@dg.scaffold_with(_StarterScaffolder)
@dataclasses.dataclass
class DistillPipelineComponent(dg.Component, dg.Resolvable):
    """Record an agent's runs on a teacher model, and publish them as a versioned training dataset.

    `settings` takes any key of distill.toml, and overrides that file. The other attributes are the arguments of
    `build_definitions`.
    """

    key_prefix: str
    settings_file: str | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    tasks_asset: str | None = None
    deps: list[str] = dataclasses.field(default_factory=list)
    automation_condition: Annotated[dg.AutomationCondition | None, dg.Resolver.default(model_field_type=str | None)] = (
        None
    )
    pool: str | None = None

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return build_definitions(
            self.key_prefix,
            self.settings_file,
            tasks_asset=self.tasks_asset,
            deps=self.deps,
            automation_condition=self.automation_condition,
            pool=self.pool,
            **self.settings,
        )
