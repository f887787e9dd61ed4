"""Run one agent on the messages of one conversation."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Protocol

import smolagents.agents
import yaml
from smolagents import (
    ActionStep,
    AgentImage,
    AgentParsingError,
    AgentText,
    ChatMessage,
    LogLevel,
    Model,
    RunResult,
    TaskStep,
    Tool,
)

from distill_pipeline.core import identity
from distill_pipeline.core.messages.trajectory import ToolSchema
from distill_pipeline.core.progress import format_count
from distill_pipeline.errors import ExpectedToolError
from distill_pipeline.models.long_results import truncate_tool_results
from distill_pipeline.rollout.agent_loader import call_with_context, get_agent_function
from distill_pipeline.rollout.workers.context import ChatMessages
from distill_pipeline.rollout.workers.protocol import WorkerSetup
from distill_pipeline.rollout.workers.task_images import load_task_images
from distill_pipeline.rollout.workers.tool_calls import ToolCallLog
from distill_pipeline.tasks import AttemptContext, Task

_tool_logs: list[ToolCallLog] = []  # that of the agent that is running, if any


class AttemptEnded(BaseException):
    """The attempt is not worth another call. It is no Exception, whose text smolagents would send to the model."""


class AgentRunner(Protocol):
    model_options: str  # the hash of the options that the agent set on the model
    observes_tool_calls: bool  # they go through a ToolCallLog, so a replay need not execute them
    step_count: int

    def run_turn(self, user_message: str) -> Any:
        """Return the agent's answer to `user_message`. A later turn continues the conversation."""

    def check_progress(self) -> None:
        """Raise AttemptEnded if the agent should get no further model call."""

    def get_messages(self) -> ChatMessages:
        """Return the conversation so far, in the shape of the `tools` config."""

    def list_tools(self) -> list[ToolSchema]:
        """Return the tools that the agent is known to have, except `final_answer`."""

    def has_unparsable_reply(self) -> bool: ...

    def close(self) -> None: ...


def check_steps(setup: WorkerSetup, steps: Sequence[object], error_count: int) -> None:
    """Raise AttemptEnded if the last of this turn's `steps` equal those before them, or if too many steps failed."""
    lengths = range(1, len(steps) // 2 + 1)
    if setup.end_on_repeat and any(steps[-length:] == steps[-2 * length : -length] for length in lengths):
        raise AttemptEnded("Ended for repeating its last steps word for word (end_on_repeat).")
    if setup.max_errors and error_count >= setup.max_errors:
        raise AttemptEnded(f"Ended after {format_count(setup.max_errors, 'failed step')} (max_errors).")


class SmolagentsRunner:
    """Runs the agent that `build_agent` returns."""

    observes_tool_calls = True

    def __init__(
        self,
        setup: WorkerSetup,
        task: Task,
        context: AttemptContext,
        model: Model,
        tool_log: ToolCallLog,
        is_verbose: bool,
    ) -> None:
        self.step_count = 0
        self._setup, self._context, self._tool_log = setup, context, tool_log
        self._is_first_turn, self._task_images = True, load_task_images(task)
        build_agent = get_agent_function(setup.agent, task, "build_agent")
        self._agent = call_with_context(build_agent, model, task, context=context)
        for agent in _walk_agents(self._agent):
            if agent.model is not model:
                raise TypeError("every agent must use the model given to build_agent, or its calls go unrecorded")
            agent.logger.level = LogLevel.INFO if is_verbose else LogLevel.OFF  # the log is slower than a step
            agent.step_callbacks.register(ActionStep, _accept_expected_error)
            agent.step_callbacks.register(ActionStep, truncate_tool_results)
        options = {name: repr(value).partition(" at 0x")[0] for name, value in model.kwargs.items()}
        self.model_options = identity.compute_version(options=options) if options else ""

    def run_turn(self, user_message: str) -> Any:
        options: dict[str, Any] = {"max_steps": self._setup.max_steps}
        if not self._is_first_turn:
            options["reset"] = False
        elif self._context.additional_args:
            options["additional_args"] = dict(self._context.additional_args)
        if self._is_first_turn and self._task_images:
            options["images"] = self._task_images
        self._is_first_turn = False
        _tool_logs[:] = [self._tool_log]
        try:
            answer = self._agent.run(user_message, **options)
        finally:
            _tool_logs.clear()
            self.step_count += max(0, getattr(self._agent, "step_number", 0) - 1)
        answer = answer.output if isinstance(answer, RunResult) else answer
        return str(answer) if isinstance(answer, str) else answer

    def check_progress(self) -> None:
        steps = self._agent.memory.steps
        turn_start = max((index for index, step in enumerate(steps) if isinstance(step, TaskStep)), default=0)
        error_count = sum(step.error is not None for step in _select_actions(steps))
        check_steps(self._setup, list(map(_summarize_step, _select_actions(steps[turn_start:]))), error_count)

    def get_messages(self) -> ChatMessages:
        messages = [{"role": "system", "content": self._agent.memory.system_prompt.system_prompt}]
        for step in self._agent.memory.steps:
            if isinstance(step, TaskStep):
                messages.append({"role": "user", "content": step.task})
            elif isinstance(step, ActionStep):
                messages += _to_messages(step)
        return messages

    def list_tools(self) -> list[ToolSchema]:
        tools = {name: tool for agent in _walk_agents(self._agent) for name, tool in agent.tools.items()}
        return [smolagents.models.get_tool_json_schema(tools[name]) for name in tools if name != "final_answer"]

    def has_unparsable_reply(self) -> bool:
        return any(isinstance(step.error, AgentParsingError) for step in _select_actions(self._agent.memory.steps))

    def close(self) -> None:
        """Stop a sandboxed executor, which would otherwise outlive the attempt."""
        if hasattr(self._agent, "cleanup"):
            self._agent.cleanup()


def patch_smolagents() -> None:
    """Send every tool call through the running agent's `ToolCallLog`, and make agents cheaper to create."""
    call_tool = Tool.__call__

    @functools.wraps(call_tool)
    def call_through_log(tool: Tool, *arguments: Any, sanitize_inputs_outputs: bool = False, **options: Any) -> Any:
        def execute() -> Any:
            result = call_tool(tool, *arguments, sanitize_inputs_outputs=sanitize_inputs_outputs, **options)
            return result.to_raw() if isinstance(result, AgentText) else result

        if tool.name == "final_answer" or not _tool_logs or _tool_logs[0].is_inside_call():
            return execute()
        is_one_dict = (
            len(arguments) == 1 and isinstance(arguments[0], dict) and arguments[0].keys() <= tool.inputs.keys()
        )
        named = (
            arguments[0] if is_one_dict and not options else dict(zip(tool.inputs, arguments, strict=False)) | options
        )
        try:
            return _tool_logs[0].call(tool.name, named, execute, _holds_state(tool))
        except ExpectedToolError as refusal:
            if not sanitize_inputs_outputs:  # generated code must not continue as if the call had succeeded
                raise
            return str(refusal)

    Tool.__call__ = call_through_log
    # smolagents parses its YAML prompts and compiles their templates for every agent, which takes most of the CPU
    # time of an attempt. Both functions are pure.
    parse = lru_cache(maxsize=16)(yaml.safe_load)
    smolagents.agents.yaml = SimpleNamespace(safe_load=lambda text: copy.deepcopy(parse(text)))
    smolagents.agents.Template = lru_cache(maxsize=64)(smolagents.agents.Template)
    smolagents.models.deepcopy = _copy_messages
    # It also imports torch, where that is installed, only to test whether an answer or a tool's result is a tensor.
    convert = smolagents.agents.handle_agent_output_types

    def convert_unless_builtin(output: Any, output_type: str | None = None) -> Any:
        is_builtin = isinstance(output, int | float | list | tuple | dict | None) and output_type != "string"
        return output if is_builtin else convert(output, output_type)

    smolagents.agents.handle_agent_output_types = smolagents.tools.handle_agent_output_types = convert_unless_builtin
    for agent_class in (smolagents.CodeAgent, smolagents.ToolCallingAgent):
        agent_class(tools=[], model=Model())


def _copy_messages(value: Any) -> Any:
    """Return `copy.deepcopy(value)`. The messages that each model call copies need only two levels."""
    if not (
        isinstance(value, list)
        and all(isinstance(item, ChatMessage) and isinstance(item.content, list) for item in value)
    ):
        return copy.deepcopy(value)
    return [dataclasses.replace(message, content=[dict(part) for part in message.content]) for message in value]


def _holds_state(tool: Tool) -> bool:
    """Return whether `tool` has instance attributes or is a closure."""
    function = getattr(tool.forward, "__wrapped__", tool.forward)
    return bool(vars(tool).keys() - {"is_initialized"} or getattr(function, "__closure__", None))


def _accept_expected_error(step: ActionStep) -> None:
    """Turn an ExpectedToolError that ended a step's code into that step's observation."""
    error: BaseException | None = step.error
    while error and not isinstance(error, ExpectedToolError):
        error = error.__context__
    if error:
        logs = step.observations or "Execution logs:\n"
        step.error, step.observations = None, f"{logs}Last output from code snippet:\n{error}"


def _to_messages(step: ActionStep) -> ChatMessages:
    if step.model_output_message is None:  # the marker of the forced answer at max_steps
        return [{"role": "assistant", "content": str(step.action_output)}] if step.action_output else []
    reply = {"role": "assistant", "content": step.model_output or ""}
    feedback = "\n".join(filter(None, [step.observations, step.error and f"Error:\n{step.error}"]))
    if not (calls := step.model_output_message.tool_calls):
        return [reply] if step.is_final_answer else [reply, {"role": "user", "content": feedback}]
    reply["tool_calls"] = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.function.name, "arguments": call.function.arguments},
        }
        for call in calls
    ]
    # The model received one text for all the calls of the step.
    results = [
        {"role": "tool", "content": feedback, "tool_call_id": call.id, "name": call.function.name} for call in calls
    ]
    return [reply] if step.is_final_answer else [reply, *results]


def _select_actions(steps: list[Any]) -> list[ActionStep]:
    return [step for step in steps if isinstance(step, ActionStep)]


def _summarize_step(step: ActionStep) -> object:
    calls = [(call.name, call.arguments) for call in step.tool_calls or []]
    images = [image.to_raw() if isinstance(image, AgentImage) else image for image in step.observations_images or []]
    return step.model_output, calls, step.observations, str(step.error), images


def _walk_agents(agent: Any) -> Iterator[Any]:
    if not hasattr(agent, "managed_agents"):
        raise TypeError(f"build_agent must return a smolagents agent, not {type(agent).__name__}")
    yield agent
    for managed_agent in agent.managed_agents.values():
        yield from _walk_agents(managed_agent)
