"""The value of `hf_dataset`, as a downstream asset receives it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dagster as dg

from distill_pipeline.core.remote import fetch_state
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.dataset.release.manifest import find_version
from distill_pipeline.orchestration.pipeline import CorpusPipeline

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict


@dataclass(frozen=True)
class DatasetVersion:
    """An immutable version of the dataset, such as v0003, in the local directory `path`."""

    name: str
    path: Path

    def load(self, config: str | None = None, **options: Any) -> DatasetDict | Dataset:
        """Load `config`, or else the default config. `options`, such as `split`, go to `datasets.load_dataset`."""
        from datasets import load_dataset  # slow to import

        return load_dataset(str(self.path), config, **options)


class _DatasetIOManager(dg.IOManager):
    """Loads the newest version from the state. The project's own IO manager may accept only tables."""

    def __init__(self, pipeline: CorpusPipeline, run_overrides: dict[str, Any]) -> None:
        self._pipeline, self._run_overrides = pipeline, run_overrides

    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        """Store nothing: the step has already written the version."""

    def load_input(self, context: dg.InputContext) -> DatasetVersion:
        settings = self._pipeline.load_settings(self._run_overrides)
        fetch_state(settings, dg.get_dagster_logger().info)
        directory = find_version(StateDirectory(settings.state_dir), "latest")
        return DatasetVersion(directory.name, directory.absolute())


def build_dataset_io_manager(pipeline: CorpusPipeline) -> dg.IOManagerDefinition:
    return dg.IOManagerDefinition(
        lambda context: _DatasetIOManager(pipeline, getattr(context.resources, pipeline.resource_key)),
        description="Gives downstream assets the newest DatasetVersion.",
        required_resource_keys={pipeline.resource_key},
    )
