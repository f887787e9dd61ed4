"""Run an agent that calls the gateway over HTTP: the agent file's `run_agent`, or `agent_command`."""

import asyncio
import inspect
import json
import os
import re
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from distill_pipeline.core.messages.trajectory import ToolSchema
from distill_pipeline.errors import ConfigurationError, RunError
from distill_pipeline.models.session import GatewaySession
from distill_pipeline.rollout.agent_loader import call_with_context, get_agent_function
from distill_pipeline.rollout.workers import transcript
from distill_pipeline.rollout.workers.context import ChatMessages, WorkerContext
from distill_pipeline.rollout.workers.protocol import WorkerSetup
from distill_pipeline.rollout.workers.runner import AttemptEnded, check_steps
from distill_pipeline.rollout.workers.task_images import load_task_images
from distill_pipeline.rollout.workers.tool_calls import MAX_ERROR_CHARS, ToolCallLog
from distill_pipeline.tasks import Task

MAX_STDERR_CHARS = 1500


class AgentCommandError(RunError):
    """`agent_command` could not be started, or exited with an error."""


class HttpAgentRunner(ABC):
    """An `AgentRunner` that knows its agent only from the calls in `session`. Each call is a step."""

    model_options = ""
    observes_tool_calls = False

    def __init__(
        self,
        setup: WorkerSetup,
        task: Task,
        context: WorkerContext,
        session: GatewaySession,
        tool_log: ToolCallLog,
        is_verbose: bool,
    ) -> None:
        self.step_count = 0
        self._setup, self._task, self._context = setup, task, context
        self._session, self._tool_log = session, tool_log
        self._is_verbose = is_verbose
        load_task_images(task)  # the agent sends them itself, but no call is paid for one that cannot be published
        self._endpoint = context.get_endpoint()

    def run_turn(self, user_message: str) -> Any:
        try:
            answer = self._run_agent(user_message)
        finally:
            self.step_count = len(self._session.records)
            self._tool_log.calls[:] = transcript.list_tool_calls(self._session.records)
        if not (self._endpoint.call_count or self._session.records):
            raise ConfigurationError(
                "the agent sent no call to the gateway, so nothing was recorded. Give its client context.base_url "
                "and context.api_key, or for a command {base_url} and the variable OPENAI_API_KEY"
            )
        return answer

    def check_progress(self) -> None:
        call_count, max_steps = self._endpoint.call_count, self._setup.max_steps
        if max_steps and call_count > max_steps:
            raise AttemptEnded(f"Ended at max_steps = {max_steps}.")
        steps = transcript.list_steps(self._session.latest_prompt)
        error_count = sum(step.has_failed for step in steps)
        check_steps(self._setup, steps[max(0, len(steps) - call_count + 1) :], error_count)

    def get_messages(self) -> ChatMessages:
        return transcript.build_messages(self._session.records)

    def list_tools(self) -> list[ToolSchema]:
        return json.loads(max((record.tools for record in self._session.records), key=len, default="[]"))

    def has_unparsable_reply(self) -> bool:
        return False

    def close(self) -> None:  # noqa: B027 (only a command has a process to stop)
        pass

    @abstractmethod
    def _run_agent(self, user_message: str) -> Any: ...


class FunctionRunner(HttpAgentRunner):
    def run_turn(self, user_message: str) -> Any:
        """A failed call of the user's own tools may not be the model's fault. That of a program's shell usually is."""
        try:
            return super().run_turn(user_message)
        finally:
            if call := next((call for call in self._tool_log.calls if call.is_error), None):
                self._tool_log.error = f"{call.name} returned {call.result}"[:MAX_ERROR_CHARS]

    def _run_agent(self, user_message: str) -> Any:
        run_agent = get_agent_function(self._setup.agent, self._task, "run_agent")
        answer = call_with_context(run_agent, self._task, context=self._context)
        return asyncio.run(answer) if inspect.iscoroutine(answer) else answer


class CommandRunner(HttpAgentRunner):
    _process: subprocess.Popen[bytes] | None = None

    def _run_agent(self, user_message: str) -> str:
        arguments = self._build_arguments(user_message)
        self._endpoint.on_interruption = self.close  # many programs retry any error for minutes
        # Files, because a process that the command leaves in the background would keep a pipe open.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            try:
                # It stays in the worker's process group, which is killed with the worker.
                self._process = subprocess.Popen(
                    arguments,
                    cwd=self._context.work_directory,
                    env=self._build_variables(),
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=None if self._is_verbose else stderr,
                )
            except (OSError, ValueError) as error:  # also a prompt that is too long for an argument, or has a NUL
                raise AgentCommandError(f"agent_command could not be started: {error}") from None
            exit_code = self._process.wait()
            stdout.seek(0), stderr.seek(0)
            output, errors = (file.read().decode(errors="replace").strip() for file in (stdout, stderr))
        if exit_code:
            raise AgentCommandError(f"agent_command exited with {exit_code}: {(errors or output)[-MAX_STDERR_CHARS:]}")
        return output

    def close(self) -> None:
        """Kill the command and its descendants, also those that started a session of their own."""
        if self._process and self._process.returncode is None:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(self._process.pid)
                for process in [root, *root.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()

    def _build_arguments(self, user_message: str) -> list[str]:
        """Fill in the placeholders in one pass, so that a placeholder inside the prompt stays text."""
        values = {
            "{prompt}": user_message,
            "{base_url}": self._context.base_url,
            "{model_id}": self._context.model_id,
            "{project_directory}": str(Path.cwd()),
            "{image}": "",
        }
        pattern = re.compile("|".join(map(re.escape, values)))
        command: list[str] = []
        for text in self._setup.agent_command:
            for image_path in self._task.images if "{image}" in text else [""]:  # once for each image
                values["{image}"] = str(image_path)
                command.append(pattern.sub(lambda match: values[match[0]], text))
        program, *arguments = command
        # A relative path is relative to the project, not to the work directory.
        return [str(Path(path).absolute()) if (path := shutil.which(program)) else program, *arguments]

    def _build_variables(self) -> dict[str, str]:
        context = self._context
        return os.environ | {
            "OPENAI_BASE_URL": context.base_url,
            "OPENAI_API_BASE": context.base_url,  # LiteLLM's and LangChain's name
            "OPENAI_API_KEY": context.api_key,
            "ANTHROPIC_BASE_URL": context.anthropic_base_url,
            "ANTHROPIC_API_BASE": context.anthropic_base_url,
            "ANTHROPIC_API_KEY": context.api_key,
            "PWD": str(context.work_directory),
        }
