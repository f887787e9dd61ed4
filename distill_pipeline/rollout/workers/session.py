"""One execution of an agent in a worker: its environment, its conversation, and what it was observed to use."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from distill_pipeline.core.dependencies import SETTINGS_KEY, decode_dependencies, encode_dependencies
from distill_pipeline.core.messages.parsing import get_content_text
from distill_pipeline.core.outcomes import Attempt, Outcome
from distill_pipeline.core.storage import append_line
from distill_pipeline.core.text import to_json
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.models.exchange import ModelRequest, ModelResponse
from distill_pipeline.models.session import GatewaySession
from distill_pipeline.models.supervised_model import SupervisedModel
from distill_pipeline.recording.call_log import CallLog
from distill_pipeline.recording.student_prompts import StudentPromptBuilder
from distill_pipeline.rollout.agent_loader import AGENT_FUNCTIONS, call_with_context, get_agent_function, load_agent
from distill_pipeline.rollout.grading.answers import format_answer
from distill_pipeline.rollout.task_columns import compute_column_hashes, observe_columns
from distill_pipeline.rollout.tool_records import ToolCallRecord, ToolReplayPolicy
from distill_pipeline.rollout.workers.context import ChatMessages, WorkerContext
from distill_pipeline.rollout.workers.http_runners import CommandRunner, FunctionRunner, HttpAgentRunner
from distill_pipeline.rollout.workers.instrumentation import AccessLog
from distill_pipeline.rollout.workers.protocol import WorkerRequest, WorkerSetup
from distill_pipeline.rollout.workers.replay import ResumedRun
from distill_pipeline.rollout.workers.runner import AgentRunner, SmolagentsRunner
from distill_pipeline.rollout.workers.simulated_user import simulate_user_reply
from distill_pipeline.rollout.workers.tool_calls import ToolCallLog
from distill_pipeline.rollout.workers.user_code import UserCode, compute_version_label
from distill_pipeline.tasks import USER_INSTRUCTIONS_COLUMN, Task

CallModel = Callable[[ModelRequest], ModelResponse]
_HTTP_RUNNERS: dict[str, type[HttpAgentRunner]] = {"run_agent": FunctionRunner, "agent_command": CommandRunner}


class AttemptSession:
    """Executes the agent at most once, so that no execution receives the state of another."""

    def __init__(self, setup: WorkerSetup, user_code: UserCode, request: WorkerRequest, call_model: CallModel) -> None:
        self.setup = setup
        self.user_code = user_code
        self.request = request
        self.state_directory = user_code.state_directory
        self.run = ResumedRun(self.state_directory, request.outcome, request.recorded_calls, request.borrowed_calls)
        self.agent_calls = self._own_calls = GatewaySession(self.run)
        self.runner: AgentRunner | None = None
        self.tool_log: ToolCallLog | None = None
        self.environment_log, self.agent_log = AccessLog(), AccessLog()
        self.state_written: set[str] = set()
        self.context = WorkerContext(
            request.outcome.run_id,
            request.outcome.model_id,
            self.state_directory,
            request.task.prompt,
            self._ask_user_model,
        )
        self._call_model = call_model
        self._columns_read: set[str] = set()
        self._task = observe_columns(request.task, self._columns_read)
        self._user_route: tuple[GatewaySession, CallModel] = (self._own_calls, self.call_model)

    def call_model(self, request: ModelRequest) -> ModelResponse:
        if self.tool_log:
            self.tool_log.discard_recorded()
        return self._call_model(request)

    def set_up(self, run: CallLog, call_model: CallModel, policy: ToolReplayPolicy) -> AgentRunner:
        """Create the environment and the agent. Its model calls go to `run`, and to `call_model` if not recorded."""
        setup, request, context = self.setup, self.request, self.context
        observe, model_id = self.user_code.instrumentation.observe, request.outcome.model_id
        # A replay leaves the stored tool calls as they are.
        write_record = self.write_tool_record if run is self.run else lambda record: None
        self.tool_log = ToolCallLog(
            request.outcome.run_id,
            request.tool_records,
            policy,
            self.user_code,
            write_record,
            lambda: len(run.call_indexes),
        )
        student = StudentPromptBuilder(setup.student_system_prompt) if model_id == setup.student_id else None
        calls = self.agent_calls = GatewaySession(run, student=student, examples=request.examples)
        self._user_route = (calls, call_model)

        def call_unless_ended(model_request: ModelRequest) -> ModelResponse:
            if self.runner:
                self.runner.check_progress()
            return call_model(model_request)

        def complete_http_call(model_request: ModelRequest) -> ModelResponse:
            response = calls.complete(model_request, call_unless_ended)
            if request.is_verbose:
                print(
                    f"Call {response.call_index}:",
                    response.content,
                    *(call["function"] for call in response.tool_calls),
                )
            return response

        context.recorded_tool_calls, context.complete_http_call = self.tool_log.calls, complete_http_call
        with observe(self.environment_log):
            context.add_task_inputs(self._task, list(request.task.fields))
            if create_environment := get_agent_function(setup.agent, request.task, "create_environment"):
                context.create_environment(create_environment, self._task)
        with observe(self.agent_log):
            if runner_class := _HTTP_RUNNERS.get(select_runner_kind(setup)):
                self.runner = runner_class(setup, self._task, context, calls, self.tool_log, request.is_verbose)
            else:
                model = SupervisedModel(model_id, "agent", calls, call_unless_ended)
                self.runner = SmolagentsRunner(setup, self._task, context, model, self.tool_log, request.is_verbose)
        context.get_messages = self.runner.get_messages
        self.tool_log.setup_paths = self.environment_log.find_written_paths() | self.agent_log.find_written_paths()
        return self.runner

    def run_conversation(self) -> Any:
        """Alternate between the agent and its user, and return the agent's last answer."""
        assert self.runner
        answers, user_messages = [], self.context.user_messages
        with self.user_code.instrumentation.observe(self.agent_log):
            while True:
                try:
                    answers.append(self.runner.run_turn(user_messages[-1]))
                finally:
                    if self.context.endpoint:  # an interruption replaces the error that the agent's SDK raised for it
                        self.context.endpoint.finish_turn()
                if len(answers) > self.setup.max_user_turns or (reply := self._get_user_reply(answers)) is None:
                    return answers[-1]
                user_messages.append(reply)

    def end_execution(self) -> None:
        """Note which state the execution left. Call it before the grader can change any."""
        self.context.close_endpoint()
        self._user_route = (self._own_calls, self.call_model)
        self._columns_read = set(self._columns_read)
        self.agent_log.update(self.environment_log)
        records = self.tool_log.records if self.tool_log else []
        self.state_written = self.user_code.find_written_labels(self.agent_log).union(
            self.user_code.find_changed_import_files(), *(record.state_written for record in records)
        )

    def get_columns_read(self, previous: Attempt | None, is_partial: bool = False) -> dict[str, str]:
        """Hash the columns that were read. If part of `previous` was not executed, its columns count too."""
        names = set(self._columns_read) - {"prompt"}
        if previous and (is_partial or (self.tool_log and self.tool_log.skipped_count)):
            names |= previous.columns_read.keys()
        task = self.request.task
        return compute_column_hashes(task, sorted(names & {"id", "expected"} if task.folder else names))

    def get_agent_dependencies(self) -> str:
        dependencies = self.user_code.get_dependencies(self.agent_log, AGENT_FUNCTIONS, self.state_written)
        return encode_dependencies(dependencies | {SETTINGS_KEY: self.request.agent_settings_version})

    def get_tool_dependencies(self, previous: Attempt | None) -> dict[str, str]:
        """Return what each tool that was called depends on. A stateful tool depends on `create_environment` too."""
        assert self.tool_log
        user_code, found = self.user_code, {}
        stateful_tools = {record.name for record in self.tool_log.records if record.is_stateful}
        for name in sorted({record.name for record in self.tool_log.records}):
            stored = decode_dependencies(previous.tool_dependencies.get(name, "") if previous else "")
            log = self.tool_log.access_logs[name]
            dependencies = user_code.compute_digests(stored) | user_code.get_code_dependencies(log)
            if name in stateful_tools:
                seed_files = {f"file:{path}" for path in self.environment_log.signatures} - self.state_written
                dependencies |= user_code.get_code_dependencies(self.environment_log)
                dependencies |= user_code.compute_digests(seed_files)
            if dependencies:
                found[name] = encode_dependencies(dependencies)
        return found

    def add_agent_version(self, outcome: Outcome) -> Outcome:
        version = compute_version_label(self.request.agent_settings_version, self.user_code.agent_digest)
        return replace(outcome, agent_version=version)

    def write_tool_record(self, record: ToolCallRecord) -> None:
        if self.setup.distill and record not in self.request.tool_records:
            try:
                append_line(self.state_directory.tool_calls, to_json(record))
            except OSError:
                self.run.unrecorded_calls += 1

    def ask_model(self, purpose: str, prompt: str) -> tuple[str, list[int]]:
        """Return the reply of the judge or of the revision, and the indexes of its records."""
        model_id = self.setup.judge_model if purpose == "judge" else self.request.outcome.model_id
        known_count = len(self.run.call_indexes)
        reply = self._generate(
            model_id or "", purpose, [{"role": "user", "content": prompt}], self._own_calls, self.call_model
        )
        return reply, self.run.call_indexes[known_count:] if self.setup.distill else []

    def close(self) -> None:
        """Stop the agent, tear down the environment and remove the work directory."""
        with self.context.exit_stack as stack:
            stack.callback(self.context.close_endpoint)
            if self.runner:
                self.runner.close()

    def _get_user_reply(self, answers: list[Any]) -> str | None:
        task: Task = self._task
        if get_user_reply := get_agent_function(self.setup.agent, task, "get_user_reply"):
            reply = call_with_context(get_user_reply, task, answers[-1], context=self.context)
            if not isinstance(reply, str | None):
                raise TypeError(f"get_user_reply must return a str or None, not {reply!r}")
            return reply
        if USER_INSTRUCTIONS_COLUMN not in self.request.task.fields or not self.setup.user_model:
            return None
        if not (instructions := task[USER_INSTRUCTIONS_COLUMN]):
            return None
        texts = list(map(format_answer, answers))
        return simulate_user_reply(instructions, self.context.user_messages, texts, self._ask_user_model)

    def _ask_user_model(self, messages: ChatMessages) -> str:
        if not self.setup.user_model:
            raise ConfigurationError("context.ask_user_model needs the setting user_model.")
        return self._generate(self.setup.user_model, "user", messages, *self._user_route)

    def _generate(
        self, model_id: str, purpose: str, messages: ChatMessages, calls: GatewaySession, call_model: CallModel
    ) -> str:
        model = SupervisedModel(model_id, purpose, calls, call_model)
        return get_content_text(model.generate(messages).content)


def select_runner_kind(setup: WorkerSetup) -> str:
    """Return what runs the agent: "agent_command", "run_agent" or "build_agent"."""
    if setup.agent_command:
        return "agent_command"
    kinds = [name for name in ("run_agent", "build_agent") if setup.agent and hasattr(load_agent(setup.agent), name)]
    if setup.agent and not kinds:
        raise ConfigurationError(
            f"{setup.agent} has no function build_agent(model, task) or run_agent(task, context), "
            "and agent_command is not set."
        )
    return kinds[0] if kinds else "build_agent"


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
