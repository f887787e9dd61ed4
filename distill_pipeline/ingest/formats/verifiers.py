"""The results of the verifiers library, and other records of a `prompt` and its `completion`."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.core.text import compute_digest
from distill_pipeline.ingest.formats.chat import build_conversation
from distill_pipeline.ingest.parse_results import ParseResult, SkippedItems


def matches_record(record: dict[str, Any]) -> bool:
    return "prompt" in record and "completion" in record and "messages" not in record


def read(record: dict[str, Any], source: Source) -> Iterator[ParseResult]:
    if record.get("error") or not record["completion"]:
        yield SkippedItems("rollouts that ended in an error or without a completion")
        return
    # Replies in the prompt are examples that the task supplies.
    prompt = [message | {"weight": 0} for message in _to_messages(record["prompt"], "user")]
    messages = prompt + _to_messages(record["completion"], "assistant")
    conversation = build_conversation(record, messages, source, {"prompt", "is_truncated"})
    trajectory, metadata = conversation.trajectory, conversation.metadata
    if record.get("is_truncated"):
        next(message for message in reversed(trajectory.messages) if message.role == "assistant").is_cut_off = True
    info = decode_embedded_json(record.get("info"))
    trajectory.tools = trajectory.tools or read_schemas(
        _remove_nulls(get_first_nonempty(info, "oai_tools", "tool_defs"))
    )
    metadata.outcome = record.get("reward")
    if "example_id" in record:  # it is unique only within one evaluation, and tasks can share a prompt, as games do
        metadata.task_id = compute_digest([record["prompt"], record.get("answer")])[:16]
    yield conversation


def _to_messages(value: Any, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _remove_nulls(value: Any) -> Any:
    """Remove the null keys that an Arrow struct adds, which gives each tool the parameters of all the others."""
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_remove_nulls, value)) if isinstance(value, list) else value
