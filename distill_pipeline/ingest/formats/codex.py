"""Codex CLI's rollout files. `response_item` lines are what the model saw; most others are for the display."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from distill_pipeline.core.messages.apis.json_fields import get_first_nonempty
from distill_pipeline.core.messages.apis.responses import ItemParser, ResponseItem
from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.core.messages.apis.usage import sum_token_counts
from distill_pipeline.core.messages.gaps import build_gap, build_gap_message, find_unknown_field
from distill_pipeline.core.messages.steps import normalize_messages
from distill_pipeline.core.messages.targets import LOST_LINE
from distill_pipeline.core.messages.trajectory import ContextGap, Message, Text, ToolSchema, Trajectory
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats.codex_history import get_revision, read_history_base
from distill_pipeline.ingest.lines import SHAPE_ERRORS, decode_line, to_invalid_line_error
from distill_pipeline.ingest.parse_results import (
    REWOUND,
    Conversation,
    InvalidLine,
    LogMetadata,
    ParseResult,
    SkippedItems,
    normalize_ids,
    parse_timestamp,
)

_DETECTED_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
# Codex does not replay these into a prompt. A `world_state` is repeated as a `response_item`.
_IGNORED_TYPES = frozenset(
    {
        "token_usage_record",
        "world_state",
        "security_risk_score",
        "retained_context",
        "inter_agent_communication_metadata",
    }
)
_LINE_FIELDS = frozenset({"payload"})
_META_FIELDS = frozenset(
    {"base_instructions", "instructions", "dynamic_tools", "history_base", "history_mode", "context_window", "git"}
    | {"cwd", "runtime_workspace_roots", "selected_capability_roots", "memory_mode", "source", "originator"}
    | {"agent_nickname", "agent_role", "agent_path"}
)
# What Codex itself sends in the user's name.
_BOILERPLATE = re.compile(r"\s*(?:# AGENTS\.md instructions|<([a-z]+[_ ][a-z_ ]+|skill)>)")
_OPENING_MESSAGE_COUNT = 30
_UNUSED = msgspec.Raw()


class _Usage(msgspec.Struct, gc=False):
    input_tokens: Any = 0
    output_tokens: Any = 0


class _TokenInfo(msgspec.Struct, gc=False):
    total_token_usage: _Usage | None = None
    last_token_usage: _Usage | None = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    info: _TokenInfo | None = None
    num_turns: Any = 0


class _EventLine(msgspec.Struct, gc=False, tag="event_msg"):
    payload: _Event


class _ItemLine(msgspec.Struct, gc=False, tag="response_item", forbid_unknown_fields=True):
    timestamp: msgspec.Raw = _UNUSED
    ordinal: msgspec.Raw = _UNUSED
    payload: ResponseItem | None = None
    metadata: msgspec.Raw = _UNUSED


_decode_common_line = msgspec.json.Decoder(_ItemLine | _EventLine).decode


def matches_record(record: dict[str, Any]) -> bool:
    is_early_version = record == {"record_type": "state"}
    return is_early_version or (record.get("type") in _DETECTED_TYPES and isinstance(record.get("payload"), dict))


def read(lines: Iterator[tuple[int, bytes]], source: Source) -> Iterator[ParseResult]:
    session = _Session(source)
    session.add_lines(lines)
    session.end_conversation()
    return iter(session.results)


class _Session:
    def __init__(self, source: Source) -> None:
        self.results: list[ParseResult] = []
        self._path = source.path
        self._parser = ItemParser()
        self._instructions = ""
        self._tools: dict[str, ToolSchema] = {}
        self._metadata = LogMetadata()
        self._usages: list[_Usage] = []
        self._total_usage: _Usage | None = None
        self._thread_id = self._lineage = ""
        self._is_sub_agent = self._is_reading_base = False
        self._last_reply_line = 0

    def add_lines(self, lines: Iterable[tuple[int, bytes]]) -> None:
        for number, line in lines:
            try:
                try:
                    entry = _decode_common_line(line)
                except msgspec.DecodeError:  # another line type, an unknown field, or JSON that needs a repair
                    entry = None
                if type(entry) is _EventLine:
                    if entry.payload.info or entry.payload.num_turns:
                        self._add_event(entry.payload)
                    continue
                if type(entry) is _ItemLine and entry.payload and entry.payload.tools is None:
                    self._parser.add_item(entry.payload)
                else:
                    self._add_fields(decode_line(line)[0])
            except SHAPE_ERRORS as error:
                if not self._is_reading_base:
                    self.results.append(InvalidLine(number, str(to_invalid_line_error(error))))
                self._add_gap(ContextGap(LOST_LINE))
            if (messages := self._parser.messages) and messages[-1].role == "assistant":
                self._last_reply_line = number

    def end_conversation(self) -> None:
        messages, self._parser = self._parser.messages, ItemParser()
        usages, self._usages = self._usages, []
        metadata = msgspec.structs.replace(
            self._metadata,
            input_tokens=sum_token_counts(*[usage.input_tokens for usage in usages]),
            output_tokens=sum_token_counts(*[usage.output_tokens for usage in usages]),
        )
        if not messages:
            return
        opening = [
            message
            for message in messages[:_OPENING_MESSAGE_COUNT]
            if message.role == "assistant" or _is_user_input(message)
        ]
        if not self._thread_id:
            messages.insert(0, build_gap_message(ContextGap("a missing session_meta line")))
        # Recent versions also write the instructions as the first developer message.
        elif self._instructions and not any(
            message.text == self._instructions for message in messages if message.role == "system"
        ):
            messages.insert(0, Message("system", [Text(self._instructions)]))
        trajectory = Trajectory(messages=normalize_messages(messages), tools=list(self._tools.values()))
        trajectory.origin.line = self._last_reply_line
        conversation = Conversation(trajectory, metadata, opening, self._is_sub_agent, self._lineage)
        conversation.thread_id, conversation.revision = self._thread_id, get_revision(self._path)
        self.results.append(conversation)

    def _add_fields(self, fields: dict[str, Any]) -> None:
        kind, payload = fields.get("type"), fields.get("payload")
        if payload is None:  # early versions wrote bare items, after a line with the session's id
            if kind:
                self._add_item(fields)
            elif "id" in fields:
                self._add_meta(fields)
            return
        if kind == "response_item":
            gap = find_unknown_field(fields, _LINE_FIELDS)
            self._parser.messages += [build_gap_message(gap)] if gap else []
            self._add_item(payload)
        elif kind == "event_msg":
            self._add_event(msgspec.convert(payload, _Event))
        elif kind == "turn_context":
            self._metadata.model_id = str(payload.get("model") or "")
        elif kind == "session_meta":
            self._add_meta(payload)
        elif kind == "compacted":
            self._compact(payload)
        elif kind == "dynamic_tools_updated":
            self._add_tools(payload["tools"])
        elif kind == "inter_agent_communication" and not payload.get("encrypted_content"):
            self._add_item({"type": "agent_message", "content": payload["content"]})
        elif kind not in _IGNORED_TYPES:
            self._add_gap(build_gap("line type", kind))

    def _add_item(self, item: dict[str, Any]) -> None:
        self._parser.add_fields(item)
        if item.get("type") == "additional_tools":
            self._add_tools(item["tools"])

    def _add_tools(self, tools: Any) -> None:
        self._tools |= {schema["function"]["name"]: schema for schema in read_schemas(tools)}

    def _add_gap(self, gap: ContextGap) -> None:
        self._parser.messages.append(build_gap_message(gap))

    def _add_event(self, event: _Event) -> None:
        if (info := event.info) and (last := info.last_token_usage) and info.total_token_usage != self._total_usage:
            self._total_usage = info.total_token_usage  # most counts are written twice
            self._usages.append(last)
        elif event.type == "thread_rolled_back":
            self._roll_back(int(event.num_turns))

    def _add_meta(self, meta: dict[str, Any]) -> None:
        """Add a `session_meta` payload. A fork has its own, and then its parent's, copied or in its history base."""
        sub_agent = get_first_nonempty(meta.get("source"), "subagent")
        spawn = get_first_nonempty(sub_agent, "thread_spawn")
        parent_id = get_first_nonempty(spawn, "parent_thread_id") or meta.get("parent_thread_id")
        metadata = self._metadata
        metadata.family = metadata.family + normalize_ids(meta.get("id"), parent_id, meta.get("forked_from_id"))
        self._lineage = str(get_first_nonempty(meta, "forked_from_id", "id"))
        if self._thread_id:
            return
        self._thread_id, self._is_sub_agent = str(meta.get("id")), bool(parent_id or sub_agent)
        metadata.time, metadata.fields = parse_timestamp(meta.get("timestamp")), meta
        instructions = meta.get("base_instructions")
        self._instructions = (
            str(get_first_nonempty(instructions, "text") or "") if type(instructions) is dict else instructions or ""
        )
        self._add_tools(meta.get("dynamic_tools"))
        if gap := find_unknown_field(meta, _META_FIELDS):
            self._add_gap(gap)
        if meta.get("history_base"):
            self._add_history_base(meta["history_base"])

    def _add_history_base(self, position: dict[str, Any]) -> None:
        if (lines := read_history_base(self._path, position)) is None:
            self._add_gap(ContextGap("a history_base whose file is missing"))
            return
        self._is_reading_base = True
        self.add_lines((1, line) for line in lines)
        self._is_reading_base = False

    def _roll_back(self, turn_count: int) -> None:
        messages = self._parser.messages
        starts = [index for index, message in enumerate(messages) if _is_user_input(message)]
        if turn_count > 0 and starts:
            start = starts[max(0, len(starts) - turn_count)]
            replies = [message for message in messages[start:] if message.role == "assistant" and not message.is_masked]
            self.results.append(SkippedItems(REWOUND, len(replies)))
            del messages[start:]

    def _compact(self, fields: dict[str, Any]) -> None:
        summary, before = str(fields.get("message") or ""), self._parser.messages
        if before and before[-1].role == "assistant":  # the summary answers a request that is not in the file
            parts = before[-1].parts
            if parts and type(parts[-1]) is Text and summary.rstrip().endswith(parts[-1].text.rstrip()):
                parts.pop()
                before[-1:] = [] if before[-1].is_empty else before[-1:]
        kept = [Message(message.role, message.parts) for message in before if message.role in ("system", "user")]
        self.end_conversation()
        self._is_sub_agent = True
        if (items := fields.get("replacement_history")) is None:
            self._parser.messages += [*kept, Message("user", [Text(summary)])]
        for item in items or []:
            self._add_item(item.get("item", item))
        for message in self._parser.messages:
            message.is_masked = message.role == "assistant"


def _is_user_input(message: Message) -> bool:
    if message.role != "user" or any(type(part) is ContextGap for part in message.parts):
        return False
    return not _BOILERPLATE.match(message.text)
