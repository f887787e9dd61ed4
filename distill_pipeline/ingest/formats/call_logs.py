"""One call a record: LiteLLM's logs, and any pair of a request and its response."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats.logged_calls import (
    NOT_CHAT,
    add_flat_request,
    add_request,
    add_response,
    add_usage,
    validate_call,
)
from distill_pipeline.ingest.lines import InvalidLineError
from distill_pipeline.ingest.parse_results import (
    LoggedCall,
    LogMetadata,
    ParseResult,
    SkippedItems,
    normalize_ids,
    parse_timestamp,
)

_REQUEST_KEYS = ("request", "request_body", "requestBody", "proxy_server_request")
_RESPONSE_KEYS = ("response", "response_body", "responseBody", "response_obj", "completion")
_TIME_KEYS = ("startTime", "start_time", "timestamp", "created_at", "time")
_CHAT_CALL_TYPES = (
    "completion",
    "responses",
    "messages",
    "generate_content",
    "generate_content_stream",
    "pass_through_endpoint",
)


def matches_record(record: dict[str, Any]) -> bool:
    if "call_type" in record and "startTime" in record:
        return True
    response = _get_body(get_first_nonempty(record, *_RESPONSE_KEYS))
    is_response = isinstance(response, dict) and bool({"choices", "output", "candidates", "role"} & response.keys())
    request = _get_body(get_first_nonempty(record, *_REQUEST_KEYS))
    return bool(
        get_first_nonempty(request, "messages", "input", "contents")
        or (is_response and get_first_nonempty(record, "messages", "input"))
    )


def read(record: dict[str, Any], _: Source) -> Iterator[ParseResult]:
    if not record.keys() & {*_REQUEST_KEYS, "messages", "input", "call_type"}:
        raise InvalidLineError("wrong shape: no field holds a request")
    envelope = decode_embedded_json(get_first_nonempty(record, *_RESPONSE_KEYS))
    response = _get_body(envelope)
    is_embedding = get_first_nonempty(response, "object") == "list" or get_first_nonempty(response, "data") is not None
    if is_embedding or not str(record.get("call_type") or "completion").endswith(_CHAT_CALL_TYPES):
        yield SkippedItems(NOT_CHAT)
        return
    metadata = LogMetadata(
        time=parse_timestamp(get_first_nonempty(record, *_TIME_KEYS)),
        family=normalize_ids(*map(record.get, ("session_id", "conversation_id", "trace_id"))),
        ids=normalize_ids(*map(record.get, ("id", "request_id", "litellm_call_id", "run_id"))),
        fields=record,
    )
    call = LoggedCall(
        metadata=metadata,
        instrument="litellm" if "call_type" in record else "proxy",
        trace_id=str(record.get("trace_id") or ""),
    )
    code = get_first_nonempty(envelope, "status_code") or record.get("status_code")
    has_failed = record.get("status") == "failure" or (type(code) is int and code >= 400)
    if not (
        has_failed := has_failed
        or get_first_nonempty(record, "error", "error_str")
        or get_first_nonempty(response, "error")
    ):
        options = decode_embedded_json(get_first_nonempty(record, "model_parameters", "optional_params", "kwargs"))
        if request := _get_body(get_first_nonempty(record, *_REQUEST_KEYS)):
            add_request(call, request)
        else:
            add_flat_request(call, (options or {}) | record)
        add_usage(call, record)
        add_response(call, response)
    yield validate_call(call, has_failed)


def _get_body(value: Any) -> Any:
    """Return the body in `value`, which a proxy logs beside the URL and the headers."""
    value = decode_embedded_json(value)
    return decode_embedded_json(get_first_nonempty(value, "body", "json") or value)
