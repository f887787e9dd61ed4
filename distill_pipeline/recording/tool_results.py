"""Capture each tool call's result. A ToolCallingAgent sends the model one text for all calls of a step."""

import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from smolagents import AgentAudio, AgentImage, ChatMessage, ToolCallingAgent
from smolagents.models import parse_json_if_needed

from distill_pipeline.core.records import RecordedToolResult
from distill_pipeline.core.text import to_json


class PendingToolCalls:
    """The tool calls of one recorded reply, until the agent has run them."""

    def __init__(self, model: object, reply: ChatMessage, call_index: int, results: list[RecordedToolResult]) -> None:
        self.model = model
        functions = [call.function for call in reply.tool_calls or []]
        self._calls = dict(enumerate((call.name, parse_json_if_needed(call.arguments) or {}) for call in functions))
        self._call_index = call_index
        self._results = results
        self._lock = threading.Lock()

    def claim(self, name: str, arguments: Any) -> Callable[[str, bool], None]:
        """Return a callback for this call's result. Call it before the tool, which may mutate `arguments`."""
        with self._lock:
            position = next((index for index, call in self._calls.items() if call == (name, arguments)), -1)
            self._calls.pop(position, None)

        def store_result(text: str, has_raised: bool) -> None:
            if position >= 0:
                self._results.append(RecordedToolResult(self._call_index, position, text, has_raised))

        return store_result


class ToolResultCollector:
    """Holds the results of the tool calls that the replies of `model` made, until the next record takes them."""

    def __init__(self, model: object) -> None:
        self._model = model
        self._results: list[RecordedToolResult] = []
        instrument_tool_calls()

    def track(self, reply: ChatMessage, call_index: int) -> None:
        """Expect the results of the calls in `reply`, whose record has `call_index`."""
        pending = PendingToolCalls(self._model, reply, call_index, self._results) if reply.tool_calls else None
        pending_tool_calls.set(pending)

    def peek_json(self) -> str:
        return to_json(self._results).decode()

    def take_json(self) -> str:
        results = self._results[:]
        del self._results[: len(results)]
        return to_json(results).decode()


# An agent runs its calls in the context in which it asked the model, or in copies of it.
pending_tool_calls: ContextVar[PendingToolCalls | None] = ContextVar("pending_tool_calls", default=None)


@functools.cache
def instrument_tool_calls() -> None:
    """Patch `ToolCallingAgent.execute_tool_call`, because a recorder has no reference to the agent."""
    execute = ToolCallingAgent.execute_tool_call

    @functools.wraps(execute)
    def execute_and_capture(agent: ToolCallingAgent, tool_name: str, arguments: Any) -> Any:
        pending = pending_tool_calls.get()
        if pending is None or pending.model is not agent.model:
            return execute(agent, tool_name, arguments)
        store_result = pending.claim(tool_name, arguments)
        try:
            result = execute(agent, tool_name, arguments)
        except Exception as error:
            store_result(str(error), True)
            raise
        if tool_name != "final_answer" and not isinstance(result, AgentImage | AgentAudio):
            store_result(str(result).strip(), False)
        return result

    ToolCallingAgent.execute_tool_call = execute_and_capture
