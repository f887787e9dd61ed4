"""A smolagents model that records each call of the model that it wraps."""

import json
import re
from collections.abc import Iterator
from typing import Any, Protocol

from smolagents import ChatMessage, ChatMessageStreamDelta, Model, TokenUsage, Tool
from smolagents.models import (
    ChatMessageToolCallStreamDelta,
    agglomerate_stream_deltas,
    get_tool_json_schema,
    tool_role_conversions,
)

from distill_pipeline.core import records
from distill_pipeline.core.images.collection import ImageBuffer, collect_images
from distill_pipeline.core.images.records import to_recorded_images
from distill_pipeline.core.messages.parsing import get_content_text, read_content
from distill_pipeline.core.messages.trajectory import Message
from distill_pipeline.core.records import CallRecord, RecordedMessage, to_provider_messages
from distill_pipeline.core.text import to_json
from distill_pipeline.recording.call_log import RecordFactory
from distill_pipeline.recording.response import ResponseMetadata, instrument_stream, read_response_metadata
from distill_pipeline.recording.tool_results import ToolResultCollector

_NOT_IN_REQUEST = re.compile(r"stop_sequences|tools_to_call_from|.*(key|secret|headers|credentials?|_token)")


class CallSink(Protocol):
    def record(self, build_fields: RecordFactory) -> CallRecord | None: ...


class RecordingModel(Model):
    """Wraps `model`. It forwards no attributes, so that nothing reaches the inner model or its client unrecorded."""

    _sends_images = True

    def __init__(self, model: Model, log: CallSink, purpose: str) -> None:
        self._model, kwargs = model, getattr(model, "kwargs", {})
        super().__init__(model_id=getattr(model, "model_id", None))
        self.kwargs = kwargs
        self._log = log
        self._purpose = purpose
        self._tool_results = ToolResultCollector(self)
        if hasattr(model, "generate_stream"):  # agents test for it with hasattr
            self.generate_stream = self._generate_stream

    @property
    def kwargs(self) -> dict[str, Any]:
        """Return the inner model's `kwargs`, so that a change here reaches the provider."""
        return self._model.kwargs

    @kwargs.setter
    def kwargs(self, kwargs: dict[str, Any]) -> None:
        self._model.kwargs = kwargs

    def generate(
        self,
        messages: list[ChatMessage],
        stop_sequences: list[str] | None = None,
        response_format: dict[str, str] | None = None,
        tools_to_call_from: list[Tool] | None = None,
        **kwargs: Any,
    ) -> ChatMessage:
        options = _collect_options(stop_sequences, response_format, tools_to_call_from) | kwargs
        reply = self._generate_reply(messages, options)
        # Recorded before the agent sees it: agents change replies in place.
        record = self._log.record(
            lambda: self._build_record_fields(messages, options, reply, read_response_metadata(reply.raw))
        )
        self._track_tool_calls(reply, record)
        return reply

    def _generate_reply(self, messages: list[ChatMessage], options: dict[str, Any]) -> ChatMessage:
        return self._model.generate(messages, **options)

    def _generate_stream(
        self,
        messages: list[ChatMessage],
        stop_sequences: list[str] | None = None,
        response_format: dict[str, str] | None = None,
        tools_to_call_from: list[Tool] | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatMessageStreamDelta]:
        options = _collect_options(stop_sequences, response_format, tools_to_call_from) | kwargs
        deltas, response, is_complete = [], ResponseMetadata(), False
        try:
            for delta in instrument_stream(self._model, response).generate_stream(messages, **options):
                deltas.append(delta)
                yield delta
            is_complete = True
        finally:
            if deltas or is_complete:  # an interrupted stream is billed too
                if raw := deltas and getattr(deltas[-1], "raw", None):
                    response = read_response_metadata(raw)
                response.finish_reason = response.finish_reason if is_complete else records.INTERRUPTED
                reply = agglomerate_stream_deltas(deltas)
                self._track_tool_calls(
                    reply, self._log.record(lambda: self._build_record_fields(messages, options, reply, response))
                )

    def parse_tool_calls(self, message: ChatMessage) -> ChatMessage:
        return self._model.parse_tool_calls(message)

    def _track_tool_calls(self, reply: ChatMessage, record: CallRecord | None) -> None:
        if record:
            self._tool_results.track(reply, record.call_index)

    def _to_recorded_prompt(self, messages: list[Any]) -> list[RecordedMessage]:
        roles = getattr(self._model, "custom_role_conversions", None) or tool_role_conversions
        plain = []
        for message in messages:
            fields = message if isinstance(message, dict) else vars(message)
            role = roles.get(fields["role"], fields["role"])
            plain.append((getattr(role, "value", role), get_content_text(fields.get("content"))))
        return [RecordedMessage(message.role, message.text) for message in to_provider_messages(plain)]

    def _build_request_fields(self, messages: list[ChatMessage], options: dict[str, Any]) -> dict[str, Any]:
        tools = [get_tool_json_schema(tool) for tool in options.get("tools_to_call_from", [])]
        return {
            "purpose": self._purpose,
            "stop": json.dumps(options.get("stop_sequences", [])),
            "tools": json.dumps(tools, ensure_ascii=False),
            "user_message": find_follow_up_turn(messages),
        }

    def _build_record_fields(
        self, messages: list[ChatMessage], options: dict[str, Any], reply: ChatMessage, response: ResponseMetadata
    ) -> dict[str, Any]:
        usage = reply.token_usage or TokenUsage(0, 0)
        # Not every model gives a finish reason. A reply as long as the limit was cut off.
        parameters, finish_reason = options | self.kwargs, response.finish_reason
        limit = next(filter(None, map(parameters.get, ("max_tokens", "max_completion_tokens", "max_new_tokens"))), None)
        if not finish_reason and isinstance(limit, int) and (usage.output_tokens or 0) >= limit:
            finish_reason = "length"
        tool_calls = [
            {"id": call.id, "type": "function", "function": {"name": f.name, "arguments": f.arguments}}
            for call in reply.tool_calls or []
            for f in [call.function]
        ]
        request = {name: value for name, value in parameters.items() if not _NOT_IN_REQUEST.fullmatch(name)}
        tokens = (usage.input_tokens, usage.output_tokens, response.cached_tokens)
        with collect_images(ImageBuffer() if self._sends_images else None) as buffer:
            prompt, image_fields = to_recorded_images(self._to_recorded_prompt(messages), buffer)
        return (
            self._build_request_fields(messages, options)
            | image_fields
            | {
                "model_id": str(self.model_id or ""),
                "token_usage": records.TokenUsage(*(int(count or 0) for count in tokens)),
                "finish_reason": finish_reason,
                "tool_calls": json.dumps(tool_calls, ensure_ascii=False),
                "reasoning": response.reasoning or Message("assistant", read_content(reply.content)).reasoning,
                "request": to_json(request).decode(),
                "tool_results": self._tool_results.take_json(),
                "messages": [*prompt, RecordedMessage("assistant", get_content_text(reply.content))],
            }
        )


def to_stream_delta(reply: ChatMessage) -> ChatMessageStreamDelta:
    """Convert a complete `reply` to a single stream delta."""
    calls = [
        ChatMessageToolCallStreamDelta(index, call.id, call.type, call.function)
        for index, call in enumerate(reply.tool_calls or [])
    ]
    delta = ChatMessageStreamDelta(get_content_text(reply.content), calls or None, reply.token_usage)
    delta.raw = reply.raw
    return delta


def find_follow_up_turn(messages: list[Any]) -> str:
    """Return the message that the latest `agent.run(..., reset=False)` added to `messages`, or ""."""
    for message in reversed(messages[2:]):
        fields = message if isinstance(message, dict) else vars(message)
        if fields["role"] == "user" and (text := get_content_text(fields.get("content"))).startswith("New task:\n"):
            return text
    return ""


def _collect_options(stop_sequences: Any, response_format: Any, tools: Any) -> dict[str, Any]:
    options = {"stop_sequences": stop_sequences, "response_format": response_format, "tools_to_call_from": tools}
    return {name: value for name, value in options.items() if value is not None}
