"""Build a student model's prompts with the code that builds its training rows."""

from collections.abc import Sequence
from typing import Any

from distill_pipeline.core.messages.failures import STEP_ERROR
from distill_pipeline.core.messages.rendering import Turn, replace_system_turn, to_turns
from distill_pipeline.core.messages.trajectory import Trajectory
from distill_pipeline.core.records import CallRecord, RecordedMessage, TokenUsage
from distill_pipeline.core.text import to_json
from distill_pipeline.ingest.formats.records.decoder import RecordDecoder
from distill_pipeline.ingest.fragments import build_run_trajectory
from distill_pipeline.ingest.smolagents import PLAN_END


class StudentPromptBuilder:
    def __init__(self, system_prompt: str | None) -> None:
        """`system_prompt` is the `student_system_prompt` that the model was trained with, if any."""
        self._system_prompt = system_prompt

    def build_turns(
        self, records: Sequence[CallRecord], fields: dict[str, Any], prompt: list[RecordedMessage]
    ) -> list[Turn]:
        """Return the turns that a row has in place of `prompt`.

        `records` are the earlier calls, and `fields` are those of this call's record that are known.
        """
        reply_fields = {"model_id": "", "token_usage": TokenUsage(), "finish_reason": "", "tool_calls": "[]"}
        messages = [*prompt, RecordedMessage("assistant", "?")]
        pending = build_student_record(records, fields | reply_fields | {"messages": messages})
        run = _build_conversation([*_find_preceding_calls(records, pending), pending])
        turns = to_turns(run.messages, run.tools)[:-1]
        return replace_system_turn(turns, self._system_prompt) if self._system_prompt else turns


def build_student_record(records: Sequence[CallRecord], fields: dict[str, Any]) -> CallRecord:
    """Return the record with `fields` that follows `records` in their run."""
    run_id, task_id = (records[-1].run_id, records[-1].task_id) if records else ("student", "student")
    call_index = max((record.call_index + 1 for record in records), default=0)
    return CallRecord(run_id=run_id, task_id=task_id, pmc_id="", is_sample=False, call_index=call_index, **fields)


def _find_preceding_calls(records: Sequence[CallRecord], pending: CallRecord) -> list[CallRecord]:
    """Return the calls of the same agent on the same task as `pending`, since it last began that task."""
    preceding: list[CallRecord] = []
    for record in reversed(records):
        if _is_first_call(preceding[-1] if preceding else pending):
            break
        if PLAN_END not in record.stop and pending.messages[1].content.startswith(record.messages[1].content):
            preceding.append(record)
    return preceding[::-1]


def _build_conversation(records: list[CallRecord]) -> Trajectory:
    """Return the conversation that ends with the last of `records`, as the dataset would hold it."""
    calls: list[Any] = list(map(RecordDecoder(), map(to_json, records)))
    calls[-1].line = 1
    return next(run for run in build_run_trajectory(calls).conversations if run.origin.line)


def _is_first_call(record: CallRecord) -> bool:
    prompt = record.messages[:-1]
    return not any(message.role == "assistant" or STEP_ERROR in message.content for message in prompt)
