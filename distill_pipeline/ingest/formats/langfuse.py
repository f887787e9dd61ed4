"""Langfuse: a trace with its observations, as the UI or the SDK gives it, or one observation a record."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.apis.bodies import apply_finish_reason
from distill_pipeline.core.messages.apis.chat import get_finish_reason
from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats import claude_agent_sdk
from distill_pipeline.ingest.formats.logged_calls import (
    add_options,
    add_request,
    add_response,
    add_usage,
    validate_call,
)
from distill_pipeline.ingest.formats.otel_genai import get_tool_definitions
from distill_pipeline.ingest.parse_results import (
    LoggedCall,
    LogMetadata,
    ParseResult,
    SkippedItems,
    normalize_ids,
    parse_timestamp,
)

_BLOCKS_WITHOUT_QUERY = "Claude Agent SDK generations outside their trace (export whole traces)"
_TYPES = {"GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"}


def matches_record(record: dict[str, Any]) -> bool:
    if "observations" in record:
        return isinstance(record["observations"], list) and bool(
            get_first_nonempty(record, "trace", "projectId", "htmlPath", "html_path")
            or any(map(_is_observation, record["observations"]))
        )
    return _is_observation(record)


def read(record: dict[str, Any], _: Source) -> Iterator[ParseResult]:
    trace = record.get("trace") or record
    # The UI's download has them twice, and only those at the top have their content.
    observations = record.get("observations", [record])
    scores = {score["name"]: _get_score_value(score) for score in trace.get("scores") or [] if isinstance(score, dict)}
    fields = trace | {"metadata": decode_embedded_json(trace.get("metadata")), "scores": scores} | scores
    session_id = get_first_nonempty(trace, "sessionId", "session_id")
    yield SkippedItems(
        "observations of which the export has only the id", sum(type(item) is str for item in observations)
    )
    observations = [observation for observation in observations if type(observation) is not str]
    queries = {item["id"]: item for item in observations if item.get("name") == claude_agent_sdk.QUERY_NAME}
    for observation in observations:
        if observation.get("id") in queries:
            children = [item for item in observations if _get_parent_id(item) == observation["id"]]
            metadata = _build_metadata(observation, session_id, fields)
            yield claude_agent_sdk.build_conversation(observation, children, metadata)
        elif observation.get("name") == claude_agent_sdk.BLOCK_NAME:
            yield SkippedItems(_BLOCKS_WITHOUT_QUERY, _get_parent_id(observation) not in queries)
        elif observation["type"] == "GENERATION":
            yield _read_call(observation, _build_metadata(observation, session_id, fields))


def _build_metadata(observation: dict[str, Any], session_id: Any, fields: dict[str, Any]) -> LogMetadata:
    return LogMetadata(
        model_id=str(get_first_nonempty(observation, "model", "providedModelName", "provided_model_name") or ""),
        time=parse_timestamp(get_first_nonempty(observation, "startTime", "start_time")),
        family=normalize_ids(get_first_nonempty(observation, "traceId", "trace_id"), session_id),
        ids=normalize_ids(observation.get("id")),
        fields=fields,
    )


def _read_call(observation: dict[str, Any], metadata: LogMetadata) -> ParseResult:
    call = LoggedCall(
        metadata=metadata,
        instrument="langfuse",
        trace_id=str(get_first_nonempty(observation, "traceId", "trace_id") or ""),
        span_id=str(observation.get("id") or ""),
        parent_span_id=_get_parent_id(observation),
    )
    if not (has_failed := observation.get("level") == "ERROR"):
        add_request(call, observation.get("input"))
        add_usage(call, decode_embedded_json(get_first_nonempty(observation, "usageDetails", "usage_details", "usage")))
        add_response(call, observation.get("output"))
        extra = decode_embedded_json(observation.get("metadata"))
        attributes = get_first_nonempty(extra, "attributes")
        call.tools = call.tools or read_schemas(get_tool_definitions(attributes))
        for options in (get_first_nonempty(observation, "modelParameters", "model_parameters"), extra):
            add_options(call, options)
        reasons = decode_embedded_json(get_first_nonempty(attributes, "gen_ai.response.finish_reasons"))
        apply_finish_reason(call.reply, get_finish_reason(extra) or (reasons[0] if type(reasons) is list else reasons))
    return validate_call(call, has_failed)


def _get_parent_id(observation: dict[str, Any]) -> str:
    return str(get_first_nonempty(observation, "parentObservationId", "parent_observation_id") or "")


def _is_observation(value: Any) -> bool:
    return str(get_first_nonempty(value, "type")) in _TYPES and bool(get_first_nonempty(value, "traceId", "trace_id"))


def _get_score_value(score: dict[str, Any]) -> Any:
    is_category = get_first_nonempty(score, "dataType", "data_type") == "CATEGORICAL"
    return get_first_nonempty(score, "stringValue", "string_value", "value") if is_category else score.get("value")
