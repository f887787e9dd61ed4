"""One line of a records file, and its conversion to a LoggedCall."""

import json
from functools import lru_cache
from typing import Any

import msgspec

from distill_pipeline.core.images.collection import active_collector
from distill_pipeline.core.images.records import get_recorded_image_ids
from distill_pipeline.core.images.references import to_references
from distill_pipeline.core.messages.apis.chat import read_tools
from distill_pipeline.core.messages.parsing import check_nesting, get_content_text, is_complete_finish_reason
from distill_pipeline.core.messages.trajectory import MEDIA_PLACEHOLDER, Message, Text
from distill_pipeline.core.records import PROVIDER_ROLES, SMOLAGENTS_API, RecordedToolResult, to_message, to_reply
from distill_pipeline.ingest import smolagents
from distill_pipeline.ingest.formats.records.reprs import decode_prompt_content
from distill_pipeline.ingest.lines import InvalidLineError
from distill_pipeline.ingest.parse_results import CallPosition, LoggedCall, LogMetadata, parse_timestamp

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | PROVIDER_ROLES
_NO_EXTRA = msgspec.Raw(b"")
_MAX_TOKENS = 1 << 40
_decode_json = msgspec.json.Decoder().decode
_decode_results = msgspec.json.Decoder(list[RecordedToolResult]).decode
_read_tools = lru_cache(maxsize=64)(read_tools)


class RawMessage(msgspec.Struct, gc=False):
    role: str
    content: msgspec.Raw = msgspec.Raw(b"null")
    extra: msgspec.Raw = _NO_EXTRA


class RawUsage(msgspec.Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None


class RecordLine(msgspec.Struct, gc=False):
    """The keys of our lines and of Tablassert's. The defaults are what holds for Tablassert."""

    record_type: str | None = None
    format_version: int = 0
    messages: list[RawMessage] = []
    purpose: str | None = None
    call_index: int | None = None
    run_id: str | None = None
    task_id: str | None = None
    pmc_id: str | None = None
    timestamp: str | None = None
    model_id: str | None = None
    api: str = SMOLAGENTS_API
    token_usage: RawUsage | None = None
    cost_usd: float = 0.0
    finish_reason: str | None = None
    is_sample: bool = False
    stop: str = '["</code>"]'
    tools: str = "[]"
    tool_calls: Any = "[]"  # Tablassert's outcome lines use this key for an object
    reasoning: str = ""
    tool_results: str = "[]"
    user_message: str = ""


def to_prompt_message(raw: RawMessage, record: RecordLine) -> Message:
    if (role := _ROLES.get(raw.role) or _ROLES.get(raw.role.strip().lower())) is None:
        raise InvalidLineError(f"wrong shape: unknown role {raw.role[:40]!r}")
    if not record.format_version:
        return Message(role, [Text(decode_prompt_content(raw.content))])  # type: ignore[arg-type]
    text = get_content_text(_decode_json(raw.content))
    if len(raw.extra) > 2 and MEDIA_PLACEHOLDER in text and (collector := active_collector.get()):
        text = to_references(text, map(collector.add_recorded, get_recorded_image_ids(_decode_extra(raw))))
    if record.api == SMOLAGENTS_API and role != "tool":  # its past replies stay the text that was sent
        return Message(role, [Text(text)])  # type: ignore[arg-type]
    return to_message(role, text, _decode_extra(raw))


def to_logged_call(record: RecordLine, prompt: list[Message]) -> LoggedCall:
    """Convert `record`, whose messages before the reply are `prompt`."""
    task_id, is_ours, index = record.task_id or record.pmc_id, record.format_version > 0, record.call_index
    if record.purpose is None or index is None or not 0 <= index < 1 << 62:
        raise InvalidLineError("wrong shape: a record needs a 'purpose' and a 'call_index'")
    is_smolagents, is_unassigned = record.api == SMOLAGENTS_API, is_ours and not record.run_id
    if not task_id and (is_ours or record.purpose == "agent") and not (is_unassigned and not is_smolagents):
        raise InvalidLineError("wrong shape: no task id or run id")
    closing_tag, is_plan = _parse_stop(record.stop)
    metadata = LogMetadata(model_id=record.model_id or "")
    if usage := record.token_usage:
        input_tokens, output_tokens = usage.input_tokens or 0, usage.output_tokens or 0
        metadata.input_tokens = input_tokens if 0 < input_tokens < _MAX_TOKENS else 0
        metadata.output_tokens = output_tokens if 0 < output_tokens < _MAX_TOKENS else 0
    call = LoggedCall(metadata=metadata, prompt=prompt, reply=[reply := _to_reply(record)])
    if record.tools != "[]":
        call.tools = _read_tools(record.tools)
    if closing_tag and is_smolagents and record.purpose == "agent":
        smolagents.close_reply(reply, closing_tag)
    if is_unassigned:  # a client of the gateway that named no run
        metadata.time = parse_timestamp(record.timestamp)
        return call
    call.is_sequential = is_smolagents and not is_plan
    call.user_message = record.user_message
    call.position = CallPosition(
        record.purpose,
        record.run_id or None,
        task_id,
        index,
        record.timestamp,
        is_ours,
        record.is_sample,
        is_plan,
        record.cost_usd,
        None if record.tool_results == "[]" else _decode_results(record.tool_results),
    )
    return call


def _to_reply(record: RecordLine) -> Message:
    raw = record.messages[-1]
    if raw.role != "assistant" and raw.role.strip().lower() != "assistant":
        raise InvalidLineError("wrong shape: the last message must be the assistant's reply")
    text, extra = _decode_json(raw.content), raw.extra is not _NO_EXTRA and _decode_extra(raw)
    if type(text) is not str:
        text = get_content_text(text)
    if text == "None" and not record.format_version:  # Tablassert's spelling of null
        text = ""
    if extra or record.reasoning or record.tool_calls != "[]" or "think>" in text:
        reply = to_reply(text, extra or "", record.reasoning, record.tool_calls, record.finish_reason)
        check_nesting([call.arguments for call in reply.tool_calls])
        return reply
    is_cut_off = record.finish_reason not in (None, "stop") and not is_complete_finish_reason(record.finish_reason)
    return Message("assistant", [Text(text)] if text else [], False, False, is_cut_off)


def _decode_extra(raw: RawMessage) -> str:
    return _decode_json(raw.extra) or "" if len(raw.extra) > 2 else ""


@lru_cache(maxsize=16)
def _parse_stop(stop: str) -> tuple[str, bool]:
    """Return the closing code tag among the stop sequences, and whether they are those of a plan."""
    return next((tag for tag in json.loads(stop) if tag.startswith("</")), ""), smolagents.PLAN_END in stop
