"""The smolagents model that an agent holds in its worker process."""

from collections.abc import Iterator
from typing import Any

from smolagents import ChatMessage, ChatMessageStreamDelta, MessageRole, Model, TokenUsage

from distill_pipeline.core.messages.parsing import get_content_text
from distill_pipeline.core.settings.teachers import RESERVED_FIELDS
from distill_pipeline.models.exchange import ModelRequest
from distill_pipeline.models.session import GatewaySession, RecordingError, SendFunction
from distill_pipeline.recording.model import find_follow_up_turn, to_stream_delta
from distill_pipeline.recording.tool_results import ToolResultCollector


class RecordingFailed(BaseException):
    """Ends the attempt. It is no Exception, whose text smolagents would send to the model or return as the answer."""


class SupervisedModel(Model):
    """Sends each call through `session`, which passes it to `send` unless it is replayed."""

    supports_stop_parameter = True  # smolagents guesses from the name; the gateway finds out

    def __init__(self, model_id: str, purpose: str, session: GatewaySession, send: SendFunction) -> None:
        super().__init__(model_id=model_id)
        self._purpose = purpose
        self._session = session
        self._send = send
        self._tool_results = ToolResultCollector(self)

    def generate(
        self, messages: list[ChatMessage], stop_sequences: list[str] | None = None, **kwargs: Any
    ) -> ChatMessage:
        request = ModelRequest(self._purpose, self._build_body(messages, stop_sequences, kwargs))
        fields = {"tool_results": self._tool_results.take_json(), "user_message": find_follow_up_turn(messages)}
        try:
            response = self._session.complete(request, self._send, **fields)
        except RecordingError as error:
            raise RecordingFailed(str(error)) from None
        # The agent gets no reasoning, so it neither runs code from it nor sends it back as history.
        usage = TokenUsage(response.input_tokens, response.output_tokens)
        reply = ChatMessage(MessageRole.ASSISTANT, response.content or None, response.tool_calls or None, None, usage)
        self._tool_results.track(reply, response.call_index)
        return reply

    def generate_stream(self, messages: list[ChatMessage], **kwargs: Any) -> Iterator[ChatMessageStreamDelta]:
        # Nobody watches a batch, and only a whole reply can be retried.
        yield to_stream_delta(self.generate(messages, **kwargs))

    def _build_body(
        self, messages: list[ChatMessage], stop: list[str] | None, kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        if unusable := [name for name in (*RESERVED_FIELDS, "extra_headers", "api_key") if name in self.kwargs]:
            raise ValueError(f"model.kwargs cannot set '{unusable[0]}'. Keys and headers go in the settings.")
        # smolagents can join neighbours only when their content is a list of parts.
        converted = [_to_parts_message(message) for message in messages]
        body = self._prepare_completion_kwargs(converted, stop, convert_images_to_image_urls=True, **kwargs)
        for message in body["messages"]:
            message["role"] = MessageRole(message["role"]).value
            if all(part["type"] == "text" for part in message["content"]):
                message["content"] = get_content_text(message["content"])  # plain text is what every server takes
        extra = body.pop("extra_body", None) or {}  # how the OpenAI client takes fields that it does not know
        ignored = () if body.get("tools") else ("tool_choice", "parallel_tool_calls")
        return {key: value for key, value in (body | extra).items() if value not in (None, []) and key not in ignored}


def _to_parts_message(message: ChatMessage | dict[str, Any]) -> ChatMessage:
    fields = message if isinstance(message, dict) else vars(message)
    content = fields.get("content")
    parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    return ChatMessage(MessageRole(fields["role"]), parts)
