"""Two ways to answer an agent's model calls from their records."""

from typing import Literal

from msgspec.structs import replace

from distill_pipeline.core.messages.parsing import is_complete_finish_reason
from distill_pipeline.core.outcomes import Outcome
from distill_pipeline.core.records import SMOLAGENTS_API, CallRecord, get_timestamp
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.models.judge import parse_score
from distill_pipeline.recording.call_log import CallLog
from distill_pipeline.recording.prompt_matching import Prompt

# "all_calls" continues in the recorded order after a prompt that differs, as when a tool returns the time.
ReplayExtent = Literal["first_prompt", "matching_calls", "all_calls"]
_CONVERSATION_PURPOSES = ("agent", "user")


class ResumedRun(CallLog):
    """Replays each recorded call whose prompt occurs again, the run's own or a borrowed one. The rest are requested."""

    def __init__(
        self, state: StateDirectory, outcome: Outcome, recorded: list[CallRecord], borrowed: list[CallRecord]
    ) -> None:
        first_index = max((record.call_index + 1 for record in recorded), default=0)
        names = {"run_id": outcome.run_id, "task_id": outcome.task_id, "pmc_id": outcome.pmc_id}
        usable = (
            record
            for record in borrowed
            if record.purpose in _CONVERSATION_PURPOSES and is_complete_finish_reason(record.finish_reason)
        )
        self._borrowed = [replace(each, call_index=index, **names) for index, each in enumerate(usable, first_index)]
        super().__init__(state, outcome.task_id, outcome.run_id, recorded + self._borrowed, outcome.is_sample)
        # A reply that made the run fail is requested again.
        self.earlier = list(filter(_is_usable, self.earlier))
        self.has_cut_off_reply = False
        self._is_recorded = outcome.is_recorded

    def discard_borrowed(self) -> None:
        self.earlier = [record for record in self.earlier if record not in self._borrowed]

    def replay(self, prompt: Prompt) -> CallRecord | None:
        record = super().replay(prompt)
        if record in self._borrowed:
            try:
                self._append(replace(record, timestamp=get_timestamp(), cost_usd=0.0))
            except OSError:
                self.unrecorded_calls += 1
        if record and record.purpose == "agent" and record.api == SMOLAGENTS_API:
            self.has_cut_off_reply |= not is_complete_finish_reason(record.finish_reason)
        return record

    def _store_images(self, images: dict[str, bytes]) -> None:
        if self._is_recorded:
            super()._store_images(images)

    def _append(self, record: CallRecord) -> None:
        if self._is_recorded:
            super()._append(record)


class ReplayedRun(CallLog):
    """Replays a finished attempt, and notes in `matches` whether each prompt is the recorded one."""

    def __init__(
        self, state: StateDirectory, outcome: Outcome, recorded: list[CallRecord], extent: ReplayExtent
    ) -> None:
        super().__init__(state, outcome.task_id, outcome.run_id, recorded, outcome.is_sample)
        by_index = {record.call_index: record for record in recorded if record.purpose in _CONVERSATION_PURPOSES}
        self.earlier = [by_index[index] for index in outcome.get_attempt().calls or by_index if index in by_index]
        self.matches: list[bool] = []
        self._extent = extent

    def replay(self, prompt: Prompt) -> CallRecord | None:
        record = super().replay(prompt)
        self.matches.append(record is not None)
        if self._extent == "first_prompt":
            return None
        if (
            record is None
            and self._extent == "all_calls"
            and (self.earlier[0].purpose, self.earlier[0].api) == prompt[:2]
        ):
            return self.earlier.pop(0)
        return record


def _is_usable(record: CallRecord) -> bool:
    reply = record.messages[-1].content
    if record.purpose == "judge":
        return parse_score(reply) is not None
    # Only for smolagents does an empty reply end the attempt.
    return record.api != SMOLAGENTS_API or bool(reply.strip()) or record.tool_calls != "[]"
