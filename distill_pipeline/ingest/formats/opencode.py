"""The output of `opencode export`: messages with typed parts. A tool part holds both a call and its result."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.images.collection import read_media
from distill_pipeline.core.messages.apis.json_fields import get_first_nonempty
from distill_pipeline.core.messages.apis.usage import sum_token_counts
from distill_pipeline.core.messages.failures import has_failed_status
from distill_pipeline.core.messages.gaps import build_gap, build_gap_message, find_unknown_field
from distill_pipeline.core.messages.parsing import (
    is_complete_finish_reason,
    read_content,
    read_tool_call,
    read_tool_result,
)
from distill_pipeline.core.messages.steps import normalize_messages
from distill_pipeline.core.messages.trajectory import ContextGap, Message, Reasoning, Trajectory
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.parse_results import (
    FAILED_CALLS,
    REWOUND,
    Conversation,
    LogMetadata,
    ParseResult,
    SkippedItems,
    normalize_ids,
    parse_timestamp,
)

_IGNORED_PARTS = ("step-start", "step-finish", "snapshot", "patch", "retry", "agent")
_INLINED_MIME_TYPES = ("text/plain", "application/x-directory")  # a text part holds the content of these files
_MESSAGE_FIELDS = frozenset({"info", "parts"})
_INFO_FIELDS = frozenset({"summary", "path", "error", "structured", "agent", "mode"})
_STATE_FIELDS = frozenset({"input", "output", "error", "title", "raw", "attachments"})
_PART_FIELDS = frozenset({"text", "state", "files", "filename", "source", "url", "error", "name", "prompt"})


def matches_record(record: dict[str, Any]) -> bool:
    return "info" in record and record["messages"][0].keys() >= _MESSAGE_FIELDS


def read(record: dict[str, Any], _: Source) -> Iterator[ParseResult]:
    session, entries = record["info"], record["messages"]
    if reverted_id := get_first_nonempty(session.get("revert"), "messageID"):
        end = next((index for index, entry in enumerate(entries) if entry["info"]["id"] == reverted_id), len(entries))
        yield SkippedItems(REWOUND, sum(entry["info"]["role"] == "assistant" for entry in entries[end:]))
        entries = entries[:end]
    messages: list[Message] = []
    replies: list[dict[str, Any]] = []
    for entry in entries:
        if not (info := entry.get("info")):
            messages.append(build_gap_message(build_gap("item type", entry.get("type"))))
        elif info.get("error") and get_first_nonempty(info["error"], "name") != "MessageAbortedError":
            yield SkippedItems(FAILED_CALLS)  # opencode omits it from later prompts
        else:
            messages += _read_entry(entry)
            replies += [info] if info["role"] == "assistant" else []
    counts = [reply.get("tokens") or {} for reply in replies]
    inputs = [value for count in counts for value in (count.get("input"), *(count.get("cache") or {}).values())]
    metadata = LogMetadata(
        model_id=str(replies[-1].get("modelID") or "") if replies else "",
        time=parse_timestamp(get_first_nonempty(session.get("time"), "created")),
        input_tokens=sum_token_counts(*inputs),
        output_tokens=sum_token_counts(*(count.get("output") for count in counts)),
        family=normalize_ids(session.get("id"), session.get("parentID")),
        fields=session,
    )
    trajectory = Trajectory(messages=normalize_messages(messages))
    yield Conversation(trajectory, metadata, is_sub_agent=bool(session.get("parentID")), lineage=str(session.get("id")))


def _read_entry(entry: dict[str, Any]) -> list[Message]:
    """Return the message of `entry`, followed by the results of its calls."""
    info = entry["info"]
    message = Message("assistant" if info["role"] == "assistant" else "user", [])
    results = []
    gaps = [find_unknown_field(entry, _MESSAGE_FIELDS), find_unknown_field(info, _INFO_FIELDS)]
    if info["role"] not in ("user", "assistant"):
        gaps.append(build_gap("role", info["role"]))
    for part in entry["parts"]:
        gaps.append(find_unknown_field(part, _PART_FIELDS))
        if (kind := part["type"]) == "text":
            message.parts += [] if part.get("ignored") else read_content(part["text"])
        elif kind == "reasoning":
            message.parts.append(Reasoning(part["text"].strip()))
        elif kind == "file":
            message.parts += [] if part.get("mime") in _INLINED_MIME_TYPES else [read_media(part)]
        elif kind == "tool":
            call_id, state = part["callID"], part["state"]
            gaps.append(find_unknown_field(state, _STATE_FIELDS))
            message.parts.append(read_tool_call({"id": call_id, "name": part["tool"], "arguments": state.get("input")}))
            has_failed = state["status"] != "completed" or has_failed_status(state.get("metadata"))
            result = read_tool_result(call_id, get_first_nonempty(state, "error", "output"), has_failed)
            results.append(Message("tool", [result, *map(read_media, state.get("attachments") or [])]))
        elif kind == "compaction":
            gaps.append(ContextGap("a compaction, whose prompt is not in the log"))
        elif kind not in _IGNORED_PARTS:
            gaps.append(build_gap("part type", kind))
    message.parts += filter(None, gaps)
    if message.role == "assistant":
        is_finished = bool(get_first_nonempty(info.get("time"), "completed")) and not info.get("error")
        message.is_masked = not is_finished
        message.is_cut_off = not (is_finished and is_complete_finish_reason(info.get("finish")))
    return [message, *results] if message.parts else []
