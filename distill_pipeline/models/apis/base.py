"""What each API implements, and server-sent events."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from distill_pipeline.core.messages.trajectory import Message
from distill_pipeline.core.text import to_json

Body = dict[str, Any]  # a JSON object: a request, a response or a stream event

# Keys whose value is complete in the first delta that has it. Other strings are concatenated.
_ATOMIC_KEYS = frozenset({"role", "id", "type", "index", "name", "format"})
_DATA_LINE = re.compile(rb"^data: ?(.*)", re.MULTILINE)


class StreamAccumulator(ABC):
    """Rebuilds the response body from the events of one stream."""

    is_ending = False  # the latest event is part of the end of the reply
    is_complete = False

    @abstractmethod
    def add_event(self, event: Body) -> None: ...

    @abstractmethod
    def build_body(self) -> Body | None:
        """Return the response so far, or None if the model has not begun one."""

    def add_done_marker(self) -> None:
        """Handle `data: [DONE]`."""
        self.is_ending = True


class ModelApi(ABC):
    name: str
    path: str  # relative to /v1
    prompt_key: str
    # The request keys that limit the reply's length. The first one is used for the `max_tokens` setting.
    max_tokens_keys: tuple[str, ...]
    stop_key = "stop"

    @abstractmethod
    def create_accumulator(self) -> StreamAccumulator: ...

    @abstractmethod
    def encode_stream(self, response: Body, request: Body) -> bytes:
        """Encode a complete `response` as the stream that a provider would send for `request`."""

    @abstractmethod
    def encode_messages(self, messages: list[Message], request: Body) -> list[Body]:
        """Convert the text, tool calls and results of `messages` to items for the prompt of `request`."""

    def build_error(self, status: int, details: Body) -> Body:
        """Return an error body. `details` has a `message`, and may have a provider's `type`, `code` and `param`."""
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"type": kind, "param": None, "code": None} | details}

    @abstractmethod
    def encode_error_event(self, status: int, details: Body) -> bytes: ...


def encode_named_events(events: Iterable[Body]) -> bytes:
    """Encode `events`, each under the name in its `type`."""
    return b"".join([b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event)) for event in events])


class EventSplitter:
    """Splits a byte stream into server-sent events."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the bytes and the `data` of each event that `chunk` completes. A comment has empty data."""
        start = max(0, len(self._pending) - 1)
        self._pending += chunk.replace(b"\r", b"")  # JSON holds no raw carriage return
        if (end := self._pending.rfind(b"\n\n", start)) < 0:
            return
        events = bytes(self._pending[:end]).split(b"\n\n")
        del self._pending[: end + 2]
        for event in events:
            yield event + b"\n\n", b"\n".join(_DATA_LINE.findall(event))


def merge_deltas(deltas: list[Body]) -> Body:
    """Merge stream `deltas` into one object: strings are concatenated, and objects and list items are merged."""
    values: dict[str, list[Any]] = defaultdict(list)
    for delta in deltas:
        for key, value in delta.items():
            if value is not None:
                values[key].append(value)
    return {key: _merge_values(key, items) for key, items in values.items()}


def _merge_values(key: str, values: list[Any]) -> Any:
    kinds = set(map(type, values))
    if key in _ATOMIC_KEYS:
        return next(filter(None, values), values[0])
    if kinds == {str}:
        return "".join(values)
    if kinds == {dict}:
        return merge_deltas(values)
    if list not in kinds:
        return values[-1]
    # Mistral alternates between text and a list of blocks.
    items = [item for value in values for item in (value if type(value) is list else [value])]
    return _merge_items([item if type(item) is dict else {"type": "text", "text": item} for item in items if item])


def _merge_items(items: list[Body]) -> list[Body]:
    """An item continues the latest one with its `index`, unless it has another `id` or `type`."""
    groups: list[list[Body]] = []
    latest: dict[Any, list[Body]] = {}
    for item in items:
        group = latest.get(item.get("index"))
        if group is None or any(item.get(key) and group[0].get(key, item[key]) != item[key] for key in ("id", "type")):
            groups.append(group := [])
            latest[item.get("index")] = group
        group.append(item)
    return list(map(merge_deltas, groups))
