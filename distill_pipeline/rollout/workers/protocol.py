"""The messages between the supervisor and a worker."""

import msgspec

from distill_pipeline.core.messages.trajectory import ToolSchema
from distill_pipeline.core.outcomes import Attempt, Outcome
from distill_pipeline.core.records import CallRecord
from distill_pipeline.models.examples import RetrievedExample
from distill_pipeline.models.exchange import ModelRequest, ModelResponse
from distill_pipeline.rollout.grading.grader import GradingRules
from distill_pipeline.rollout.tool_records import ToolCallRecord, ToolReplayPolicy
from distill_pipeline.tasks import Task

TEARDOWN_SECONDS = 5  # between SIGTERM and SIGKILL


class WorkerSetup(msgspec.Struct):
    """The settings that a worker receives. They contain no key and no address."""

    agent: str | None
    agent_command: list[str]
    state_dir: str
    judge_model: str | None
    user_model: str | None
    student_id: str | None  # the model that receives its prompts in the form of the sft rows
    student_system_prompt: str | None
    rules: GradingRules
    distill: bool
    max_steps: int | None
    max_user_turns: int
    end_on_repeat: bool
    max_errors: int | None
    keep_unparsable: bool
    answer_needs_tool: bool
    task_memory_mb: int


class StartupReport(msgspec.Struct):
    """The result of importing the agent file."""

    import_dependencies: dict[str, str] = {}
    traceback: str = ""


class RevalidationSteps(msgspec.Struct, frozen=True, omit_defaults=True):
    """What remains to be done for a stored attempt."""

    must_compare: bool = False  # would the current agent send the model the same prompts?
    must_grade: bool = False
    may_keep_grade: bool = False  # if nothing that the grader used has changed
    grade_needs_replay: bool = False
    grade_needs_state: bool = False  # that replay must execute the tools
    changed_columns: list[str] = []
    edited_tools: list[str] = []
    has_teacher: bool = True  # the attempt's teacher can still be asked for a revision

    def get_compare_policy(self) -> ToolReplayPolicy:
        # Only a tool that holds state can have access to the task.
        return ToolReplayPolicy(edited_tools=self.edited_tools, retries_stateful=bool(self.changed_columns))


class WorkerRequest(msgspec.Struct, tag=True, omit_defaults=True):
    """An attempt to execute or, with `steps`, a stored attempt to revalidate."""

    task: Task
    outcome: Outcome
    agent_settings_version: str
    grader_settings_version: str
    grading_key: str
    steps: RevalidationSteps | None = None
    recorded_calls: list[CallRecord] = []  # the run's own
    borrowed_calls: list[CallRecord] = []  # those of the attempt that it replaces
    previous_attempt: Attempt | None = None  # the one that it resumes or replaces
    examples: list[RetrievedExample] = []
    tool_records: list[ToolCallRecord] = []
    tool_policy: ToolReplayPolicy = ToolReplayPolicy()
    compares_first_prompt: bool = False  # in a batch, set up the agent to see whether its first prompt differs
    describes_agent: bool = False  # in place of an attempt, return an AgentDescription
    is_verbose: bool = False  # print the agent's steps


class BatchRequest(msgspec.Struct, tag=True):
    """Many stored attempts, to be revalidated as far as that needs no model call, no tool and no full replay."""

    requests: list[WorkerRequest]


class AgentDescription(msgspec.Struct):
    """What an agent was observed to do up to its first model call."""

    system_prompt: str = ""
    tools: list[ToolSchema] = []
    columns_read: list[str] = []
    is_greedy: bool = False  # its request turns sampling off
    error: str = ""  # why it did not reach that call


class WorkerResult(msgspec.Struct, omit_defaults=True):
    outcome: Outcome
    remaining_steps: RevalidationSteps | None = None
    rerun_tool_call_count: int = 0
    agent: AgentDescription | None = None


class WorkerResponse(msgspec.Struct, tag=True):
    results: list[WorkerResult]
    must_retire_worker: bool = False  # it holds state that the next attempt must not receive


class ModelCallRequest(msgspec.Struct, tag=True):
    call_id: int
    request: ModelRequest


class ModelCallReply(msgspec.Struct):
    """With neither `response` nor `rejection`, the attempt gets no more calls."""

    call_id: int
    response: ModelResponse | None = None
    rejection: tuple[int, str] | None = None  # the status and the body with which the provider rejected the request


class TerminationNotice(msgspec.Struct, tag=True):
    """A worker's last message after SIGTERM."""

    tool_error: str
