"""The index's rows for other tools' logs. They hold hashes, counts and record numbers, and no message text."""

from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest as hash64

from distill_pipeline.core import identity
from distill_pipeline.core.messages.trajectory import Image, Message, Text, ToolCall
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.linking.fingerprints import compute_fingerprint, hash_id
from distill_pipeline.ingest.parse_results import Conversation, LoggedCall, LogMetadata, normalize_ids
from distill_pipeline.ingest.store import PackWriter
from distill_pipeline.ingest.summary import Hash, TrajectorySummary, get_first_user_text, summarize_trajectory
from distill_pipeline.ingest.verdicts import get_field, get_source_label


class StoredRow(TrajectorySummary, kw_only=True, omit_defaults=True, gc=False):
    """A trajectory's summary, its record in the store, and its location in the raw file."""

    record: int = 0
    line: int = 0  # of its last reply, counted from the start of its chunk
    offset: int = 0
    size: int = 0  # in raw bytes
    run_id: str | None = None
    task_id: str | None = None
    model_id: str | None = None
    calls: int = 1  # the rows or lines that it accounts for


class ConversationRow(StoredRow, kw_only=True, omit_defaults=True, gc=False):
    status: str | None = None
    score: float | None = None
    time: float = 0
    is_sub_agent: bool = False
    family: list[Hash] = msgspec.field(default_factory=list)
    ids: list[Hash] = msgspec.field(default_factory=list)
    thread_key: Hash | None = None
    revision: str = ""
    reply_ids: list[Hash] = msgspec.field(default_factory=list)


class CallRow(msgspec.Struct, kw_only=True, gc=False):
    """A call that may be linked to a call of any other file."""

    record: int
    line: int = 0
    offset: int = 0
    size: int = 0
    fingerprint: str  # a CallFingerprint as JSON
    family: list[Hash]
    ids: list[Hash]
    task_id: str
    status: str | None
    score: float | None


def hash_name(name: str) -> int:
    """Hash an id that a person may retype in an `outcomes` table."""
    return hash_id(name.strip().casefold())


def store_conversation(conversation: Conversation, writer: PackWriter) -> ConversationRow:
    """Write `conversation`, and return a row with the fields that its messages and metadata decide."""
    trajectory, metadata, row = conversation.trajectory, conversation.metadata, ConversationRow()
    summarize_trajectory(trajectory, conversation.opening, row)
    if conversation.opening:
        trajectory.request = get_first_user_text(conversation.opening)
    row.record, row.line = writer.add_trajectory(trajectory), trajectory.origin.line
    row.task_id, row.model_id = f"{row.task_hash:016x}", metadata.model_id or None
    row.input_tokens, row.output_tokens = metadata.input_tokens, metadata.output_tokens or row.output_tokens
    row.time, row.is_sub_agent = metadata.time, conversation.is_sub_agent
    return row


def build_conversation_row(conversation: Conversation, source: Source, writer: PackWriter) -> ConversationRow:
    metadata, row = conversation.metadata, store_conversation(conversation, writer)
    if task_id := _get_task_id(metadata, source):
        row.task_id, row.first_turn_hash = task_id, None
    if conversation.thread_id:
        row.thread_key, row.revision = hash_id(conversation.thread_id), conversation.revision
    if conversation.lineage:
        row.reply_ids = _compute_reply_ids(conversation.trajectory.messages, conversation.lineage)
    if row.reply_ids:  # the id stays the same while the conversation grows
        row.run_id = f"{row.reply_ids[0]:016x}"
    else:
        hashes = row.text_hash, row.address_hash, row.reasoning_hash
        row.run_id = identity.compute_conversation_id(row.task_id or "", *hashes)
    row.status, row.score = get_source_label(metadata, source)
    row.family, row.ids = list(map(hash_name, metadata.family)), list(map(hash_name, metadata.ids))
    return row


def build_call_row(call: LoggedCall, source: Source, writer: PackWriter) -> CallRow:
    metadata = call.metadata
    status, score = get_source_label(metadata, source)
    fields: dict[str, Any] = {
        "fingerprint": msgspec.json.encode(compute_fingerprint(call, 0, {})).decode(),
        "family": list(map(hash_name, metadata.family)),
        "ids": list(map(hash_name, [*normalize_ids(call.response_id), *metadata.ids])),
        "task_id": _get_task_id(metadata, source),
    }
    call.metadata = msgspec.structs.replace(metadata, fields=None, outcome=None)  # they can hold the whole raw record
    return CallRow(record=writer.add_calls([call]), status=status, score=score, **fields)


def get_unmasked_replies(messages: list[Message]) -> list[Message]:
    return [message for message in messages if message.role == "assistant" and not message.is_masked]


def _get_task_id(metadata: LogMetadata, source: Source) -> str:
    if not source.task_id:
        return metadata.task_id
    default = () if metadata.has_fixed_fields else (None,)
    return "".join(normalize_ids(get_field(metadata.fields, source.task_id, *default)))


def _compute_reply_ids(messages: list[Message], lineage: str) -> list[int]:
    """Hash each reply with all turns before it, so that two copies of a session agree up to where they fork."""
    key, reply_ids = hash_id(lineage), []
    for message in messages:
        if message.role in ("user", "assistant"):
            texts = [
                part.text if type(part) is Text else part.id if isinstance(part, (ToolCall, Image)) else ""
                for part in message.parts
            ]
            key = hash64("".join(texts).encode(), key)
            if message.role == "assistant" and not message.is_masked:
                reply_ids.append(key)
    return reply_ids
