"""The `context` that the functions of an agent file receive, with the attempt's environment and work directory."""

import fcntl
import inspect
import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distill_pipeline.core.dependencies import ENVIRONMENT
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.models.exchange import ModelRequest, ModelResponse
from distill_pipeline.rollout.agent_loader import call_with_context
from distill_pipeline.rollout.directory import RolloutDirectory
from distill_pipeline.tasks import ADDITIONAL_ARGS_COLUMN, INPUT_FILES_COLUMN, Task, ToolCall

if TYPE_CHECKING:
    from distill_pipeline.rollout.workers.endpoint import AttemptEndpoint

TRANSCRIPT = "transcript"  # the label of what a replay restores without executing a tool
_LOCK_OFFSET = 1 << 31  # in the state directory's lock file, above the range that materializations lock

ChatMessages = list[dict[str, Any]]


class WorkerContext:
    """Implements `AttemptContext`. Reading an attribute passes its label to `on_access`."""

    def __init__(
        self,
        attempt_id: str,
        model_id: str,
        state_directory: RolloutDirectory,
        prompt: str,
        ask_user_model: Callable[[ChatMessages], str],
    ) -> None:
        self.attempt_id = attempt_id
        self.model_id = model_id
        self.endpoint: AttemptEndpoint | None = None
        self.complete_http_call: Callable[[ModelRequest], ModelResponse] | None = None  # while the agent may call
        self._ask_user_model = ask_user_model
        self.additional_args: dict[str, Any] = {}
        self.on_access: Callable[[str], None] = lambda label: None
        self.get_messages: Callable[[], ChatMessages] = list
        self.user_messages = [prompt]
        self.exit_stack = ExitStack()
        self._state_directory = state_directory
        self.recorded_tool_calls: list[ToolCall] = []
        self._environment: Any = None

    @property
    def environment(self) -> Any:
        self.on_access(ENVIRONMENT)
        return self._environment

    @property
    def work_directory(self) -> Path:
        self.on_access(ENVIRONMENT)
        return self._work_directory

    @property
    def user_message(self) -> str:
        self.on_access(TRANSCRIPT)
        return self.user_messages[-1]

    @property
    def messages(self) -> ChatMessages:
        self.on_access(TRANSCRIPT)
        return self.get_messages()

    @property
    def tool_calls(self) -> list[ToolCall]:
        self.on_access(TRANSCRIPT)
        return list(self.recorded_tool_calls)

    @property
    def base_url(self) -> str:
        return f"{self.anthropic_base_url}/v1"

    @property
    def anthropic_base_url(self) -> str:
        return self.get_endpoint().url

    @property
    def api_key(self) -> str:
        return self.get_endpoint().api_key

    def get_endpoint(self) -> AttemptEndpoint:
        """Start the attempt's HTTP endpoint at its first use."""
        from distill_pipeline.rollout.workers.endpoint import AttemptEndpoint  # smolagents alone needs no aiohttp

        if not self.endpoint:
            if not self.complete_http_call:
                raise ConfigurationError("context.base_url and context.api_key work only while the agent runs.")
            self.endpoint = AttemptEndpoint(self.model_id, self.complete_http_call)
        return self.endpoint

    def close_endpoint(self) -> None:
        self.complete_http_call = None
        if self.endpoint:
            self.endpoint.close()

    def ask_user_model(self, messages: ChatMessages) -> str:
        return self._ask_user_model(messages)

    def add_task_inputs(self, task: Task, column_names: list[str]) -> None:
        """Fill `additional_args` from the columns of `task` that are meant for it."""
        if ADDITIONAL_ARGS_COLUMN in column_names and (text := task[ADDITIONAL_ARGS_COLUMN]):
            arguments = None
            with suppress(ValueError):
                arguments = json.loads(text)
            if not isinstance(arguments, dict):
                raise ValueError(f"the column {ADDITIONAL_ARGS_COLUMN} must hold a JSON object, not {text!r}")
            self.additional_args |= arguments
        if INPUT_FILES_COLUMN in column_names and (text := task[INPUT_FILES_COLUMN]):
            paths = [Path(name.strip()).expanduser() for name in re.split(r"[;\n]", text) if name.strip()]
            if len({path.name for path in paths}) < len(paths):
                raise ValueError(f"two files in the column {INPUT_FILES_COLUMN} have the same name: {text!r}")
            copies = [path.copy_into(self.work_directory) for path in paths]
            self.additional_args[INPUT_FILES_COLUMN] = list(map(str, copies))

    def create_environment(self, function: Callable[..., Any], task: Task) -> None:
        """Call `function`, which yields or returns the environment. `exit_stack` tears it down."""
        value = call_with_context(function, task, context=self)
        if inspect.isgenerator(value):
            generator, value = value, next(value)
            self.exit_stack.callback(next, generator, None)  # as with a pytest fixture, no error is thrown into it
        elif isinstance(value, AbstractContextManager) and inspect.isgeneratorfunction(inspect.unwrap(function)):
            value = self.exit_stack.enter_context(value)
        self._environment = value

    @cached_property
    def _work_directory(self) -> Path:
        # It is removed last, since the environment's teardown may use it.
        outer_stack = ExitStack()
        directory = outer_stack.enter_context(_create_work_directory(self._state_directory, self.attempt_id))
        outer_stack.push(self.exit_stack.pop_all())
        self.exit_stack.push(outer_stack)
        return directory


@contextmanager
def _create_work_directory(state_directory: RolloutDirectory, attempt_id: str) -> Iterator[Path]:
    """The path is the same in every replay, because recorded replies may contain it."""
    directory = state_directory.work / attempt_id
    with (state_directory.root / "lock").open("a") as lock_file:
        # `plan` takes no other lock, and may set up the same attempt.
        fcntl.lockf(lock_file, fcntl.LOCK_EX, 1, _LOCK_OFFSET + zlib.crc32(attempt_id.encode()))
        shutil.rmtree(directory, ignore_errors=True)  # of a killed worker
        directory.mkdir(mode=0o700, parents=True)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
