"""Claude Code's session files. Each root of the file's tree gives one conversation."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.core.messages.apis.usage import sum_token_counts
from distill_pipeline.core.messages.steps import normalize_messages
from distill_pipeline.core.messages.targets import LOST_LINE
from distill_pipeline.core.messages.trajectory import ContextGap, Message, Text, Trajectory
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats.claude_code.tree import MISSING_PARENT, SessionTree, Turn, get_branch
from distill_pipeline.ingest.lines import SHAPE_ERRORS, to_invalid_line_error
from distill_pipeline.ingest.parse_results import (
    FAILED_CALLS,
    REWOUND,
    WITHOUT_HISTORY,
    Conversation,
    InvalidLine,
    LogMetadata,
    ParseResult,
    SkippedItems,
    normalize_ids,
    parse_timestamp,
)

# What Claude Code itself sends in the user's name.
_BOILERPLATE = ("<local-command-", "<command-name>/clear", "<command-name>/model", "<system-reminder>", "<ide_")
_OPENING_TURN_COUNT = 30
_CHANGED_SYSTEM_PROMPT = ContextGap("a system prompt that changed within the conversation")


def matches_record(record: dict[str, Any]) -> bool:
    is_state = record.get("type") in ("file-history-snapshot", "queue-operation") or "leafUuid" in record
    return is_state or ("sessionId" in record and "parentUuid" in record)


def get_sub_agent_files(path: Path) -> list[Path]:
    return list((path.parent / path.name.partition(".")[0] / "subagents").rglob("*.jsonl*"))


def read(lines: Iterator[tuple[int, bytes]], _: Source) -> Iterator[ParseResult]:
    tree = SessionTree()
    for number, line in lines:
        try:
            tree.add_line(number, line)
        except SHAPE_ERRORS as error:
            yield InvalidLine(number, str(to_invalid_line_error(error)))
            tree.add_gap(ContextGap(LOST_LINE))
    yield SkippedItems(FAILED_CALLS, tree.failed_call_count)

    # Under each root, the branch that was written last is the one that the user kept.
    roots: dict[int, Turn] = {id(MISSING_PARENT): MISSING_PARENT}
    leaves: dict[int, Turn] = {}
    for turn in tree.turns:
        root = roots[id(turn)] = roots[id(turn.parent)] if turn.parent else turn
        if turn.message.role == "assistant" or id(root) not in leaves:
            leaves[id(root)] = turn
    unused = {id(turn) for turn in tree.turns if turn.message.role == "assistant" and not turn.message.is_masked}
    without_history = {turn for turn in unused if roots[turn] is MISSING_PARENT}
    leaves.pop(id(MISSING_PARENT), None)
    for leaf in leaves.values():
        branch = get_branch(leaf)
        unused.difference_update(map(id, branch))
        try:
            yield _build_conversation(branch, id(branch[0]) in tree.compaction_roots)
        except SHAPE_ERRORS as error:
            yield InvalidLine(leaf.number, str(to_invalid_line_error(error)))
    yield SkippedItems(WITHOUT_HISTORY, len(without_history))
    yield SkippedItems(REWOUND, len(unused - without_history))


def _build_conversation(branch: list[Turn], follows_compaction: bool) -> Conversation:
    first, last = branch[0].line, branch[-1].line
    replies = [turn for turn in branch if turn.message.role == "assistant" and not turn.message.is_masked]
    usages = [turn.usage for turn in replies if turn.usage]
    inputs = [
        count
        for usage in usages
        for count in (usage.input_tokens, usage.cache_creation_input_tokens, usage.cache_read_input_tokens)
    ]
    metadata = LogMetadata(
        model_id=getattr(last.message, "model", None) or "",
        time=parse_timestamp(first.timestamp),
        input_tokens=sum_token_counts(*inputs),
        output_tokens=sum_token_counts(*[usage.output_tokens for usage in usages]),
        family=normalize_ids(first.session_id, last.session_id),
        ids=normalize_ids(first.agent_id),
    )
    turns = (turn.message for turn in branch if not turn.line.is_meta and turn.message.role != "system")
    opening = [
        message
        for message in islice(turns, _OPENING_TURN_COUNT)
        if message.role != "user" or not message.text.lstrip().startswith(_BOILERPLATE)
    ]
    trajectory = _build_trajectory(branch)
    trajectory.origin.line = branch[-1].number
    lineage = (replies[0].line.request_id or replies[0].line.uuid or "") if replies else ""
    return Conversation(trajectory, metadata, opening, bool(first.is_sidechain) or follows_compaction, lineage)


def _build_trajectory(branch: list[Turn]) -> Trajectory:
    """Join the turns of `branch`. Its `prompt_snapshot` lines give the system prompt and the tools."""
    messages: list[Message] = []
    prompt: dict[str, Any] = {}
    tools: dict[str, Any] = {}
    for turn in branch:
        if turn.message.role != "system":
            messages.append(turn.message)
            messages += turn.feedback
            continue
        snapshot = turn.line.attachment or {}
        tools |= {tool["name"]: tool.get("schema") or tool for tool in snapshot.get("tools") or []}
        is_changed = prompt and snapshot.get("systemPrompt") != prompt.get("systemPrompt")
        if is_changed and any(message.role == "assistant" for message in messages):
            messages.append(Message("user", [_CHANGED_SYSTEM_PROMPT]))
        else:
            prompt |= snapshot
    if texts := list(filter(None, [prompt.get("cliPrefix"), "\n\n".join(prompt.get("systemPrompt") or [])])):
        messages.insert(0, Message("system", [Text("\n".join(texts))]))
    return Trajectory(messages=normalize_messages(messages), tools=read_schemas(list(tools.values())))
