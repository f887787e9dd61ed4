"""OpenAI's and Anthropic's Batch files. Requests and results are two files, joined by `custom_id`."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.apis.json_fields import get_first_nonempty
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats.logged_calls import NOT_CHAT, add_request, add_response, validate_call
from distill_pipeline.ingest.parse_results import LoggedCall, LogMetadata, ParseResult, SkippedItems


def matches_record(record: dict[str, Any]) -> bool:
    return "custom_id" in record and any(
        isinstance(record.get(key), dict) for key in ("body", "params", "response", "result", "error")
    )


def read(record: dict[str, Any], _: Source) -> Iterator[ParseResult]:
    if "embeddings" in str(record.get("url")):
        yield SkippedItems(NOT_CHAT)
        return
    custom_id = str(record["custom_id"])
    call = LoggedCall(metadata=LogMetadata(ids=[custom_id], fields=record), pair_id=custom_id)
    result = get_first_nonempty(record, "response", "result") or {}
    has_failed = record.get("error") or result.get("type", "succeeded") != "succeeded"
    has_failed = has_failed or (result.get("status_code") or 200) >= 400
    if request := get_first_nonempty(record, "body", "params", "request"):
        add_request(call, request)
    if result and not has_failed:
        add_response(call, get_first_nonempty(result, "body", "message") or result)
    yield validate_call(call, has_failed)
