"""Read values from logged JSON whose shape varies between producers."""

from contextlib import suppress
from typing import Any

import msgspec

from distill_pipeline.core.text import to_strict_json


def decode_embedded_json(value: Any) -> Any:
    """Decode a `value` that a tracer encoded as JSON text once or twice. Return any other value unchanged."""
    for _ in range(2):
        if isinstance(value, str) and value.lstrip()[:1] in ("[", "{", '"'):
            with suppress(ValueError, RecursionError):
                value = _decode_json(value)
    return value


def get_first_nonempty(fields: Any, *keys: str) -> Any:
    """Return the first truthy value of `fields` under `keys`. Return None if there is none, or `fields` is no dict."""
    return next(filter(None, map(fields.get, keys)), None) if isinstance(fields, dict) else None


def _decode_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return msgspec.json.decode(to_strict_json(text.encode()))
