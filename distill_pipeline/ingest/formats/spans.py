"""The envelopes that OpenTelemetry spans come in. Their attributes are in one of three vocabularies."""

import base64
from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats import mlflow, openinference, otel_genai
from distill_pipeline.ingest.formats.attributes import Attributes, IncompleteSpanError, flatten_attributes
from distill_pipeline.ingest.formats.logged_calls import validate_call
from distill_pipeline.ingest.lines import InvalidLineError
from distill_pipeline.ingest.parse_results import (
    LoggedCall,
    LogMetadata,
    ParseResult,
    SkippedItems,
    normalize_ids,
    parse_timestamp,
)

# From the outside in: OTLP, Tempo, Jaeger, and OTLP's logs.
_ENVELOPE_KEYS = (
    *(
        "resourceSpans",
        "resource_spans",
        "batches",
        "scopeSpans",
        "scope_spans",
        "instrumentationLibrarySpans",
        "spans",
    ),
    *("resourceLogs", "scopeLogs", "logRecords"),
)
_DROPPED_COUNT_KEYS = (
    "droppedAttributesCount",
    "dropped_attributes_count",
    "droppedEventsCount",
    "dropped_events_count",
)
_SPAN_ID_KEYS = ("spanId", "span_id", "spanID", "context.span_id")


def matches_record(record: dict[str, Any]) -> bool:
    if any(isinstance(record.get(key), list) for key in ("resourceSpans", "resource_spans", "resourceLogs")):
        return True
    inner = get_first_nonempty(_get_mlflow_data(record) or record, *_ENVELOPE_KEYS)
    if isinstance(inner, list):
        return isinstance(inner[0], dict) and matches_record(inner[0])
    has_id = get_first_nonempty(record, *_SPAN_ID_KEYS) or get_first_nonempty(record.get("context"), "span_id")
    return bool(has_id) and any(key.startswith(("attributes", "tags", "span_attributes")) for key in record)


def read(record: dict[str, Any], source: Source) -> Iterator[ParseResult]:
    if data := _get_mlflow_data(record):
        fields = mlflow.get_trace_fields(record["info"])
        for result in read(data, source):
            if isinstance(result, LoggedCall):
                result.metadata.fields = result.metadata.fields | fields
                result.metadata.family += normalize_ids(get_first_nonempty(record["info"], "trace_id", "request_id"))
            yield result
        return
    if lists := [record[key] for key in _ENVELOPE_KEYS if key in record]:
        for inner in lists[0] or []:
            yield from read(inner, source) if inner.keys() - {"resource", "scope"} else ()
        return
    if not (get_first_nonempty(record, *_SPAN_ID_KEYS) or "context" in record or "attributes" in record):
        raise InvalidLineError("wrong shape: not a span")
    attributes = _get_attributes(record)
    if vocabulary := next(
        (module for module in (mlflow, openinference, otel_genai) if module.is_call(attributes)), None
    ):
        call = _build_empty_call(record, attributes)
        call.instrument = vocabulary.__name__
        status = get_first_nonempty(record.get("status"), "code", "status_code") or record.get("status_code")
        if not (has_failed := status == 2 or "ERROR" in str(status).upper() or attributes.get("error.type")):
            try:
                if any(int(record.get(key) or 0) for key in _DROPPED_COUNT_KEYS):
                    raise IncompleteSpanError
                vocabulary.fill_call(call, attributes, _get_events(record))
            except IncompleteSpanError:
                yield SkippedItems("spans that lost messages to a limit on their attributes")
                return
        yield validate_call(call, has_failed)
    for child in record.get("child_spans") or []:
        yield from read(child, source)


def _get_mlflow_data(record: dict[str, Any]) -> Any:
    """Return the envelope of spans if `record` is an MLflow trace."""
    return record["data"] if "info" in record and get_first_nonempty(record.get("data"), "spans") else None


def _get_attributes(span: dict[str, Any]) -> Attributes:
    attributes = flatten_attributes(
        decode_embedded_json(get_first_nonempty(span, "attributes", "span_attributes", "tags"))
    )
    # Phoenix's table has a column for each.
    columns = {key.removeprefix("attributes."): value for key, value in span.items() if key.startswith("attributes.")}
    return attributes | flatten_attributes(columns) if columns else attributes


def _get_events(span: dict[str, Any]) -> list[tuple[str, Attributes]]:
    events = decode_embedded_json(get_first_nonempty(span, "events", "span_events")) or []
    return [(str(get_first_nonempty(event, "name", "event_name")), _get_attributes(event)) for event in events]


def _build_empty_call(span: dict[str, Any], attributes: Attributes) -> LoggedCall:
    ids = span | (span.get("context") or {})
    trace_id = _to_hex_id(get_first_nonempty(ids, "traceId", "trace_id", "traceID", "context.trace_id"))
    span_id = _to_hex_id(get_first_nonempty(ids, *_SPAN_ID_KEYS))
    metadata = LogMetadata(
        time=parse_timestamp(
            get_first_nonempty(
                span,
                "startTimeUnixNano",
                "start_time_unix_nano",
                "start_time",
                "startTime",
                "timeUnixNano",
                "timestamp",
            )
        ),
        family=normalize_ids(trace_id, get_first_nonempty(attributes, "session.id", "gen_ai.conversation.id")),
        ids=normalize_ids(span_id),
        fields=attributes,
    )
    parent_id = _to_hex_id(get_first_nonempty(span, "parentSpanId", "parent_span_id", "parent_id"))
    return LoggedCall(metadata=metadata, trace_id=trace_id, span_id=span_id, parent_span_id=parent_id)


def _to_hex_id(value: Any) -> str:
    """Return an id in hex, as the tools show it. Protobuf's own JSON encoding writes base64."""
    text = str(value or "")
    return base64.b64decode(text).hex() if text.endswith("=") else text.removeprefix("0x").lower()
