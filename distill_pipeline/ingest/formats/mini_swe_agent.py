"""mini-swe-agent's `.traj.json` files. Its early versions wrote a bare list of messages, which `chat` reads."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.apis.bodies import parse_response
from distill_pipeline.core.messages.apis.json_fields import get_first_nonempty
from distill_pipeline.core.messages.apis.usage import parse_usage
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats.chat import build_conversation
from distill_pipeline.ingest.parse_results import ParseResult, normalize_ids

_PRESERVED_MESSAGE_COUNT = 2  # a compaction keeps the system prompt and the task


def matches_record(record: dict[str, Any]) -> bool:
    return str(record.get("trajectory_format")).startswith("mini-swe-agent")


def read(record: dict[str, Any], source: Source) -> Iterator[ParseResult]:
    contexts: list[list[dict[str, Any]]] = [[]]
    for message in record["messages"]:
        if get_first_nonempty(message.get("extra"), "compaction"):
            contexts.append(contexts[0][:_PRESERVED_MESSAGE_COUNT])
        if message.get("role") != "exit":
            contexts[-1].append(message)
    model = get_first_nonempty(get_first_nonempty(record.get("info"), "config"), "model")
    for index, messages in enumerate(contexts):
        if not (responses := list(filter(None, map(_get_response, messages)))) and index:
            continue
        conversation = build_conversation(record, [item for message in messages for item in _convert(message)], source)
        conversation.is_sub_agent, metadata = index > 0, conversation.metadata
        metadata.model_id = str(get_first_nonempty(model, "model_name") or "")
        metadata.task_id = "" if index else "".join(normalize_ids(record.get("instance_id")))
        metadata.family = normalize_ids(record.get("instance_id"), *(response.get("id") for response in responses[:1]))
        usages = [parse_usage(response.get("usage")) for response in responses]
        metadata.input_tokens = sum(usage.input_tokens for usage in usages)
        metadata.output_tokens = sum(usage.output_tokens for usage in usages)
        yield conversation


def _get_response(message: dict[str, Any]) -> dict[str, Any] | None:
    response = (
        message if "output" in message and "usage" in message else get_first_nonempty(message.get("extra"), "response")
    )
    return response if isinstance(response, dict) else None


def _convert(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the chat messages or Responses items of `message`, with the finish reason of its response."""
    response = _get_response(message)
    if response is message:  # the Responses API's body stands in place of the reply
        return [item | {"status": message.get("status")} for item in message["output"]]
    parsed = parse_response(response) if response and message.get("role") == "assistant" else None
    return [message | {"finish_reason": parsed.finish_reason} if parsed else message]
