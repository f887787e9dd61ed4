"""A span's attributes: dotted keys with plain values, however the exporter wrote them."""

from collections import defaultdict
from typing import Any

from distill_pipeline.core.messages.apis.bodies import read_messages
from distill_pipeline.core.messages.parsing import MAX_NESTING
from distill_pipeline.core.messages.trajectory import ContextGap, Message
from distill_pipeline.ingest.lines import InvalidLineError

Attributes = dict[str, Any]

# Their values are whole messages or schemas, not more attributes.
_WHOLE_VALUES = (
    ".input.messages",
    ".output.messages",
    ".system_instructions",
    ".definitions",
    ".value",
    ".arguments",
    "json_schema",
    "_parameters",
    ".spanInputs",
    ".spanOutputs",
    ".chat.tools",
    ".tokenUsage",
)


def flatten_attributes(raw: Any) -> Attributes:
    if isinstance(raw, list):
        return {entry["key"]: _unwrap_value(entry.get("value")) for entry in raw}
    flat: Attributes = {}
    for key, value in (raw or {}).items():
        _flatten(key, value, flat)
    return flat


def read_output_messages(messages: list[dict[str, Any]], choice_count: Any) -> list[Message]:
    """Return the reply among a span's output `messages`, which are several choices or the items of one reply."""
    has_choices = int(choice_count or 1) > 1 or sum(bool(message.get("finish_reason")) for message in messages) > 1
    reply = read_messages([message | {"role": "assistant"} for message in (messages[:1] if has_choices else messages)])
    if (
        len(messages) > 1
        and not has_choices
        and sum(message.role == "assistant" and bool(message.text) for message in reply) > 1
    ):
        reply[0].parts.append(ContextGap("several output messages that may be separate choices"))
    return reply


def unflatten_list(attributes: Attributes, prefix: str) -> list[Attributes]:
    """Return the list that was flattened to `prefix.0.name`, `prefix.1.name` and so on."""
    items: dict[int, Attributes] = defaultdict(dict)
    start, skipped = f"{prefix}.", len(prefix) + 1
    for key in attributes:
        if key.startswith(start):
            index, _, rest = key[skipped:].partition(".")
            if index.isdecimal():
                items[int(index)][rest] = attributes[key]
    # An SDK keeps 128 attributes of a span by default, and drops the oldest.
    if items and max(items) >= len(items):
        raise IncompleteSpanError
    return [items[index] for index in range(len(items))]


class IncompleteSpanError(Exception):
    """The exporter dropped or truncated some attributes of a span."""


def _flatten(key: str, value: Any, flat: Attributes) -> None:
    is_nested = isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict))
    if not is_nested or key.endswith(_WHOLE_VALUES) or key in ("content", "message"):
        if value is not None:
            flat[key] = value
    elif key.count(".") > MAX_NESTING:
        raise InvalidLineError("nested too deeply")
    else:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _flatten(f"{key}.{name}", item, flat)


def _unwrap_value(value: Any) -> Any:
    """Return the value inside the object with which OTLP names its type."""
    if not isinstance(value, dict):
        return value
    if "stringValue" in value:
        return value["stringValue"]
    for kind, inner in value.items():
        if kind.startswith("array"):
            return list(map(_unwrap_value, inner.get("values") or []))
        if kind.startswith("kvlist"):
            return flatten_attributes(inner.get("values") or [])
        return int(inner) if kind.startswith("int") else inner
    return None
