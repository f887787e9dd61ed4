"""Anthropic's Messages API."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from distill_pipeline.core.messages.trajectory import Message, ToolResult
from distill_pipeline.core.text import to_json
from distill_pipeline.models.apis.base import Body, ModelApi, StreamAccumulator, encode_named_events, merge_deltas

_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class _AnthropicAccumulator(StreamAccumulator):
    def __init__(self) -> None:
        self._message: Body | None = None
        self._blocks: dict[int, list[Body]] = {}  # by index: the block's start, then its deltas

    def add_event(self, event: Body) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            self._blocks[event["index"]].append(event["delta"])
        elif kind == "content_block_start":
            self._blocks[event["index"]] = [event["content_block"]]
        elif kind == "message_start":
            self._message = event["message"]
        elif kind == "message_delta" and self._message is not None:
            usage = {key: count for key, count in (event.get("usage") or {}).items() if count is not None}
            self._message |= event["delta"] | {"usage": (self._message.get("usage") or {}) | usage}
            self.is_ending = True
        elif kind == "message_stop":
            self.is_ending = self.is_complete = True

    def build_body(self) -> Body | None:
        if self._message is None:
            return None
        return self._message | {"content": list(map(_build_block, self._blocks.values()))}


def _build_block(parts: list[Body]) -> Body:
    block = parts[0] | merge_deltas([part for part in parts if "citation" not in part])
    if citations := [part["citation"] for part in parts if "citation" in part]:
        block["citations"] = citations
    if arguments := block.pop("partial_json", ""):
        block["input"] = arguments
        with suppress(msgspec.DecodeError):  # the reply was cut off inside them
            block["input"] = msgspec.json.decode(arguments)
    return block


class AnthropicApi(ModelApi):
    name = "anthropic"
    path = "/messages"
    prompt_key = "messages"
    max_tokens_keys = ("max_tokens",)
    stop_key = "stop_sequences"

    def create_accumulator(self) -> StreamAccumulator:
        return _AnthropicAccumulator()

    def encode_stream(self, response: Body, request: Body) -> bytes:
        stop = {key: response.get(key) for key in ("stop_reason", "stop_sequence")}
        return encode_named_events(
            [
                {"type": "message_start", "message": response | dict.fromkeys(stop) | {"content": []}},
                *(
                    event | {"index": index}
                    for index, block in enumerate(response["content"])
                    for event in _build_block_events(block)
                ),
                {"type": "message_delta", "delta": stop, "usage": response.get("usage") or {"output_tokens": 0}},
                {"type": "message_stop"},
            ]
        )

    def encode_messages(self, messages: list[Message], request: Body) -> list[Body]:
        items: list[Body] = []
        for message in messages:
            role = "assistant" if message.role == "assistant" else "user"
            if not items or items[-1]["role"] != role:  # the results of parallel calls share one turn
                items.append({"role": role, "content": []})
            items[-1]["content"] += _encode_blocks(message)
        return items

    def build_error(self, status: int, details: Body) -> Body:
        kind = _ERROR_TYPES.get(status) or ("api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": details["message"]}}

    def encode_error_event(self, status: int, details: Body) -> bytes:
        return encode_named_events([self.build_error(status, details)])


def _encode_blocks(message: Message) -> Iterator[Body]:
    if isinstance(result := message.parts[0], ToolResult):
        yield {"type": "tool_result", "tool_use_id": result.call_id, "content": result.text}
    elif message.text.strip():  # the API rejects a blank block
        yield {"type": "text", "text": message.text}
    for call in message.tool_calls:
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _build_block_events(block: Body) -> Iterator[Body]:
    keys = [key for key in ("text", "thinking", "signature") if isinstance(block.get(key), str)]
    start, deltas = block | dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]
    if "input" in block:
        start["input"] = {}
        deltas.append({"type": "input_json_delta", "partial_json": to_json(block["input"]).decode()})
    yield {"type": "content_block_start", "content_block": start}
    yield from ({"type": "content_block_delta", "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop"}
