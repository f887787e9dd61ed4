"""The line types and fields of a Claude Code session file, and which of them the model saw."""

import json
from typing import Any

import msgspec

from distill_pipeline.core.messages.gaps import build_gap, classify_field, find_unknown_field
from distill_pipeline.core.messages.parsing import read_content, read_tool_result
from distill_pipeline.core.messages.trajectory import ContextGap, Part, Reasoning, Text, ToolCall
from distill_pipeline.ingest.lines import decode_line

# The model saw none of these. `api-request*` lines repeat what the other lines hold.
IGNORED_TYPES = frozenset(
    {"summary", "progress", "file-history-snapshot", "file-history-delta", "attribution-snapshot", "last-prompt"}
    | {"custom-title", "ai-title", "tag", "agent-name", "agent-color", "agent-setting", "task-summary", "pr-link"}
    | {"frame-link", "mode", "permission-mode", "worktree-state", "cost-state", "tools-used", "call-started"}
    | {"api-request", "api-request-blob", "api-request-shape", "api-request-route", "speculation-accept"}
)
IGNORED_SYSTEM_SUBTYPES = frozenset(
    {None, "informational", "turn_duration", "stop_hook_summary", "away_summary", "api_error", "api_metrics"}
    | {"bridge_status", "scheduled_task_fire", "memory_saved", "agents_killed", "permission_retry", "file_snapshot"}
)
_IGNORED_ATTACHMENTS = frozenset(
    {"hook_non_blocking_error", "hook_error_during_execution", "hook_cancelled", "hook_system_message"}
    | {"hook_permission_decision", "command_permissions", "structured_output", "already_read_file", "dynamic_skill"}
    | {"max_turns_reached"}
)
# Versions that do not write `rendered` hold the text of these attachments in one field.
_ATTACHMENT_TEXT_FIELDS = {
    **dict.fromkeys(["skill_listing", "hook_success", "hook_additional_context", "file", "directory"], "content"),
    **dict.fromkeys(["nested_memory", "todo_reminder", "task_reminder", "selected_lines_in_ide"], "content"),
    **dict.fromkeys(["deferred_tools_delta", "agent_listing_delta"], "addedLines"),
    "mcp_instructions_delta": "addedBlocks",
    "hook_blocking_error": "blockingError",
    "edited_text_file": "snippet",
    "opened_file_in_ide": "filename",
    "date_change": "newDate",
    "session_context": "context",
}
# Fields that the model did not see. Lines that have no others are decoded in one pass.
_IGNORED_FIELDS = (
    "userType cwd version gitBranch slug entrypoint toolUseResult promptId permissionMode sourceToolAssistantUUID "
    "sourceToolUseID thinkingMetadata todos logicalParentUuid level isCompactSummary isVisibleInTranscriptOnly origin "
    "teamName agentName imagePasteIds planContent mcpMeta error errorDetails forkedFrom renderedRole promptSource "
    "sentAtMs sentOnLocalStdin rowSource turnOrigin turnPromptId turnPosition toolInputStreamMs wireToolInputs "
    "apiBlockIndex requestRef requestedModel promptCacheRequested effort perTurnEffort madeBy account sandboxed "
    "ownErrorLength permissionDecision toolResultScreened summarizeMetadata"
)
_UNUSED = msgspec.Raw()
_IGNORED_BODY_FIELDS = "role type stop_sequence stop_details context_management container diagnostics"


class _CommonBlock(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """The common content blocks are decoded as structs, which is faster than as dicts. Any other fails to decode."""


class _TextBlock(_CommonBlock, tag="text"):
    text: str

    def to_part(self) -> Part:
        return Text(self.text)


class _ThinkingBlock(_CommonBlock, tag="thinking"):
    thinking: str
    signature: msgspec.Raw = _UNUSED

    def to_part(self) -> Part:
        return Reasoning(self.thinking.strip())


class _CallBlock(_CommonBlock, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]
    caller: msgspec.Raw = _UNUSED

    def to_part(self) -> Part:
        return ToolCall(self.id, self.name, self.input)


class _ResultBlock(_CommonBlock, tag="tool_result"):
    tool_use_id: str
    content: Any = None
    is_error: bool | None = None

    def to_part(self) -> Part:
        return read_tool_result(self.tool_use_id, self.content, self.is_error)


class Usage(msgspec.Struct, gc=False):
    input_tokens: Any = 0
    cache_creation_input_tokens: Any = 0
    cache_read_input_tokens: Any = 0
    output_tokens: Any = 0


class Body(msgspec.Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: Any = None
    stop_reason: str | None = None
    usage: Usage | None = None


class Line(msgspec.Struct, gc=False, rename="camel"):
    parent_uuid: str | None = None
    is_sidechain: bool | None = None
    session_id: str | None = None
    type: str = ""
    message: Body | str | None = None
    request_id: str | None = None
    uuid: str | None = None
    timestamp: Any = None
    subtype: str | None = None
    agent_id: str | None = None
    is_meta: bool | None = None
    is_api_error_message: bool | None = None
    is_aborted_mid_stream: bool | None = None
    attachment: dict[str, Any] | None = None
    rendered: Any = None
    compact_metadata: Any = None
    content: Any = None
    operation: Any = None
    reason: Any = None


def _build_strict_type(base: type[msgspec.Struct], ignored_names: str, *overrides: Any) -> Any:
    """Return a subclass of `base` that skips `ignored_names` and rejects any other unknown field."""
    ignored = [(name, msgspec.Raw, msgspec.field(default=_UNUSED, name=name)) for name in ignored_names.split()]
    return msgspec.defstruct(base.__name__, [*ignored, *overrides], bases=(base,), forbid_unknown_fields=True, gc=False)


_Block = _TextBlock | _ThinkingBlock | _CallBlock | _ResultBlock
_StrictBody = _build_strict_type(Body, _IGNORED_BODY_FIELDS, ("content", str | list[_Block], ""))
_StrictLine = _build_strict_type(Line, _IGNORED_FIELDS, ("message", _StrictBody | None, None))
_LINE_FIELDS, _BODY_FIELDS = (frozenset(struct.__struct_encode_fields__) for struct in (_StrictLine, _StrictBody))
_decode_strict_line = msgspec.json.Decoder(_StrictLine).decode
_decode_any_line = msgspec.json.Decoder(Line).decode
_decode_type = msgspec.json.Decoder(msgspec.defstruct("LineType", [("type", Any, None), ("uuid", Any, None)])).decode


def parse_line(data: bytes) -> tuple[Line, ContextGap | None]:
    """Parse one line. Also return a gap if it is a turn with an unknown field that could be context."""
    try:
        return _decode_strict_line(data), None
    except msgspec.DecodeError:
        header = decode_line(data, _decode_type)[0]
    if header.type in IGNORED_TYPES and not header.uuid:
        return Line(type=header.type), None
    line, fields = decode_line(data, _decode_any_line)[0], {}
    if isinstance(line.message, Body) and line.type in ("user", "assistant"):
        fields = decode_line(data)[0]
    return line, find_unknown_field(fields, _LINE_FIELDS) or find_unknown_field(fields.get("message", {}), _BODY_FIELDS)


def read_common_parts(body: Body) -> list[Part] | None:
    """Return the parts of `body`, or None if its content was not decoded as common blocks."""
    if type(body) is Body or type(body.content) is str:
        return None
    return [block.to_part() for block in body.content if type(block) is not _TextBlock or block.text]


def could_be_context(line: Line, data: bytes) -> bool:
    """Return whether a `line` of unknown type could be context. Most lines outside the tree hold only session state."""
    if line.uuid or classify_field(line.type) in ("loss", "context"):
        return True
    return find_unknown_field(decode_line(data)[0], {"cwd", "gitBranch"}) is not None


def read_attachment(line: Line) -> list[Part]:
    """Return what the model saw of an `attachment` line."""
    attachment = line.attachment or {}
    kind = attachment.get("type")
    if line.rendered is not None:
        return [part for message in line.rendered for part in read_content(message["content"])]
    if kind == "queued_command":
        return read_content(attachment["prompt"])
    if kind not in _ATTACHMENT_TEXT_FIELDS:
        return [] if kind in _IGNORED_ATTACHMENTS else [build_gap("attachment type", kind)]
    if not (value := attachment.get(_ATTACHMENT_TEXT_FIELDS[kind])):
        return []
    if type(value) is dict and value.get("type") in ("image", "pdf"):
        return read_content([{"type": "file", "file": value.get("file")}])
    items = value if type(value) is list else [value]
    text = "\n".join([item if type(item) is str else json.dumps(item, ensure_ascii=False) for item in items])
    return [Text(f"<system-reminder>\n{text}\n</system-reminder>")]
