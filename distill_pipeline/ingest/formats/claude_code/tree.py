"""Build the tree of turns of a Claude Code session. A reply takes one line for each of its blocks."""

from typing import Any

import msgspec

from distill_pipeline.core.messages.apis.anthropic import split_server_tool_turns
from distill_pipeline.core.messages.apis.json_fields import get_first_nonempty
from distill_pipeline.core.messages.gaps import build_gap
from distill_pipeline.core.messages.parsing import is_complete_finish_reason, read_content
from distill_pipeline.core.messages.trajectory import ContextGap, Message, Part, ToolCall, ToolResult
from distill_pipeline.ingest.formats.claude_code import lines
from distill_pipeline.ingest.formats.claude_code.lines import Body, Line, Usage

_LOST_QUEUED_MESSAGE = ContextGap("a queued user message whose text is not in the log")


class Turn(msgspec.Struct, gc=False):
    """A node of the tree. A reply holds the feedback to its calls, whichever branch that was written on."""

    number: int  # of its first line
    line: Line
    message: Message
    parent: Turn | None
    feedback: list[Message] = []
    usage: Usage | None = None


# The parent of a turn whose history the file does not hold.
MISSING_PARENT = Turn(0, Line(), Message("user", []), None)


class SessionTree:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self.compaction_roots: set[int] = set()
        self.failed_call_count = 0
        self._turn_by_uuid: dict[str | None, Turn | None] = {None: None}  # the turn at or above each line
        self._replies: dict[tuple[str | None, str | None], Turn] = {}
        self._reply_by_call_id: dict[str, Turn] = {}
        self._reply_by_feedback_uuid: dict[str | None, Turn] = {}
        self._boundary: Line | None = None
        # What lines outside the tree add to the next prompt, and the queued messages since the last reply.
        self._pending_parts: list[Part] = []
        self._dequeued: list[Line] = []
        self._delivered_prompts: list[Any] = []

    def add_line(self, number: int, data: bytes) -> None:
        line, gap = lines.parse_line(data)
        if line.uuid is None:
            self._pending_parts += self._read_context(line, data)
            return
        if line.uuid in self._turn_by_uuid:
            return
        turn, body = self._turn_by_uuid.get(line.parent_uuid, MISSING_PARENT), line.message
        if line.type == "assistant" and isinstance(body, Body):
            if body.model == "<synthetic>" or line.is_api_error_message:
                self.failed_call_count += bool(line.is_api_error_message)
            else:
                turn = self._add_reply(number, line, body, turn, gap)
        elif line.type == "user" and isinstance(body, Body):
            if (parts := lines.read_common_parts(body)) is None:
                parts = read_content(body.content)
            turn = self._add_user_turn(number, line, [*parts, gap] if gap else parts, turn)
        elif line.subtype == "compact_boundary":
            turn, self._boundary = None, line
        elif get_first_nonempty(line.attachment, "type") == "prompt_snapshot":
            turn = self._add_turn(number, line, Message("system", []), turn)
        elif context := self._read_context(line, data):
            turn = self._add_context(number, line, context, turn)
        elif reply := self._reply_by_feedback_uuid.get(line.parent_uuid):
            self._reply_by_feedback_uuid[line.uuid] = reply
        self._turn_by_uuid[line.uuid] = turn
        if self._boundary:
            segment = get_first_nonempty(self._boundary.compact_metadata, "preservedSegment")
            if segment and segment.get("anchorUuid") == line.uuid:
                self._restore_preserved_turns(line.uuid, segment)

    def add_gap(self, gap: ContextGap) -> None:
        """Put `gap` before the next reply."""
        self._pending_parts.append(gap)

    def _read_context(self, line: Line, data: bytes) -> list[Part]:
        """Return what the model saw of a line that is not a turn of the tree."""
        if line.type in lines.IGNORED_TYPES:
            return []
        if line.type == "attachment":
            if get_first_nonempty(line.attachment, "type") == "queued_command":
                self._delivered_prompts.append(get_first_nonempty(line.attachment, "prompt"))
            return lines.read_attachment(line)
        if line.type == "queue-operation":
            self._dequeued += [line] if line.operation == "remove" else []
            return []
        if line.type != "system":
            return [build_gap("line type", line.type)] if lines.could_be_context(line, data) else []
        if line.subtype == "local_command":
            return read_content(line.content)
        return [] if line.subtype in lines.IGNORED_SYSTEM_SUBTYPES else [build_gap("system subtype", line.subtype)]

    def _add_context(self, number: int, line: Line, parts: list[Part], parent: Turn | None) -> Turn | None:
        reply = self._reply_by_feedback_uuid.get(line.parent_uuid)
        if not reply:
            line.is_meta = get_first_nonempty(line.attachment, "type") != "queued_command"
            return self._add_turn(number, line, Message("user", parts), parent)
        self._reply_by_feedback_uuid[line.uuid] = reply
        reply.feedback.append(Message("user", parts))
        reply.message.has_failed |= get_first_nonempty(line.attachment, "type") == "hook_blocking_error"
        return parent

    def _is_main_thread(self, line: Line) -> bool:
        return not line.is_sidechain or not self.turns or bool(self.turns[0].line.is_sidechain)

    def _pop_pending_parts(self) -> list[Part]:
        """Return the context from outside the tree. It includes a queued message that no attachment delivered."""
        parts, self._pending_parts = self._pending_parts, []
        if len(self._dequeued) > len(self._delivered_prompts):
            for line in self._dequeued:
                if line.content is None or line.content not in self._delivered_prompts:
                    is_absorbed = line.reason == "absorbed_mid_turn" and line.content
                    parts += read_content(line.content) if is_absorbed else [_LOST_QUEUED_MESSAGE]
        self._dequeued, self._delivered_prompts = [], []
        return parts

    def _add_reply(self, number: int, line: Line, body: Body, parent: Turn | None, gap: ContextGap | None) -> Turn:
        reply = self._replies.get(key := (body.id or line.uuid, line.request_id))
        if reply is None or parent is None or parent.number < reply.number:
            parent = parent or MISSING_PARENT  # a reply at the root answers a prompt that the file does not hold
            has_pending = self._pending_parts or self._dequeued or self._delivered_prompts
            if has_pending and self._is_main_thread(line) and (context := self._pop_pending_parts()):
                parent = self._add_turn(number, Line(session_id=line.session_id), Message("user", context), parent)
            parent = reply = self._replies[key] = self._add_turn(number, line, Message("assistant", []), parent)
        message = reply.message
        if (parts := lines.read_common_parts(body)) is None:
            parts = self._read_uncommon_parts(body.content, reply, key)
        message.parts += parts
        for part in parts:
            if type(part) is ToolCall:
                self._reply_by_call_id[part.id] = reply
        reply.usage = body.usage
        if gap:
            message.parts.append(gap)
        if line.is_aborted_mid_stream:
            message.is_cut_off = message.is_masked = True
        elif body.stop_reason:
            message.is_cut_off = not is_complete_finish_reason(body.stop_reason)
        return parent

    def _read_uncommon_parts(self, content: Any, reply: Turn, key: tuple[str | None, str | None]) -> list[Part]:
        """Return the parts in `content`. The result of a tool that the provider ran is feedback, and ends `reply`."""
        parts: list[Part] = []
        for turn in split_server_tool_turns({"role": "assistant", "content": content}):
            if turn["role"] == "tool":
                result = ToolResult(turn["tool_call_id"], str(turn["content"]), bool(turn["is_error"]))
                reply.feedback.append(Message("tool", [result]))
                self._replies.pop(key, None)
            else:
                parts += read_content(turn["content"])
        return parts

    def _add_user_turn(self, number: int, line: Line, parts: list[Part], parent: Turn | None) -> Turn | None:
        remaining_parts = []
        for part in parts:
            if type(part) is ToolResult and (reply := self._reply_by_call_id.pop(part.call_id, None)):
                reply.feedback.append(Message("tool", [part]))
                self._reply_by_feedback_uuid[line.uuid] = reply
            else:
                remaining_parts.append(part)
        if parts and not remaining_parts:
            return parent
        self._reply_by_feedback_uuid.pop(line.uuid, None)
        return self._add_turn(number, line, Message("user", remaining_parts), parent)

    def _add_turn(self, number: int, line: Line, message: Message, parent: Turn | None) -> Turn:
        self.turns.append(turn := Turn(number, line, message, parent, []))
        if parent is None and self._boundary:
            self.compaction_roots.add(id(turn))
        return turn

    def _restore_preserved_turns(self, anchor_uuid: str, segment: dict[str, Any]) -> None:
        """Copy the turns that a compaction kept to follow the line `anchor_uuid`, as masked context."""
        head, tail = (self._turn_by_uuid.get(segment.get(key)) for key in ("headUuid", "tailUuid"))
        last = self._turn_by_uuid[anchor_uuid] if head and tail else MISSING_PARENT
        for turn in get_branch(tail) if head and tail else []:
            if head and turn.number >= head.number:
                copy = Message(turn.message.role, turn.message.parts, is_masked=turn.message.role == "assistant")
                last = self._add_turn(turn.number, turn.line, copy, last)
                last.feedback = turn.feedback
        self._turn_by_uuid[anchor_uuid] = self._turn_by_uuid[segment.get("tailUuid") or anchor_uuid] = last
        self._reply_by_feedback_uuid.pop(segment.get("tailUuid"), None)


def get_branch(leaf: Turn | None) -> list[Turn]:
    """Return the turns from the root to `leaf`."""
    branch = []
    while leaf:
        branch.append(leaf)
        leaf = leaf.parent
    return branch[::-1]
