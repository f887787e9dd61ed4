"""Record a smolagents model in the user's own script."""

import logging
import uuid
from pathlib import Path

from smolagents import Model

from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.migration.records import upgrade_records
from distill_pipeline.recording.call_log import CallLog
from distill_pipeline.recording.model import RecordingModel

logger = logging.getLogger(__name__)


class Recorder:
    def __init__(self, state_dir: str | Path = ".distill") -> None:
        self._state_directory = StateDirectory(Path(state_dir).absolute())
        try:
            upgrade_records(self._state_directory, logger.info)
        except OSError as error:
            logger.warning("%s could not be prepared: %s", self._state_directory.records, error)

    def start_run(self, task_id: str) -> Run:
        """Begin one attempt at the task `task_id`."""
        return Run(self._state_directory, str(task_id), uuid.uuid4().hex[:20])


class Run(CallLog):
    """One attempt at one task."""

    def wrap(self, model: Model, purpose: str = "agent") -> RecordingModel:
        """Return a model that records each call of `model` in this run."""
        return RecordingModel(model, self, purpose)
