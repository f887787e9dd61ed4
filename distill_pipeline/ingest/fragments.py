"""Turn recorded calls, which name their run, into trajectories.

A fragment is the part of one run's agent calls that lies in one chunk, or one call with another purpose. Most runs
are one fragment, which is linked and summarized while it is still in memory. `runs.recorded` joins the others.
"""

from itertools import pairwise

import msgspec
from stringzilla import contains
from xxhash import xxh3_64_intdigest as hash64

from distill_pipeline.core.messages.failures import STEP_ERROR
from distill_pipeline.core.messages.trajectory import Message, Text, Trajectory
from distill_pipeline.ingest.linking import assemble_conversation, find_threads
from distill_pipeline.ingest.linking.linker import CallThread
from distill_pipeline.ingest.parse_results import CallPosition, LoggedCall
from distill_pipeline.ingest.rows import StoredRow
from distill_pipeline.ingest.store import PackWriter
from distill_pipeline.ingest.summary import Hash, summarize_trajectory


class FragmentRow(StoredRow, kw_only=True, omit_defaults=True, gc=False):
    calls_record: int = 0  # the calls as they were parsed, from which fragments are joined
    purpose: str = "agent"
    first_line: int = 0
    last_line: int = 0
    call_indexes: list[int] = msgspec.field(default_factory=list)
    timestamp: str | None = None
    last_timestamp: str | None = None
    cost_usd: float = 0.0
    is_ours: bool = False
    is_sample: bool = False
    is_opening: bool = False  # its first call is the first of an attempt
    has_several_conversations: bool = False
    # Only for Tablassert, whose files do not list the calls of a run:
    reply_hash: Hash = 0
    is_open_ended: bool = False  # the last reply is code without a final answer, so another call must follow
    has_forced_answer: bool = False
    has_index_gap: bool = False
    has_foreign_step: bool = False  # a prompt does not repeat the reply before it


class FragmentCollector:
    """Groups the calls of one chunk. `runs.grouping` applies the same rules across fragments."""

    def __init__(self) -> None:
        self.open_fragments: dict[str | None, list[LoggedCall]] = {}

    def add_call(self, call: LoggedCall) -> list[list[LoggedCall]]:
        """Return the fragments that are complete now. Closing them early keeps their text in the CPU cache."""
        position = _get_position(call)
        if position.purpose != "agent":
            return [[call]]
        key, closed = position.run_id or position.task_id, []
        fragment = self.open_fragments.setdefault(key, [])
        if fragment and not position.is_ours:
            follows = position.run_id or position.call_index == _get_position(fragment[-1]).call_index + 1
            if not follows or _is_opening(call.prompt or []):
                closed.append(fragment)
                fragment = self.open_fragments[key] = []
        fragment.append(call)
        if call.is_sequential and "final_answer(" in (call.reply or [])[0].text:  # if more follows, it is joined later
            closed.append(self.open_fragments.pop(key))
        return closed


def build_run_trajectory(calls: list[LoggedCall]) -> Trajectory:
    """Link the `calls` of one run. The agent's own conversation is the result, and the others are its children."""
    by_index: dict[int, LoggedCall] = {}
    for order, call in enumerate(calls):
        position = _get_position(call)
        for result in position.earlier_tool_results or ():
            if caller := by_index.get(result.call_index):
                caller.tool_results = (caller.tool_results or {}) | {result.position: result}
        by_index[position.call_index] = call
        call.metadata.time, call.trace_id = order, "run"
    threads = find_threads(calls)[0]
    if len(threads) > 1:

        def rank(number: int) -> tuple[bool, ...]:
            call = calls[number]
            has_system_prompt = (call.prompt or [])[0].role == "system"
            return _get_position(call).is_plan, not has_system_prompt, not (call.tools or call.is_sequential)

        threads.sort(key=lambda thread: thread.steps[0].numbers)
        threads.insert(0, threads.pop(threads.index(min(threads, key=lambda own: rank(own.steps[0].numbers[0])))))
        threads[1:] = [thread for thread in threads[1:] if not _is_cut_off_side_call(thread, calls)]
    trajectory, *children = [assemble_conversation(thread.steps, calls).trajectory for thread in threads]
    trajectory.children = children
    return trajectory


def _is_cut_off_side_call(thread: CallThread, calls: list[LoggedCall]) -> bool:
    """Return whether `thread` is one call without tools, such as for a title, that says nothing about its run."""
    call = calls[thread.steps[0].numbers[0]]
    is_side_call = len(thread.steps) == 1 and not (call.tools or call.is_sequential or _get_position(call).is_plan)
    return is_side_call and (call.reply or [])[-1].is_cut_off


def store_fragment(calls: list[LoggedCall], writer: PackWriter) -> FragmentRow:
    """Write the trajectory of `calls`, and return its row."""
    first, last, row = _get_position(calls[0]), _get_position(calls[-1]), FragmentRow()
    trajectory = build_run_trajectory(calls)
    messages = trajectory.messages
    # The task is the first user turn alone, which is the same in every attempt.
    summarize_trajectory(trajectory, messages[: 1 + (messages[0].role == "system")], row)
    row.record, row.line = writer.add_trajectory(trajectory), trajectory.origin.line
    row.purpose, row.run_id, row.task_id = first.purpose, first.run_id, first.task_id
    row.is_ours, row.is_sample, row.model_id = first.is_ours, first.is_sample, calls[0].metadata.model_id or None
    row.first_line, row.last_line, row.offset = calls[0].line, calls[-1].line, calls[0].offset
    row.timestamp, row.last_timestamp = first.timestamp, last.timestamp
    row.turns = row.calls = len(calls)
    row.input_tokens = row.output_tokens = 0
    for call in calls:
        row.call_indexes.append((position := _get_position(call)).call_index)
        row.cost_usd += position.cost_usd
        row.input_tokens += call.metadata.input_tokens
        row.output_tokens += call.metadata.output_tokens
        row.size += call.size
    if first.purpose == "agent":
        row.is_opening = _is_opening(calls[0].prompt or [])
        row.has_several_conversations = _count_openings(calls, messages[0]) > 1
        if not first.is_ours:
            _add_tablassert_evidence(calls, row)
    return row


def _count_openings(calls: list[LoggedCall], system_prompt: Message) -> int:
    """Count how often the smolagents agent with `system_prompt` began a task."""
    return sum(
        call.is_sequential and prompt[0] == system_prompt and _is_opening(prompt) and not reply[0].is_cut_off
        for call in calls
        if len(prompt := call.prompt or []) < 4 and (reply := call.reply) and system_prompt.role == "system"
    )


def _add_tablassert_evidence(calls: list[LoggedCall], row: FragmentRow) -> None:
    replies = [(call.reply or [])[0].text for call in calls]
    row.reply_hash = hash64("\0".join(replies).encode())
    row.is_open_ended = "<code>" in replies[-1] and "final_answer" not in replies[-1]
    row.has_forced_answer = (calls[-1].prompt or [])[0] != (calls[0].prompt or [])[0]
    row.has_index_gap = any(later != earlier + 1 for earlier, later in pairwise(row.call_indexes))
    if not row.run_id:  # in schema 1, only the text shows which process made a step
        for reply, call in zip(replies, calls[1:], strict=False):
            repeated = next((turn for turn in reversed(call.prompt or []) if turn.role == "assistant"), None)
            if reply and not (repeated and reply.strip().removesuffix("</code>").rstrip() in repeated.text):
                row.has_foreign_step = True


def _is_opening(prompt: list[Message]) -> bool:
    """Return whether `prompt` shows no earlier step. A null reply leaves no turn, but it leaves its error."""
    if len(prompt) > 3 or any(message.role == "assistant" for message in prompt):
        return False
    return not any(type(part) is Text and contains(part.text, STEP_ERROR) for part in prompt[-1].parts)


def _get_position(call: LoggedCall) -> CallPosition:
    return call.position  # type: ignore[return-value]
