"""The lines of outcomes.ndjson. Every type is immutable: a change is a new line."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from distill_pipeline.core.records import FORMAT_VERSION, get_timestamp

MAPPED = "MAPPED"  # the answer passed
SKIPPED = "SKIPPED"  # the answer is wrong, or there is none
FAILED = "FAILED"  # an error, which says nothing about the model
SUPERSEDED = "SUPERSEDED"  # the task was edited after the attempt
UNGRADED = "UNGRADED"  # the current grader has not graded the answer
RUNNING, PENDING = "RUNNING", "PENDING"  # only in state.json

MAX_NOTE_CHARS = 2000

# The cause of a FAILED status. "tool" is a wrong answer after a tool error, and "doubt" is one in a pass rate collapse.
Fault = Literal[
    "", "agent", "grader", "judge", "worker", "request", "provider", "tool", "replay", "download", "disk", "doubt"
]


class Answer(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    text: str | None  # truncated to MAX_NOTE_CHARS; None if format 1 did not store it
    literal: str = ""  # Python source; empty if only a replay can reproduce the value
    may_be_text: bool = False  # format 1 stored no type


class Attempt(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One execution of an agent on a task. No grader changes it.

    The dependency strings are encoded by `core.dependencies`.
    """

    task_key: str
    teacher_version: str
    is_escalated: bool = False  # made by one of the stronger_teachers
    columns_read: dict[str, str] = {}  # the hash of each column that the agent read
    model_options: str = ""  # the hash of the options that build_agent set on the model
    dependencies: str = ""  # of the latest agent that is known to reproduce the attempt
    differs_from: str = ""  # the dependencies of an agent that would send the model other prompts
    tool_dependencies: dict[str, str] = {}  # by tool name
    calls: list[int] = []  # the call_index of each model call
    tool_call_count: int | None = None  # None if the tool calls were not recorded
    state_written: list[str] = []  # labels of the state that a grader could read
    tool_error: str = ""  # the first tool error that may not be the model's fault
    answer: Answer | None = None
    defect: str = msgspec.field(default="", name="flaw")  # why a pass gives no row
    is_declined: bool = False  # by SkipTask
    is_ended_early: bool = False  # by end_on_repeat or max_errors
    tokens: tuple[int, int] = (0, 0)  # input and output, as billed
    usd: float = 0.0


class GradeBasis(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The inputs of a run's grade, and the model replies that were billed for it."""

    key: str = ""  # the hash of the grading settings and the task's columns; empty while the grade is pending
    dependencies: str = ""
    reads_state: bool = False  # the grader read state that the attempt had written
    is_revision_settled: bool = False  # the answer was graded with `reflexion` on
    revision: str | None = None
    revision_calls: list[int] = []
    judge_key: str = ""  # the hash of the judge version and the answer that it scored
    judge_score: float | None = None
    judge_calls: list[int] = []
    vote: str = ""  # for a generated task, the hash of an answer that other attempts can agree with


class StoredTask(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A run's task as it was last graded, so that the run can be graded again after the task has left its file."""

    id: str
    prompt: str
    expected: str = ""
    fields: dict[str, str] = {}
    folder: str = ""
    agent: str | None = None  # the `agent` setting


class Outcome(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """The status of one run. Resuming or regrading it appends a line, so the last line of a run_id counts."""

    record_type: str = "outcome"
    format_version: int = FORMAT_VERSION
    run_id: str
    task_id: str
    pmc_id: str = ""
    timestamp: str = msgspec.field(default_factory=get_timestamp)
    model_id: str = ""
    run_status: str
    reason: str = ""
    traceback: str = ""  # of an error in the user's code, redacted
    answer: str = ""
    score: float | None = None
    judge_score: float | None = None
    is_rescued: bool = False
    # The calls that make up the run. A resumed run can leave earlier lines unused.
    call_indexes: list[int] = []
    unrecorded_calls: int = 0
    is_recorded: bool = True
    is_sample: bool = False
    slot: int = 0  # the sample index among one teacher's attempts at a task
    steps: int = 0
    seconds: float = 0.0
    license: str = ""
    agent_version: str = ""
    grader_version: str = ""
    fault: Fault = ""
    tries: int = 0  # how often it has ended FAILED
    # These three are None on a line that a script's Recorder wrote.
    task: StoredTask | None = None
    attempt: Attempt | None = None
    grading: GradeBasis | None = None

    def get_attempt(self) -> Attempt:
        """Return the attempt of a run that the pipeline made."""
        assert self.attempt
        return self.attempt

    def replace_attempt(self, **changes: object) -> Outcome:
        return replace(self, attempt=replace(self.get_attempt(), **changes))

    def replace_grading(self, **changes: object) -> Outcome:
        return replace(self, grading=replace(self.grading or GradeBasis(), **changes))

    def to_failed(self, fault: Fault, reason: str) -> Outcome:
        return replace(self, run_status=FAILED, fault=fault, reason=reason)

    def to_skipped(self, reason: str) -> Outcome:
        return replace(self, run_status=SKIPPED, fault="", reason=reason)

    def to_superseded(self, changed_part: str) -> Outcome:
        return replace(self, run_status=SUPERSEDED, reason=f"The task's {changed_part} changed after this run.")

    def to_ungraded(self, reason: str, grading_key: str = "") -> Outcome:
        """Without `grading_key`, the next materialization grades it. With one, only another grader does."""
        outcome = replace(self, run_status=UNGRADED, fault="", reason=reason, score=None)
        return outcome.replace_grading(key=grading_key)


def read_outcomes(path: Path) -> tuple[dict[str, Outcome], set[str]]:
    """Return each run's last line that is not SUPERSEDED, and the run_ids whose last line is.

    Invalid lines are skipped, because curation reports them.
    """
    outcomes: dict[str, Outcome] = {}
    superseded: set[str] = set()
    if not path.exists():
        return outcomes, superseded
    decode = msgspec.json.Decoder(Outcome).decode
    with path.open("rb", buffering=1 << 20) as lines:
        for line in lines:
            try:
                outcome = decode(line.removeprefix(b"\xef\xbb\xbf"))
            except msgspec.DecodeError, UnicodeDecodeError:
                continue
            if outcome.run_status == SUPERSEDED:
                superseded.add(outcome.run_id)
            else:
                outcomes[outcome.run_id] = outcome
                superseded.discard(outcome.run_id)
    return outcomes, superseded
