"""Inspect's evaluation logs. A sample's model events say what each model saw, sub-agents and compactions included."""

import re
from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.apis.bodies import apply_finish_reason, read_messages
from distill_pipeline.core.messages.apis.json_fields import get_first_nonempty
from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.core.messages.failures import is_failed_result
from distill_pipeline.core.messages.steps import normalize_messages
from distill_pipeline.core.messages.trajectory import Message, Trajectory
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats.logged_calls import add_usage, validate_call
from distill_pipeline.ingest.linking import build_conversations
from distill_pipeline.ingest.parse_results import (
    Conversation,
    LoggedCall,
    LogMetadata,
    ParseResult,
    SkippedItems,
    normalize_ids,
    parse_timestamp,
)

_GRADES = {"C": 1, "P": 0.5, "I": 0, "N": 0}  # correct, partly correct, incorrect, no answer
_ATTACHMENT = re.compile(r"attachment://(\w+)")

Sample = dict[str, Any]


def matches_record(record: dict[str, Any]) -> bool:
    is_sample = {"epoch", "target", "messages", "output"} <= record.keys()
    return is_sample or bool(get_first_nonempty(get_first_nonempty(record.get("header") or record, "eval"), "task"))


def read(record: dict[str, Any], _: Source) -> Iterator[ParseResult]:
    evaluation = (record.get("header") or record).get("eval") or {}
    for sample in [record] if "epoch" in record else record.get("samples") or []:
        if sample.get("error") or sample.get("invalidation"):
            yield SkippedItems("samples that ended in an error or were invalidated")
        else:
            yield from _read_sample(sample, evaluation)


def _read_sample(sample: Sample, evaluation: dict[str, Any]) -> Iterator[ParseResult]:
    attachments = sample.get("attachments") or {}
    # Newer logs keep each message once, and an event names ranges of them.
    pool = [
        _read_messages([raw], attachments) for raw in get_first_nonempty(sample.get("events_data"), "messages") or []
    ]
    events = [_read_call(event, pool, attachments) for event in _get_solver_events(sample.get("events") or [])]
    results: list[ParseResult] = [item for item in events if isinstance(item, SkippedItems)]
    results += build_conversations([item for item in events if isinstance(item, LoggedCall)])
    final = sample.get("messages") or []
    if not results:  # the events were left out of the log
        metadata = LogMetadata(model_id=str(get_first_nonempty(sample.get("output"), "model") or ""))
        results = [Conversation(Trajectory(messages=normalize_messages(_read_messages(final, attachments))), metadata)]
    conversations = sorted(
        (item for item in results if isinstance(item, Conversation)), key=lambda item: item.metadata.time
    )
    scores = {name: _to_number(score.get("value")) for name, score in (sample.get("scores") or {}).items()}
    name = evaluation.get("task")
    for index, conversation in enumerate(conversations):
        metadata = conversation.metadata
        metadata.family = normalize_ids(
            sample.get("uuid") or f"{evaluation.get('run_id')} {name} {sample['id']} {sample['epoch']}"
        )
        metadata.ids = normalize_ids(sample["id"])
        metadata.task_id = (
            "" if index else "/".join(normalize_ids(name, sample["id"]))
        )  # epochs are attempts at one task
        metadata.fields, metadata.outcome = sample | {"scores": scores} | scores, _get_unanimous_score(scores)
        conversation.is_sub_agent = index > 0
        if not index:
            target, answers = (
                sample.get("target") or "",
                (item.get("answer") for item in (sample.get("scores") or {}).values()),
            )
            conversation.trajectory.expected = (
                " or ".join(map(str, target)) if isinstance(target, list) else str(target)
            )
            conversation.trajectory.answer = str(next(filter(None, answers), ""))
        _mark_last_step(conversation.trajectory.messages, final)
    yield from results


def _get_solver_events(events: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the model events before those of the scorers, which come last."""
    for event in events:
        if (
            event["event"] in ("span_begin", "step")
            and event.get("type") in ("scorers", "scorer")
            and not event.get("parent_id")
        ):
            return
        if event["event"] == "model" and event.get("role") != "grader":
            yield event
        yield from _get_solver_events(event.get("events") or [])  # older logs nest a tool's events in its own


def _read_call(event: dict[str, Any], pool: list[list[Message]], attachments: dict[str, str]) -> ParseResult:
    if event.get("origin") not in (None, "agent"):
        return SkippedItems("calls by a simulated user, an approver or another model that is not the agent")
    output = event.get("output") or {}
    metadata = LogMetadata(
        model_id=str(output.get("model") or event["model"]), time=parse_timestamp(event.get("timestamp"))
    )
    call = LoggedCall(metadata=metadata, trace_id="sample")
    if choices := output.get("choices"):
        refs = event.get("input_refs") or []
        call.prompt = [item for start, end in refs for turns in pool[start:end] for item in turns]
        call.prompt = call.prompt or _read_messages(event["input"], attachments)
        call.reply = _read_messages([choices[0]["message"]], attachments)
        keys = ("name", "description", "parameters")
        tools = [{key: tool.get(key) for key in keys} for tool in event.get("tools") or []]
        call.tools = read_schemas(_resolve_attachments(tools, attachments))
        call.response_id = str(choices[0]["message"].get("id") or "")
        apply_finish_reason(
            call.reply, None if choices[0].get("stop_reason") == "unknown" else choices[0].get("stop_reason")
        )
        add_usage(call, output.get("usage"))
    return validate_call(call, event.get("error") or output.get("error"))


def _read_messages(raw_messages: list[dict[str, Any]], attachments: dict[str, str]) -> list[Message]:
    return read_messages([_to_chat_message(message) for message in _resolve_attachments(raw_messages, attachments)])


def _to_chat_message(message: dict[str, Any]) -> dict[str, Any]:
    content, error = message.get("content"), message.get("error")
    if isinstance(content, list):
        content = [block for raw in content for block in _convert_block(raw)]
    return message | {
        "error": None,
        "content": f"Error: {error['message']}" if error else content,  # as Inspect sends it to most providers
        "is_error": True if error else None,
        "tool_call_id": message.get("tool_call_id") if message.get("role") == "tool" else None,
        "tool_calls": [
            {"id": call["id"], "name": call["function"], "arguments": call.get("parse_error") or call["arguments"]}
            for call in message.get("tool_calls") or []
        ],
    }


def _convert_block(block: dict[str, Any]) -> list[dict[str, Any]]:
    if block["type"] == "reasoning":
        return [
            {"type": "reasoning", "text": (block.get("summary") if block.get("redacted") else block["reasoning"]) or ""}
        ]
    if block["type"] == "tool_use":  # one that the provider ran
        result = {"content": block.get("error") or block["result"], "is_error": bool(block.get("error"))}
        return [block | {"type": "mcp_tool_use"}, result | {"type": "mcp_tool_result", "tool_use_id": block["id"]}]
    return [block]


def _resolve_attachments(value: Any, attachments: dict[str, str]) -> Any:
    if type(value) is str:
        return attachments[link[1]] if (link := _ATTACHMENT.fullmatch(value)) else value
    if type(value) is dict:
        return {key: _resolve_attachments(item, attachments) for key, item in value.items()}
    return [_resolve_attachments(item, attachments) for item in value] if type(value) is list else value


def _mark_last_step(messages: list[Message], final: list[dict[str, Any]]) -> None:
    """Mark the last reply as failed by its results, which only the sample's `final` messages hold."""
    failed = {
        message.get("tool_call_id")
        for message in final
        if message.get("error") or (type(message.get("content")) is str and is_failed_result(message["content"]))
    }
    if messages and any(call.id in failed for call in messages[-1].tool_calls):
        messages[-1].has_failed = True


def _to_number(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_number(item) for name, item in value.items()}
    return _GRADES.get(value, value) if isinstance(value, str) else value


def _get_unanimous_score(scores: dict[str, Any]) -> Any:
    """Return the value that all `scores` share, or None: only the user knows which of several counts."""
    values = [item for value in scores.values() for item in (value.values() if isinstance(value, dict) else [value])]
    return values[0] if values and all(value == values[0] for value in values) else None
