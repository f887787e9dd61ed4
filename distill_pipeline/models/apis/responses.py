"""OpenAI's Responses API."""

from collections.abc import Iterator
from operator import itemgetter

from cachetools import LRUCache

from distill_pipeline.core.messages.trajectory import Message, ToolResult
from distill_pipeline.core.records import to_chat_tool_calls
from distill_pipeline.core.text import to_json
from distill_pipeline.models.apis.base import Body, ModelApi, StreamAccumulator, encode_named_events

MAX_HISTORY_BYTES = 32 << 20
_TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _ResponsesAccumulator(StreamAccumulator):
    def __init__(self) -> None:
        self._response: Body = {}
        self._items: list[Body] = []
        self._unfinished_text: list[str] = []  # the deltas of the item in progress

    def add_event(self, event: Body) -> None:
        kind = event.get("type", "")
        if kind.endswith(".delta"):
            self._unfinished_text.append(str(event.get("delta", "")))
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
            self._unfinished_text.clear()
        elif "response" in event:
            self._response |= event["response"]
            if kind in _TERMINAL_EVENTS:
                self._response["status"] = kind.removeprefix("response.")
                self.is_ending = self.is_complete = True

    def build_body(self) -> Body | None:
        output = self._response.get("output") or self._items  # some servers leave it out of the last event
        if self._unfinished_text and not self.is_complete:
            output = [*output, {"type": "message", "role": "assistant", "content": "".join(self._unfinished_text)}]
        return self._response | {"object": "response", "output": output} if output or self.is_complete else None


class ResponsesApi(ModelApi):
    name = "responses"
    path = "/responses"
    prompt_key = "input"
    max_tokens_keys = ("max_output_tokens",)

    def create_accumulator(self) -> StreamAccumulator:
        return _ResponsesAccumulator()

    def encode_stream(self, response: Body, request: Body) -> bytes:
        start: Body = response | {"status": "in_progress", "output": [], "usage": None}
        events: list[Body] = [{"type": f"response.{state}", "response": start} for state in ("created", "in_progress")]
        for index, item in enumerate(response["output"]):
            events += [event | {"output_index": index} for event in _build_item_events(item)]
        last = f"response.{response.get('status')}"
        events.append({"type": last if last in _TERMINAL_EVENTS else "response.completed", "response": response})
        return encode_named_events(event | {"sequence_number": number} for number, event in enumerate(events))

    def encode_messages(self, messages: list[Message], request: Body) -> list[Body]:
        custom_tools = {tool.get("name") for tool in request.get("tools") or () if tool.get("type") == "custom"}
        items: list[Body] = []
        call_types: dict[str, str] = {}  # by call id
        for message in messages:
            if isinstance(result := message.parts[0], ToolResult):
                call_type = call_types[result.call_id]
                items.append({"type": f"{call_type}_output", "call_id": result.call_id, "output": result.text})
            elif message.text:
                items.append({"role": message.role, "content": message.text})
            for call in message.tool_calls:
                item = {"type": "function_call", **to_chat_tool_calls([call])[0]["function"]}
                if call.name in custom_tools and isinstance(call.arguments, dict):
                    item = {"type": "custom_tool_call", "name": call.name, "input": call.arguments.get("input", "")}
                call_types[call.id] = item["type"]
                items.append(item | {"call_id": call.id})
        return items

    def encode_error_event(self, status: int, details: Body) -> bytes:
        body = self.build_error(status, details)
        # The API documents the fields at the top level, and OpenAI's SDK raises only if there is an `error` key.
        return encode_named_events([body["error"] | body | {"type": "error"}])


def _build_item_events(item: Body) -> Iterator[Body]:
    kind, item_id = item.get("type"), {"item_id": item.get("id")}
    empty: Body = {"content": []} if kind == "message" else {"arguments": ""} if kind == "function_call" else {}
    yield {"type": "response.output_item.added", "item": item | empty}
    if kind == "function_call":
        yield item_id | {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
        yield item_id | {"type": "response.function_call_arguments.done", "arguments": item["arguments"]}
    for index, part in enumerate(item["content"] if kind == "message" else ()):
        location, key = item_id | {"content_index": index}, "text" if "text" in part else "refusal"
        yield location | {"type": "response.content_part.added", "part": part | {key: ""}}
        yield location | {"type": f"response.{part['type']}.delta", "delta": part[key], "logprobs": []}
        yield location | {"type": f"response.{part['type']}.done", key: part[key], "logprobs": []}
        yield location | {"type": "response.content_part.done", "part": part}
    yield {"type": "response.output_item.done", "item": item}


class ResponseHistory:
    """The items of recent responses, for requests that give a `previous_response_id` instead of their history."""

    def __init__(self) -> None:
        self._items: LRUCache[str, tuple[list[Body], int]] = LRUCache(MAX_HISTORY_BYTES, itemgetter(1))

    def add(self, request: Body, response: Body) -> None:
        """Store the items of `response`. `request` is a result of `expand`."""
        if request.get("store") is False or request.get("previous_response_id") or not response.get("id"):
            return
        items = [*_get_input_items(request), *response["output"]]
        if (size := len(to_json(items))) <= MAX_HISTORY_BYTES:
            self._items[str(response["id"])] = items, size

    def expand(self, request: Body) -> Body:
        """Return `request` with its whole history in `input`, or unchanged if that history is unknown."""
        if not (stored := self._items.get(str(request.get("previous_response_id")))):
            return request
        return request | {"input": [*stored[0], *_get_input_items(request)], "previous_response_id": None}


def _get_input_items(request: Body) -> list[Body]:
    items = request.get("input") or []
    return [{"role": "user", "content": items}] if isinstance(items, str) else items
