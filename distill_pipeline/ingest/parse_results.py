"""The results of parsing a file: conversations, single model calls, and counts of what is unusable."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from distill_pipeline.core.messages.trajectory import Message, ToolSchema, Trajectory
from distill_pipeline.core.records import RecordedToolResult
from distill_pipeline.ingest.outcome_lines import OutcomeLine

# Reasons that several formats share. Each follows a count: "3 failed calls".
FAILED_CALLS = "failed calls"
WITHOUT_CONTENT = "calls whose messages were not logged"
WITHOUT_HISTORY = "replies whose earlier turns are not in the log"
WITHOUT_REPLY = "conversations without a reply"
REWOUND = "replies that the user took back"


class LogMetadata(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What a log says of a call or a conversation, besides its messages."""

    model_id: str = ""
    time: float = 0  # when it began, in seconds since 1970
    input_tokens: int = 0
    output_tokens: int = 0
    # Ids of sessions and traces. Conversations that share one are a family, which stays in one split.
    family: list[str] = []
    ids: list[str] = []  # other ids that an `outcomes` table may know it by
    task_id: str = ""
    fields: Any = None  # what the source's `outcome` and `task_id` settings look into
    has_fixed_fields: bool = False  # every record has the same, so one that lacks a named field is bad
    outcome: Any = None  # the format's own verdict, where it has one in which high is good


class Conversation(msgspec.Struct):
    trajectory: Trajectory
    metadata: LogMetadata
    opening: list[Message] | None = None  # its first turns without the tool's boilerplate, which names no task
    is_sub_agent: bool = False
    # The same in every copy that resuming or forking makes of a conversation. Empty where there are no copies.
    lineage: str = ""
    # A file with a greater `revision` of the same thread replaces this one, as after a revert in Codex.
    thread_id: str = ""
    revision: str = ""


class CallPosition(msgspec.Struct, array_like=True, gc=False):
    """Which run a recorded call belongs to, and where in that run it stands."""

    purpose: str
    run_id: str | None
    task_id: str | None
    call_index: int
    timestamp: str | None
    is_ours: bool  # false for Tablassert's
    is_sample: bool
    is_plan: bool
    cost_usd: float
    earlier_tool_results: list[RecordedToolResult] | None


class LoggedCall(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One request to a model, and its reply. Where a log keeps them apart, each half has the same `pair_id`."""

    metadata: LogMetadata
    prompt: list[Message] | None = None
    reply: list[Message] | None = None  # several turns if the provider ran tools of its own
    tools: list[ToolSchema] = []
    response_id: str = ""
    previous_response_id: str = ""  # the prompt then holds only what came after that response
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    pair_id: str = ""
    max_output_tokens: int = 0
    instrument: str = ""  # the kind of logger; two of them can log one call
    # Only records have the following.
    position: CallPosition | None = None
    is_sequential: bool = False  # a step of a smolagents agent, which may have trimmed its history since the last
    user_message: str = ""  # the user's latest turn after the first, which smolagents joins to the observation
    tool_results: dict[int, RecordedToolResult] | None = None  # of the reply's tool calls, by their position
    line: int = 0
    offset: int = 0
    size: int = 0


class SkippedItems(msgspec.Struct):
    reason: str
    count: int = 1


class InvalidLine(msgspec.Struct):
    """A line that cannot be parsed."""

    line: int
    cause: str


ParseResult = Conversation | LoggedCall | OutcomeLine | SkippedItems | InvalidLine


def parse_timestamp(time: Any) -> float:
    """Convert ISO text, or a Unix time in any unit down to nanoseconds, to seconds. Return 0 if `time` is neither."""
    try:
        number = float(time or 0)
    except TypeError, ValueError:
        try:
            moment = datetime.fromisoformat(str(time))
        except ValueError:
            return 0
        number = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not 0 < number < 1e20:
        return 0
    while number > 1e11:
        number /= 1000
    return number


def normalize_ids(*values: Any) -> list[str]:
    """Return the `values` that are present, as text. pandas writes 7 as 7.0 in a column with nulls."""
    present = [value for value in values if value is not None and value != ""]
    return [str(int(value) if type(value) is float and value.is_integer() else value) for value in present]
