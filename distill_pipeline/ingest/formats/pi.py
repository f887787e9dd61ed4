"""The session files of the pi coding agent: a tree of entries, whose last line is the current leaf."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.apis.chat import read_message
from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.core.messages.apis.usage import parse_usage
from distill_pipeline.core.messages.failures import has_failed_status
from distill_pipeline.core.messages.gaps import build_gap, build_gap_message, find_unknown_field
from distill_pipeline.core.messages.parsing import get_content_text, read_content
from distill_pipeline.core.messages.steps import normalize_messages
from distill_pipeline.core.messages.targets import LOST_LINE
from distill_pipeline.core.messages.trajectory import ContextGap, Message, Text, Trajectory
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.lines import SHAPE_ERRORS, decode_line, to_invalid_line_error
from distill_pipeline.ingest.parse_results import (
    FAILED_CALLS,
    REWOUND,
    Conversation,
    InvalidLine,
    LogMetadata,
    ParseResult,
    SkippedItems,
    normalize_ids,
    parse_timestamp,
)

Entry = dict[str, Any]

_IGNORED_TYPES = ("model_change", "thinking_level_change", "usage", "custom", "label", "session_info")
_ENTRY_FIELDS = frozenset({"message", "content", "summary", "details", "systemMessage"})
_FAILED_STOP_REASONS = ("error", "aborted")  # pi omits these replies from later prompts
# The text that pi sends around a summary.
_SUMMARY_TEMPLATES = {
    "compaction": "The conversation history before this point was compacted into the following summary:\n\n"
    "<summary>\n{}\n</summary>",
    "branch_summary": "The following is a summary of a branch that this conversation came back from:\n\n"
    "<summary>\n{}</summary>",
}


def matches_record(record: dict[str, Any]) -> bool:
    return record.get("type") == "session" and "id" in record and "cwd" in record


def read(lines: Iterator[tuple[int, bytes]], _: Source) -> Iterator[ParseResult]:
    header: Entry = {}
    entries: dict[Any, Entry] = {}
    for number, line in lines:
        try:
            entry = decode_line(line)[0]
            if entry["type"] == "session":
                header = entry
                continue
            # Version 1 has no ids, and each entry follows the previous one.
            entry = {"id": number, "parentId": next(reversed(entries), None)} | entry
            entries[entry["id"]] = entry | {"line": number, "turns": _read_entry(entry)}
        except SHAPE_ERRORS as error:
            yield InvalidLine(number, str(to_invalid_line_error(error)))
            entries[number] = {"id": number, "parentId": next(reversed(entries), None), "type": "", "line": number}
            entries[number]["turns"] = [build_gap_message(ContextGap(LOST_LINE))]

    branch = _pop_current_branch(entries)
    yield SkippedItems(REWOUND, sum(map(_is_reply, entries.values())))
    yield SkippedItems(FAILED_CALLS, sum(_is_reply(entry) and not entry["turns"] for entry in branch))
    starts = [0, *(index for index, entry in enumerate(branch) if entry["type"] == "compaction")]
    for start, end in zip(starts, [*starts[1:], len(branch)], strict=True):
        if any(map(_is_reply, branch[start:end])):
            yield _build_conversation(header, branch[:start], branch[start:end])


def _pop_current_branch(entries: dict[Any, Entry]) -> list[Entry]:
    """Remove the entries from the root to the last one from `entries`, and return them."""
    branch: list[Entry] = []
    entry_id = next(reversed(entries), None)
    while entry_id is not None:
        lost = {"type": "", "parentId": None, "turns": [build_gap_message(ContextGap(LOST_LINE))]}
        branch.append(entry := entries.pop(entry_id, lost))
        entry_id = entry["parentId"]
    return branch[::-1]


def _build_conversation(header: Entry, earlier: list[Entry], own: list[Entry]) -> Conversation:
    """Build the conversation of `own`. It starts with the compaction that replaced the `earlier` entries, if any."""
    systems = [entry["message"] for entry in earlier + own if _get_role(entry) == "system"]
    messages = [message for entry in own for message in entry["turns"]]
    if earlier:
        first_kept = next(
            (index for index, item in enumerate(earlier) if item.get("id") == own[0].get("firstKeptEntryId")), None
        )
        kept = [] if first_kept is None else [item for item in earlier[first_kept:] if item["type"] != "compaction"]
        context = [message for entry in kept for message in entry["turns"] if message.role != "system"]
        messages[1:1] = [Message(item.role, item.parts, is_masked=item.role == "assistant") for item in context]
        if system := own[0].get("systemMessage"):
            messages[:0] = _read_message(system)
    tools = {tool["name"]: tool for system in systems for tool in system.get("toolsAdded") or []}
    replies = [entry for entry in own if _is_reply(entry)]
    usages = [parse_usage(entry["message"].get("usage")) for entry in replies]
    metadata = LogMetadata(
        model_id=str(replies[-1]["message"].get("model") or ""),
        time=parse_timestamp(header.get("timestamp")),
        input_tokens=sum(usage.input_tokens for usage in usages),
        output_tokens=sum(usage.output_tokens for usage in usages),
        family=normalize_ids(header.get("id")),
        fields=header,
    )
    schemas = [{key: tool.get(key) for key in ("name", "description", "parameters")} for tool in tools.values()]
    trajectory = Trajectory(messages=normalize_messages(messages), tools=read_schemas(schemas))
    trajectory.origin.line = replies[-1]["line"]
    # A fork copies the entries of its parent session, with their ids and timestamps.
    lineage = f"{replies[0]['id']} {replies[0].get('timestamp')}"
    return Conversation(trajectory, metadata, is_sub_agent=bool(earlier), lineage=lineage)


def _read_entry(entry: Entry) -> list[Message]:
    if (kind := entry["type"]) in _IGNORED_TYPES:
        return []
    if kind == "message":
        messages = _read_message(entry["message"])
    elif kind == "custom_message":
        messages = [Message("user", read_content(entry["content"]))]
    elif kind in _SUMMARY_TEMPLATES:
        messages = [Message("user", [Text(_SUMMARY_TEMPLATES[kind].format(entry["summary"]))])]
    else:
        return [build_gap_message(build_gap("entry type", kind))]
    if messages and (gap := find_unknown_field(entry, _ENTRY_FIELDS)):
        messages[-1].parts.append(gap)
    return messages


def _read_message(message: dict[str, Any]) -> list[Message]:
    match message["role"]:
        case "system":
            texts = [get_content_text(message.get("content")), *(message.get("sections") or {}).values()]
            content = "\n\n".join(filter(None, texts))
            fields = message | {"content": content, "sections": None, "toolsAdded": None, "toolsRemoved": None}
            return [read_message(fields)] if content else []
        case "assistant" if message.get("stopReason") in _FAILED_STOP_REASONS:
            return []
        case "toolResult":
            result = {"role": "tool", "tool_call_id": message["toolCallId"], "is_error": message.get("isError")}
            return [read_message(message | result)]
        case "bashExecution":  # a command that the user ran
            output = f"```\n{message['output']}\n```" if message.get("output") else "(no output)"
            status = f"\n\nCommand exited with code {message['exitCode']}" if has_failed_status(message) else ""
            text = f"Ran `{message['command']}`\n{output}{status}"
            return [] if message.get("excludeFromContext") else [Message("user", [Text(text)])]
        case "custom":
            return [Message("user", read_content(message["content"]))]
    return [read_message(message)]


def _get_role(entry: Entry) -> Any:
    return entry["message"]["role"] if entry["type"] == "message" else None


def _is_reply(entry: Entry) -> bool:
    return _get_role(entry) == "assistant"
