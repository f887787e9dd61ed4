"""A whole episode in the items of the Responses API, as NeMo Gym writes it, or as a plain list."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.apis.json_fields import get_first_nonempty
from distill_pipeline.core.messages.apis.responses import is_item
from distill_pipeline.core.messages.steps import normalize_messages
from distill_pipeline.core.messages.trajectory import Trajectory
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats.logged_calls import add_flat_request, add_request, add_response, validate_call
from distill_pipeline.ingest.parse_results import (
    Conversation,
    LoggedCall,
    LogMetadata,
    ParseResult,
    SkippedItems,
    normalize_ids,
)

_ITEM_KEYS = ("input", "items", "messages")


def matches_record(record: dict[str, Any]) -> bool:
    items = get_first_nonempty(record, *_ITEM_KEYS)
    is_list_of_items = isinstance(items, list) and any(map(is_item, items))
    return "responses_create_params" in record or (is_list_of_items and "response" not in record)


def read(record: dict[str, Any], _: Source) -> Iterator[ParseResult]:
    call = LoggedCall(metadata=LogMetadata(fields=record, outcome=record.get("reward")))
    if request := record.get("responses_create_params"):
        add_request(call, request)
        add_response(call, record.get("response"))
        if isinstance(
            skipped := validate_call(call, get_first_nonempty(record.get("response"), "error")), SkippedItems
        ):
            yield skipped
            return
        for message in call.prompt or []:  # turns that the task supplies
            message.is_masked = message.role == "assistant"
    else:
        add_flat_request(call, record | {"messages": get_first_nonempty(record, *_ITEM_KEYS)})
        add_response(call, {"output": output} if type(output := record.get("output")) is list and output else None)
    call.metadata.ids = normalize_ids(record.get("id"), call.response_id)
    messages = normalize_messages([*(call.prompt or []), *(call.reply or [])])
    yield Conversation(Trajectory(messages=messages, tools=call.tools), call.metadata)
