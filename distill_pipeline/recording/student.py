"""Send a student model its prompts in the form of its training rows.

smolagents sends a model its past turns in other words than the `sft` rows have, leaves failed calls out, and parses
one call from a reply at most. This model makes each prompt with the code that makes the rows.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from smolagents import ChatMessage, ChatMessageStreamDelta, MessageRole, Model

from distill_pipeline.core.messages.parsing import get_content_text, read_reply
from distill_pipeline.core.records import CallRecord
from distill_pipeline.recording.call_log import RecordFactory
from distill_pipeline.recording.model import CallSink, RecordingModel, to_stream_delta
from distill_pipeline.recording.response import read_response_metadata
from distill_pipeline.recording.student_prompts import StudentPromptBuilder, build_student_record
from distill_pipeline.recording.text_tool_calls import extract_tool_calls

MAX_HISTORY_CALLS = 1000


class StudentModel(RecordingModel):
    """Wrap it around a model that was trained on `sft`. Agents that run at the same time each need their own.

    `system_prompt` is the `student_system_prompt` that it was trained with, if any.
    """

    _sends_images = False  # the `sft` form of a prompt has only their placeholders

    def __init__(self, model: Model, log: CallSink | None = None, *, system_prompt: str | None = None) -> None:
        self._prompt_builder = StudentPromptBuilder(system_prompt)
        self._history = _CallHistory(log)
        super().__init__(model, self._history, "agent")

    def _generate_stream(
        self, messages: list[ChatMessage], *args: Any, **kwargs: Any
    ) -> Iterator[ChatMessageStreamDelta]:
        yield to_stream_delta(self.generate(messages, *args, **kwargs))  # calls can be read only from a whole reply

    def _generate_reply(self, messages: list[ChatMessage], options: dict[str, Any]) -> ChatMessage:
        fields = self._build_request_fields(messages, options) | {"tool_results": self._tool_results.peek_json()}
        turns = self._prompt_builder.build_turns(self._history.records, fields, self._to_recorded_prompt(messages))
        prompt = [ChatMessage(MessageRole(turn["role"]), [{"type": "text", "text": turn["content"]}]) for turn in turns]
        without_tools = {name: value for name, value in options.items() if name != "tools_to_call_from"}
        reply = super()._generate_reply(prompt, without_tools)
        return _parse_text_reply(reply, has_tools="tools_to_call_from" in options)


class _CallHistory:
    """Keeps recent calls in memory, and forwards each to `log` if there is one."""

    def __init__(self, log: CallSink | None) -> None:
        self.records: deque[CallRecord] = deque(maxlen=MAX_HISTORY_CALLS)
        self._log = log

    def record(self, build_fields: RecordFactory) -> CallRecord | None:
        fields = build_fields()
        record = (self._log and self._log.record(lambda: fields)) or build_student_record(self.records, fields)
        self.records.append(record)
        return record


def _parse_text_reply(reply: ChatMessage, has_tools: bool) -> ChatMessage:
    """Move the reasoning and the tool calls, which a student writes as text, to their own fields of `reply`."""
    message, metadata = read_reply({"content": get_content_text(reply.content)}), read_response_metadata(reply.raw)
    text, calls = extract_tool_calls(message.text) if has_tools else (message.text, [])
    metadata.reasoning = metadata.reasoning or message.reasoning
    return ChatMessage(MessageRole.ASSISTANT, text or None, calls or reply.tool_calls, metadata, reply.token_usage)
