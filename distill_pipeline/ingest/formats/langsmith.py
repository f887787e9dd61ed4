"""LangSmith's runs: as they are exported, or as the SDK sends them, in a `post` and a `patch` with one id."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.messages.apis.langchain import to_chat_message
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats.logged_calls import (
    add_options,
    add_request,
    add_response,
    add_usage,
    validate_call,
)
from distill_pipeline.ingest.parse_results import LoggedCall, LogMetadata, ParseResult, normalize_ids, parse_timestamp

_REPLY_KEYS = ("generations", "choices", "candidates", "role", "object")


def matches_record(record: dict[str, Any]) -> bool:
    is_batch = isinstance(record.get("post"), list) and any(
        "run_type" in run for run in record["post"] if isinstance(run, dict)
    )
    return is_batch or ("id" in record and ("run_type" in record or "dotted_order" in record))


def read(record: dict[str, Any], _: Source) -> Iterator[ParseResult]:
    runs = [record] if "id" in record else [*record["post"], *record.get("patch", [])]
    for run in runs:
        yield from _read_calls(run, {})


def _read_calls(run: dict[str, Any], scores: dict[str, Any]) -> Iterator[ParseResult]:
    feedback = decode_embedded_json(run.get("feedback_stats")) or {}
    scores = scores | {
        name: get_first_nonempty(stats, "avg") or (0 if stats.get("avg") == 0 else None)
        for name, stats in feedback.items()
    }
    outputs = decode_embedded_json(run.get("outputs"))
    # A patch does not say what kind of run it ends.
    if run.get("run_type") == "llm" or ("run_type" not in run and get_first_nonempty(outputs, *_REPLY_KEYS)):
        yield _read_call(run, outputs, scores)
    for child in run.get("child_runs") or []:
        yield from _read_calls(child, scores)


def _read_call(run: dict[str, Any], outputs: Any, scores: dict[str, Any]) -> ParseResult:
    extra = decode_embedded_json(run.get("extra")) or {}
    run_metadata, trace_id = extra.get("metadata") or {}, str(run.get("trace_id") or "")
    metadata = LogMetadata(
        model_id=str(run_metadata.get("ls_model_name") or ""),
        time=parse_timestamp(run.get("start_time")),
        # The run's own session_id is its project's.
        family=normalize_ids(trace_id, get_first_nonempty(run_metadata, "thread_id", "session_id", "conversation_id")),
        ids=normalize_ids(run["id"], run.get("reference_example_id")),
        fields=run | {"metadata": run_metadata, "scores": scores} | scores,
    )
    call = LoggedCall(
        metadata=metadata,
        instrument="langsmith",
        trace_id=trace_id,
        span_id=str(run["id"]),
        parent_span_id=str(run.get("parent_run_id") or ""),
    )
    if not run.get("error"):
        add_request(call, run.get("inputs") or {})
        add_options(call, extra.get("invocation_params"))
        add_usage(call, run)
        add_response(call, outputs)
        _add_generation_metadata(call, outputs)
    if run.get("operation") or not (run.get("end_time") and run.get("inputs")):
        call.pair_id = "" if call.prompt and call.reply else str(run["id"])
    return validate_call(call, run.get("error"))


def _add_generation_metadata(call: LoggedCall, outputs: Any) -> None:
    match outputs:
        case {"generations": [[{"message": dict(raw)}, *_], *_]}:
            message = to_chat_message(raw)
            add_usage(call, message.get("usage_metadata"))
            model_id = get_first_nonempty(message.get("response_metadata"), "model_name", "model")
            call.metadata.model_id = str(model_id or call.metadata.model_id)
