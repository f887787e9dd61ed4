"""The Dagster integration. Each asset calls one stage and reports its result."""

from distill_pipeline.orchestration.component import DistillPipelineComponent
from distill_pipeline.orchestration.dataset_version import DatasetVersion
from distill_pipeline.orchestration.factory import build_definitions

__all__ = ["DatasetVersion", "DistillPipelineComponent", "build_definitions"]
