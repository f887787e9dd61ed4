"""One conversation per record: a list of messages, or an object that holds one."""

import json
from collections.abc import Iterator, Set
from functools import lru_cache
from typing import Any

import msgspec
from stringzilla import contains

from distill_pipeline.core.messages.apis.chat import MASK_KEYS, get_finish_reason
from distill_pipeline.core.messages.apis.json_fields import get_first_nonempty
from distill_pipeline.core.messages.apis.responses import get_item_tools
from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.core.messages.gaps import find_context_beside
from distill_pipeline.core.messages.parsing import is_complete_finish_reason
from distill_pipeline.core.messages.targets import find_first_gap
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats.image_column import IMAGE_COLUMNS, insert_images
from distill_pipeline.ingest.lines import InvalidLineError
from distill_pipeline.ingest.messages import read_conversation
from distill_pipeline.ingest.parse_results import Conversation, LogMetadata, ParseResult, normalize_ids
from distill_pipeline.ingest.verdicts import get_field

MESSAGE_FIELDS = ("messages", "conversations", "conversation", "traj", "trajectory", "intermediate_steps")
_SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "system_instruction")
_TOOL_FIELDS = ("tools", "functions", "tool_defs", "oai_tools")
_ID_FIELDS = ("id", "run_id", "trace_id", "session_id", "conversation_id", "custom_id", "instance_id")
_decode = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_tools = lru_cache(maxsize=16)(_decode)


def matches_record(record: dict[str, Any]) -> bool:
    return any(key.strip().lower() in MESSAGE_FIELDS for key in record)


def decode(line: bytes) -> Any:
    """Decode `line`. Its tools can be most of it and are the same on most lines, so they are decoded once."""
    if not (line.startswith(b"{") and contains(line, b'"tools"')):
        return _decode(line)
    fields = _decode_fields(line)
    return {key: _decode_tools(bytes(raw)) if key == "tools" else _decode(raw) for key, raw in fields.items()}


def read(row: Any, source: Source) -> Iterator[ParseResult]:
    yield build_conversation(row, _get_messages(row, source), source)


def build_conversation(row: Any, messages: list[Any], source: Source, parsed: Set[str] = frozenset()) -> Conversation:
    """Build the conversation of chat `messages` and the fields of `row`, except those that the caller `parsed`."""
    fields = {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    for key in fields.keys() & MASK_KEYS:  # a mask can also be a list beside the messages
        if isinstance(mask := fields[key], list) and len(mask) == len(messages):
            messages = [message | {key: value} for message, value in zip(messages, mask, strict=True)]
    first_role = str(get_first_nonempty(messages[0], "role", "from")).lower() if messages else ""
    system = get_first_nonempty(fields, *_SYSTEM_FIELDS)
    has_own_system = first_role == "system" and (system != fields.get("system") or system in messages[0].values())
    preamble = [{"role": "system", "content": system}] if system and not has_own_system else []
    known = {*parsed, *(_SYSTEM_FIELDS if preamble else ()), source.messages, source.outcome, source.expected}
    for name in IMAGE_COLUMNS:
        if fields.get(name) and (with_images := insert_images(messages, fields[name])):
            messages, known = with_images, known | {name}
    if part := find_context_beside(fields, known, messages):
        preamble.append({"role": "system", "content": [part]})
    tools = get_first_nonempty(fields, *_TOOL_FIELDS) or get_item_tools(messages)
    trajectory = read_conversation(messages, read_schemas(tools), preamble)

    if not (
        last_reply := next((message for message in reversed(trajectory.messages) if message.role == "assistant"), None)
    ):
        raise InvalidLineError(f"wrong shape: {find_first_gap(trajectory.messages)[1] or 'no assistant turn'}")
    last_reply.is_cut_off |= not is_complete_finish_reason(get_finish_reason(fields))
    if source.outcome and source.expected:
        trajectory.answer, trajectory.expected = (
            "".join(normalize_ids(get_field(row, name))) for name in (source.outcome, source.expected)
        )
    model_id = fields.get("model_id") or fields.get("model")
    metadata = LogMetadata(
        model_id=model_id if type(model_id) is str else "",
        ids=normalize_ids(*map(fields.get, _ID_FIELDS)),
        task_id="".join(normalize_ids(fields.get("task_id"))),
        fields=row,
        has_fixed_fields=True,
    )
    return Conversation(trajectory, metadata)


def _get_messages(row: Any, source: Source) -> list[Any]:
    if isinstance(row, list):
        return row
    if source.messages:
        messages = get_field(row, source.messages)
    else:
        fields = {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
        if (messages := get_first_nonempty(fields, *MESSAGE_FIELDS)) is None:
            raise InvalidLineError("wrong shape: no field holds messages; name it with the source's `messages` setting")
    messages = json.loads(messages) if isinstance(messages, str) else messages
    if not isinstance(messages, list):
        raise InvalidLineError("wrong shape: the messages are not a list")
    return messages
