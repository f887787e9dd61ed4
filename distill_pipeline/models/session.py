"""The one path of every agent's model calls: replay a recorded call, or send it to the gateway and record it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from distill_pipeline.core.images.collection import ImageBuffer, collect_images
from distill_pipeline.core.images.records import to_recorded_images
from distill_pipeline.core.messages.apis.bodies import parse_request
from distill_pipeline.core.messages.parsing import get_content_text
from distill_pipeline.core.messages.rendering import merge_adjacent_messages
from distill_pipeline.core.messages.trajectory import ContextGap, Message, Part, Reasoning, ToolCall, ToolResult
from distill_pipeline.core.records import (
    SMOLAGENTS_API,
    CallRecord,
    RecordedMessage,
    remove_examples,
    to_chat_tool_calls,
    to_recorded_message,
)
from distill_pipeline.core.text import to_json
from distill_pipeline.errors import StateError
from distill_pipeline.models.apis import APIS, RESPONSES
from distill_pipeline.models.apis.base import Body
from distill_pipeline.models.apis.responses import ResponseHistory
from distill_pipeline.models.errors import MALFORMED_BODY_ERRORS, InvalidRequestError
from distill_pipeline.models.examples import ExampleSelector, RetrievedExample, insert_into_prompt, insert_into_request
from distill_pipeline.models.exchange import ModelRequest, ModelResponse
from distill_pipeline.recording.call_log import CallLog
from distill_pipeline.recording.prompt_matching import Prompt
from distill_pipeline.recording.student_prompts import StudentPromptBuilder

SendFunction = Callable[[ModelRequest], ModelResponse]

UNKNOWN_HISTORY = "a history that only the provider holds"
# A Responses body repeats these from its request.
_ECHOED_FIELDS: Body = {"instructions": None, "tools": []}


class RecordingError(StateError):
    """A call was paid for, and could not be appended to records.ndjson."""


@dataclass
class PreparedCall:
    request: ModelRequest
    prompt: Prompt
    fields: dict[str, Any]  # those of its record that are known before the response
    replayed: ModelResponse | None = None
    example_turns: list[RecordedMessage] = field(default_factory=list)  # the model gets them in addition to `prompt`


class GatewaySession:
    """The calls of one run. Its methods may be called from several threads."""

    def __init__(
        self,
        call_log: CallLog,
        history: ResponseHistory | None = None,
        student: StudentPromptBuilder | None = None,
        examples: Sequence[RetrievedExample] = (),
    ) -> None:
        """With `student`, the agent's prompts reach the model in the form of the `sft` rows.

        `examples` are added to the agent's prompts, unless its first call is replayed: then that call's examples are.
        """
        self.records: list[CallRecord] = []  # of the agent's calls, replayed or new, without the examples
        self.latest_prompt: list[RecordedMessage] = []  # of the agent
        self._call_log = call_log
        self._history = history or ResponseHistory()
        self._student = student
        self._examples = ExampleSelector(examples)
        self._lock = threading.Lock()

    def complete(self, request: ModelRequest, send: SendFunction, **fields: str) -> ModelResponse:
        """Return the replayed response to `request`, or else that of `send` once it is recorded with `fields`."""
        call = self.prepare(request, **fields)
        if call.replayed:
            return call.replayed
        return self.record(
            call, send(insert_into_request(request, call.example_turns) if call.example_turns else request)
        )

    def prepare(self, request: ModelRequest, **fields: str) -> PreparedCall:
        """Look for a recorded response. Raise InvalidRequestError, before any payment, if `request` is malformed."""
        with self._lock:
            if request.api == RESPONSES.name:
                request.expanded_body = self._history.expand(request.body)
            # A student's prompt has only the placeholders of its images.
            with collect_images(None if self._student and request.purpose == "agent" else ImageBuffer()) as buffer:
                prompt = _parse_prompt(request)
            messages, image_fields = to_recorded_images(prompt.messages, buffer)
            prompt = prompt._replace(messages=messages)
            stop = request.body.get(APIS[request.api].stop_key) or []
            fields |= image_fields | {"purpose": prompt.purpose, "api": prompt.api, "tools": prompt.tools}
            fields["stop"] = _to_json_text([stop] if isinstance(stop, str) else stop)
            call = PreparedCall(request, prompt, fields)
            record = self._call_log.replay(prompt) if self._call_log.earlier else None
            if request.purpose == "agent":
                self.latest_prompt = prompt.messages
                if not (request.expanded_body or {}).get("previous_response_id"):  # else its start is unknown
                    call.example_turns = self._examples.select_turns(prompt, fields["stop"], record)
            if record:
                call.replayed = self._add_record(call, record, _to_replayed_response(record))
            elif self._student and request.purpose == "agent":
                request.student_turns = self._student.build_turns(self.records, fields, prompt.messages)
            return call

    def record(self, call: PreparedCall, response: ModelResponse) -> ModelResponse:
        """Append the call to records.ndjson, and return `response`."""
        with self._lock:
            if not (record := self._call_log.record(lambda: call.fields | _build_response_fields(call, response))):
                raise RecordingError("The call could not be recorded. Is the disk of state_dir full?")
            return self._add_record(call, record, response)

    def _add_record(self, call: PreparedCall, record: CallRecord, response: ModelResponse) -> ModelResponse:
        if record.purpose == "agent":
            self.records.append(remove_examples(record))
        if call.request.expanded_body:
            self._history.add(call.request.expanded_body, response.body)
        response.call_index = record.call_index
        return response


def _parse_prompt(request: ModelRequest) -> Prompt:
    body = request.expanded_body or request.body
    if request.api == SMOLAGENTS_API:  # its history is text, which is stored as it was sent
        messages = [RecordedMessage(turn["role"], get_content_text(turn["content"])) for turn in body["messages"]]
        return Prompt(request.purpose, request.api, _to_json_text(body.get("tools", [])), messages)
    try:
        if not ((parsed := parse_request(body)) and parsed.messages):
            raise ValueError("it has no messages")
        if parsed.previous_response_id:
            parsed.messages.insert(0, Message("user", [ContextGap(UNKNOWN_HISTORY)]))
        messages = list(map(to_recorded_message, _to_turns(parsed.messages)))
        return Prompt(request.purpose, request.api, _to_json_text(parsed.tools), messages)
    except MALFORMED_BODY_ERRORS as error:
        raise InvalidRequestError(f"The request is invalid: {type(error).__name__}: {error}") from None


def _build_response_fields(call: PreparedCall, response: ModelResponse) -> dict[str, Any]:
    turns, tool_calls = [RecordedMessage("assistant", response.content)], response.tool_calls
    if response.body:  # an HTTP client's next prompt repeats that body
        *server_turns, reply = _to_turns(response.get_messages())
        turns = list(map(to_recorded_message, [*server_turns, _remove_calls_and_reasoning(reply)]))
        tool_calls = to_chat_tool_calls(reply.tool_calls)
    return {
        "model_id": response.model_id,
        "token_usage": response.token_usage,
        "cost_usd": float(response.usd or 0),
        "finish_reason": response.finish_reason,
        "tool_calls": _to_json_text(tool_calls),
        "reasoning": response.reasoning,
        "request": _to_json_text(response.sent),
        "response": _to_json_text({key: _ECHOED_FIELDS.get(key, value) for key, value in response.body.items()}),
        "messages": insert_into_prompt(call.prompt.messages, call.example_turns) + turns,
    }


def _to_turns(messages: list[Message]) -> list[Message]:
    """Give each tool result its own turn, and join the items of one Responses reply."""
    turns: list[Message] = []
    for message in messages:
        if message.role == "assistant" and turns and turns[-1].role == "assistant":
            turns[-1:] = merge_adjacent_messages([turns[-1], message])
        elif message.role == "user" and any(type(part) is ToolResult for part in message.parts):
            turns += [Message("tool", [part]) for part in message.parts if type(part) is ToolResult]
            if others := [part for part in message.parts if type(part) is not ToolResult]:
                turns.append(Message("user", others))
        else:
            turns.append(message)
    return turns


def _remove_calls_and_reasoning(reply: Message) -> Message:
    """Return `reply` without the parts that a record holds in its top-level keys."""
    parts: list[Part] = [part for part in reply.parts if not isinstance(part, (ToolCall, Reasoning))]
    return Message("assistant", parts, reply.is_masked)


def _to_replayed_response(record: CallRecord) -> ModelResponse:
    return ModelResponse(
        content=record.messages[-1].content,
        tool_calls=msgspec.json.decode(record.tool_calls),
        finish_reason=record.finish_reason,
        body=msgspec.json.decode(record.response),
        input_tokens=record.token_usage.input_tokens,
        output_tokens=record.token_usage.output_tokens,
    )


def _to_json_text(value: Any) -> str:
    return to_json(value).decode()
