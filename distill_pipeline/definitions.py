"""The code location: `dagster asset materialize --select '*' -m distill_pipeline.definitions`."""

from distill_pipeline.orchestration import build_definitions
from distill_pipeline.orchestration.run_overhead import reduce_run_overhead

reduce_run_overhead()
defs = build_definitions()
