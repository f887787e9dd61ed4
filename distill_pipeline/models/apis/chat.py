"""OpenAI's Chat Completions API."""

from distill_pipeline.core.messages.trajectory import Message, ToolResult
from distill_pipeline.core.records import to_chat_tool_calls
from distill_pipeline.core.text import to_json
from distill_pipeline.models.apis.base import Body, ModelApi, StreamAccumulator, merge_deltas


class _ChatAccumulator(StreamAccumulator):
    """Keeps the first choice only."""

    def __init__(self) -> None:
        self._fields: Body = {}
        self._usage: Body | None = None
        self._choice: Body = {}
        self._deltas: list[Body] = []

    def add_event(self, event: Body) -> None:
        self._fields |= event
        self._usage = event.get("usage") or self._usage
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                self._deltas.append(choice.get("delta") or {})
                if choice.get("finish_reason"):
                    self._choice = choice
                    self.is_ending = self.is_complete = True

    def add_done_marker(self) -> None:
        self.is_ending = self.is_complete = True

    def build_body(self) -> Body | None:
        if not self._deltas:
            return None
        message: Body = {"role": "assistant", "content": None} | merge_deltas(self._deltas)
        for call in message.get("tool_calls", ()):
            call.pop("index", None)
        choice = {"index": 0, "finish_reason": None} | self._choice | {"message": message}
        choice.pop("delta", None)
        return self._fields | {"object": "chat.completion", "choices": [choice], "usage": self._usage}


class ChatApi(ModelApi):
    name = "chat"
    path = "/chat/completions"
    prompt_key = "messages"
    max_tokens_keys = ("max_tokens", "max_completion_tokens")

    def create_accumulator(self) -> StreamAccumulator:
        return _ChatAccumulator()

    def encode_stream(self, response: Body, request: Body) -> bytes:
        fields = response | {"object": "chat.completion.chunk", "usage": None}
        chunks = []
        for index, choice in enumerate(response["choices"]):
            delta = dict(choice["message"])
            if calls := delta.get("tool_calls"):
                delta["tool_calls"] = [call | {"index": position} for position, call in enumerate(calls)]
            end: Body = {"index": index, "delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}
            chunks += [fields | {"choices": [part]} for part in (end | {"delta": delta, "finish_reason": None}, end)]
        if requests_usage(request):
            chunks.append(fields | {"choices": [], "usage": response.get("usage")})
        return b"".join([b"data: %b\n\n" % data for data in (*map(to_json, chunks), b"[DONE]")])

    def encode_messages(self, messages: list[Message], request: Body) -> list[Body]:
        items: list[Body] = []
        for message in messages:
            item: Body = {"role": message.role, "content": message.text}
            if calls := message.tool_calls:
                item |= {"content": message.text or None, "tool_calls": to_chat_tool_calls(calls)}
            elif isinstance(result := message.parts[0], ToolResult):
                item["tool_call_id"] = result.call_id
            items.append(item)
        return items

    def encode_error_event(self, status: int, details: Body) -> bytes:
        return b"data: %b\n\n" % to_json(self.build_error(status, details))


def requests_usage(request: Body) -> bool:
    """Return whether `request` asks for a last chunk that has the usage and no choices."""
    options = request.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))
