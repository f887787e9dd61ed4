"""What a provider's response says beyond the reply that smolagents makes of it."""

import copy
from collections.abc import Iterator
from typing import Any

import msgspec
from smolagents import Model

from distill_pipeline.core.messages.apis.bodies import parse_response
from distill_pipeline.core.messages.apis.usage import parse_usage


class ResponseMetadata(msgspec.Struct):
    finish_reason: str = ""
    reasoning: str = ""
    cached_tokens: int = 0


def read_response_metadata(raw: Any) -> ResponseMetadata:
    """Read a reply's `raw`: a provider's response, as an SDK object or a dict."""
    if isinstance(raw, ResponseMetadata):
        return raw
    if parsed := parse_response(_to_dict(raw)):
        return ResponseMetadata(parsed.finish_reason, parsed.messages[-1].reasoning, parsed.cached_tokens)
    return ResponseMetadata()


def instrument_stream(model: Model, response: ResponseMetadata) -> Model:
    """Return a copy of `model` that writes to `response` the fields that smolagents drops from a stream."""
    if (retryer := getattr(model, "retryer", None)) is None:
        return model

    def observe_events(*arguments: Any, **options: Any) -> Iterator[Any]:
        for event in retryer(*arguments, **options):
            fields = _to_dict(event)
            response.cached_tokens = parse_usage(fields.get("usage")).cached_tokens or response.cached_tokens
            for choice in (fields.get("choices") or [])[:1]:
                delta = choice.get("delta") or {}
                response.reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
                response.finish_reason = str(choice.get("finish_reason") or response.finish_reason)
            yield event

    instrumented = copy.copy(model)
    instrumented.retryer = observe_events
    return instrumented


def _to_dict(value: Any) -> dict[str, Any]:
    if hasattr(value, "model_dump"):
        return value.model_dump(warnings=False)
    return value if isinstance(value, dict) else {}
