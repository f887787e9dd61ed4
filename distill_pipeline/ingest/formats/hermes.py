"""Hermes Agent's session exports: one session per record, with the rows of its message table."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.apis.usage import sum_token_counts
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats.chat import build_conversation
from distill_pipeline.ingest.parse_results import REWOUND, ParseResult, SkippedItems, normalize_ids, parse_timestamp


def matches_record(record: dict[str, Any]) -> bool:
    return {"messages", "system_prompt", "started_at", "message_count"} <= record.keys()


def read(record: dict[str, Any], source: Source) -> Iterator[ParseResult]:
    messages = []
    for message in record["messages"]:
        if message.get("active") == 0:  # a rewind deactivates rows
            yield SkippedItems(REWOUND, message["role"] == "assistant")
        elif message.get("role") != "session_meta":
            # `api_content` is the text that was sent, where it differs from the displayed one.
            messages.append(
                message | {"content": message.get("api_content") or message.get("content"), "api_content": None}
            )
    conversation = build_conversation(record, messages, source)
    metadata = conversation.metadata
    metadata.time = parse_timestamp(record["started_at"])
    metadata.family = normalize_ids(record.get("id"), record.get("parent_session_id"))
    metadata.input_tokens = sum_token_counts(
        *map(record.get, ("input_tokens", "cache_read_tokens", "cache_write_tokens"))
    )
    metadata.output_tokens = sum_token_counts(record.get("output_tokens"))
    yield conversation
