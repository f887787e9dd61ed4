"""Bring a state directory to the current format. Each step is atomic and repeatable, so a kill loses nothing."""

from distill_pipeline.core.storage import LogFunction, StateDirectory
from distill_pipeline.migration.memory import upgrade_memory
from distill_pipeline.migration.records import upgrade_records


def migrate(state: StateDirectory, log: LogFunction = print) -> None:
    """Call it under the store's lock, before the records or the memory are read."""
    upgrade_records(state, log)
    upgrade_memory(state)
