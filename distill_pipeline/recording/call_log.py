"""The calls of one run: append new ones to records.ndjson, and replay recorded ones."""

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from distill_pipeline.core.images.records import IMAGES_KEY
from distill_pipeline.core.images.store import ImageStore
from distill_pipeline.core.outcomes import FAILED, MAPPED, SKIPPED, Outcome
from distill_pipeline.core.records import CallRecord, get_pmc_id, remove_examples
from distill_pipeline.core.storage import StateDirectory, append_line
from distill_pipeline.core.text import to_json
from distill_pipeline.recording.prompt_matching import Prompt, has_same_prompt

logger = logging.getLogger(__name__)

# Builds a record's fields, and the bytes of its images under IMAGES_KEY. Any exception counts as an unrecorded call.
RecordFactory = Callable[[], dict[str, Any]]


class CallLog:
    """The gateway and `Recorder` both write through this class. It never raises: it counts failures."""

    def __init__(
        self,
        state: StateDirectory,
        task_id: str,
        run_id: str,
        earlier: Sequence[CallRecord] = (),
        is_sample: bool = False,
    ) -> None:
        self.task_id = task_id
        self.run_id = run_id
        self.call_indexes: list[int] = []
        self.unrecorded_calls = 0
        self.earlier = list(earlier)  # calls that were paid for before this run was interrupted
        self._state_directory = state
        self._is_sample = is_sample
        self._counter = itertools.count(max((record.call_index + 1 for record in earlier), default=0))

    def replay(self, prompt: Prompt) -> CallRecord | None:
        """Return the recorded call with this `prompt` and any retrieved examples, or None. Each is returned once."""
        for record in self.earlier:
            if has_same_prompt(remove_examples(record), prompt):
                self.earlier.remove(record)
                self.call_indexes.append(record.call_index)
                return record
        return None

    def record(self, build_fields: RecordFactory) -> CallRecord | None:
        """Append the record that `build_fields` describes. Return it, or None if it could not be written."""
        # Taken even if the write fails, so that the gap shows that a line is missing.
        call_index = self._take_call_index()
        try:
            fields = build_fields()
            self._store_images(fields.pop(IMAGES_KEY, {}))
            record = CallRecord(
                run_id=self.run_id,
                task_id=self.task_id,
                pmc_id=get_pmc_id(self.task_id),
                call_index=call_index,
                is_sample=self._is_sample,
                **fields,
            )
            self._append(record)
        except Exception as error:
            self.unrecorded_calls += 1
            logger.warning("A call of task %s could not be recorded: %s", self.task_id, error)
            return None
        self.call_indexes.append(call_index)
        return record

    def finish(self, passed: bool, score: float | None = None, reason: str = "") -> bool:
        """Append the outcome, and return whether it was written. A run without one is never published."""
        outcome = Outcome(
            run_id=self.run_id,
            task_id=self.task_id,
            pmc_id=get_pmc_id(self.task_id),
            run_status=FAILED if self.unrecorded_calls else MAPPED if passed else SKIPPED,
            reason=reason,
            score=None if score is None else float(score),
            call_indexes=self.call_indexes,
            unrecorded_calls=self.unrecorded_calls,
        )
        try:
            append_line(self._state_directory.outcomes, to_json(outcome))
        except OSError as error:
            logger.warning("The outcome of task %s could not be recorded: %s", self.task_id, error)
            return False
        return True

    def _store_images(self, images: dict[str, bytes]) -> None:
        for image_id, data in images.items():
            ImageStore(self._state_directory).add_recorded(image_id, data)

    def _append(self, record: CallRecord) -> None:
        append_line(self._state_directory.records, to_json(record))

    def _take_call_index(self) -> int:
        return next(self._counter)
