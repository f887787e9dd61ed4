"""Record the tool calls of one execution of an agent, and answer repeated ones from their records."""

import ast
import builtins
import itertools
import re
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from distill_pipeline.core.dependencies import ENVIRONMENT, EXTERNAL
from distill_pipeline.core.messages.failures import is_failed_result
from distill_pipeline.errors import ExpectedToolError, InvalidToolCallError
from distill_pipeline.rollout.grading.answers import format_answer, to_literal, to_stable_text
from distill_pipeline.rollout.tool_records import ToolCallRecord, ToolReplayPolicy
from distill_pipeline.rollout.workers.instrumentation import AccessLog
from distill_pipeline.rollout.workers.mcp_errors import observe_mcp_errors
from distill_pipeline.rollout.workers.user_code import UserCode, has_process_state
from distill_pipeline.tasks import ToolCall

MAX_ERROR_CHARS = 300
MAX_RESULT_CHARS = 2_000_000
_OWN_MODULES = ("distill_pipeline.rollout.", "__main__", "importlib.")
_TOKEN = re.compile(r"[\w-]{4,}")


class ToolCallLog:
    def __init__(
        self,
        run_id: str,
        recorded: list[ToolCallRecord],
        policy: ToolReplayPolicy,
        user_code: UserCode,
        write_record: Callable[[ToolCallRecord], None],
        count_model_calls: Callable[[], int],
    ) -> None:
        self.calls: list[ToolCall] = []
        self.records: list[ToolCallRecord] = []
        self.access_logs: dict[str, AccessLog] = defaultdict(AccessLog)  # of the executed calls, by tool name
        self.setup_paths: set[str] = set()  # the files that the attempt's setup wrote
        self.skipped_state: set[str] = set()  # labels of the state that recorded calls wrote, and that is now missing
        self.skipped_count = self.rerun_count = 0
        self.error = self.traceback = ""  # of the first error that may not be the model's fault
        self.running_tools: dict[int, str] = {}  # by thread id
        self._run_id = run_id
        self._recorded = recorded
        self._unused = list(recorded)
        self._executed = policy.select_executed(recorded)
        self._policy = policy
        self._user_code = user_code
        self._write_record = write_record
        self._count_model_calls = count_model_calls
        self._counter = itertools.count()

    def discard_recorded(self) -> None:
        """Execute every later call. A reply that was not replayed asks for new calls, even if they look the same."""
        self._unused = []

    def is_inside_call(self) -> bool:
        """Return whether this thread is executing a tool. A tool that it calls is part of that call."""
        return threading.get_ident() in self.running_tools

    def call(self, name: str, arguments: dict[str, Any], execute: Callable[[], Any], holds_state: bool) -> Any:
        """Return the result of `execute()`, or the recorded one. `holds_state` marks a closure or an instance."""
        blank = ToolCallRecord(
            run_id=self._run_id,
            call_index=next(self._counter),
            name=name,
            arguments=to_stable_text(repr(arguments)),
            result="",
            is_stateful=holds_state,
        )
        recorded = self._take_recorded(blank)
        if recorded and recorded not in self._executed:
            record, result = recorded, _restore_result(recorded)
            self.skipped_count += 1
            self.skipped_state.update(recorded.state_written, [ENVIRONMENT] * recorded.is_stateful)
        else:
            self.rerun_count += recorded is not None
            record, result = self._execute(blank, execute)
            if recorded and self._policy.reuses_result(recorded) and not record.is_error:
                if record.result != recorded.result:
                    self.error = self.error or f"{name} returned another result when its state was rebuilt"
                record, result = recorded, _restore_result(recorded)
        record = replace(record, run_id=self._run_id, call_index=blank.call_index)
        self.records.append(record)
        self._write_record(record)
        has_failed = record.is_error or (bool(record.exception_types) and not isinstance(result, ExpectedToolError))
        self.calls.append(ToolCall(name, arguments, str(result) if record.exception_types else result, has_failed))
        if record.is_error and not self.error:
            verb = f"raised {record.exception_types[0]}:" if record.exception_types else "returned"
            self.error = f"{name} {verb} {result}"[:MAX_ERROR_CHARS]
        if record.exception_types:
            raise result
        return result

    def describe_interruption(self) -> str:
        """Return the tool error of an attempt that is killed now. A tool that has not returned counts as one."""
        return self.error or next((f"{name} did not return" for name in self.running_tools.values()), "")

    def has_same_calls(self, edited_tools: list[str]) -> bool:
        """Return whether the same tools were called and failed as recorded, and `edited_tools` returned the same."""

        def summarize(records: list[ToolCallRecord]) -> list[tuple[str, list[str], bool, str]]:
            return sorted(
                (each.name, each.exception_types[:1], each.is_error, each.result if each.name in edited_tools else "")
                for each in records
            )

        return summarize(self.records) == summarize(self._recorded)

    def has_new_error(self) -> bool:
        return sum(each.is_error for each in self.records) > sum(each.is_error for each in self._recorded)

    def has_error_in(self, tool_names: list[str]) -> bool:
        return any(each.is_error and each.name in tool_names for each in self.records)

    def has_lost_token(self, text: str) -> bool:
        """Return whether `text` has a token, such as a generated id, of a recorded result that no new result has."""
        recorded, new = ("\n".join(each.result for each in records) for records in (self._recorded, self.records))
        return bool(set(_TOKEN.findall(text)) & set(_TOKEN.findall(recorded)) - set(_TOKEN.findall(new)))

    def _take_recorded(self, call: ToolCallRecord) -> ToolCallRecord | None:
        for record in self._unused:
            if (record.name, record.arguments) == (call.name, call.arguments):
                self._unused.remove(record)
                return record
        return None

    def _execute(self, call: ToolCallRecord, execute: Callable[[], Any]) -> tuple[ToolCallRecord, Any]:
        log, model_call_count = AccessLog(), self._count_model_calls()
        self.running_tools[threading.get_ident()] = call.name
        try:
            with self._user_code.instrumentation.observe_thread(log), observe_mcp_errors() as mcp_errors:
                result = execute()
            is_error = any(mcp_errors) or _is_error_result(result)
            call = replace(call, result=to_literal(result, MAX_RESULT_CHARS), is_error=is_error)
        except Exception as error:
            result, types = error, [kind.__name__ for kind in type(error).__mro__]
            # A TypeError that no function of the tool raised means that the model passed wrong arguments.
            is_wrong_call = type(error) is TypeError and not log.functions and " argument" in str(error)
            is_error = not (isinstance(error, ExpectedToolError | InvalidToolCallError) or is_wrong_call)
            call = replace(call, result=repr(str(error)), exception_types=types, is_error=is_error)
            if is_error and not self.traceback:
                self.traceback = format_user_traceback(error)
        finally:
            del self.running_tools[threading.get_ident()]
        with self._user_code.instrumentation.observe_thread(AccessLog()):
            state = self._user_code.find_written_labels(log, checks_all_globals=False)
            resets_with_attempt = ENVIRONMENT in state or not self.setup_paths.isdisjoint(log.find_written_paths())
        self.access_logs[call.name].update(log)
        if self._count_model_calls() > model_call_count:  # a replay must execute the tool to reach those calls
            call = replace(call, result="")
        # A library that reached a service is taken for its client.
        local_state = {label for label in state if not (EXTERNAL in state and label.startswith("library:"))}
        is_stateful = call.is_stateful or resets_with_attempt or has_process_state(local_state)
        return replace(call, is_stateful=is_stateful, state_written=sorted(state)), result


def format_user_traceback(error: BaseException) -> str:
    """Return the traceback of `error` from the first frame outside the worker's own code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _is_error_result(result: Any) -> bool:
    return isinstance(result, str | dict) and is_failed_result(format_answer(result))


def _restore_result(record: ToolCallRecord) -> Any:
    """Return the recorded result, or an exception with the recorded class name, built-in base and message."""
    value = ast.literal_eval(record.result)
    if not record.exception_types:
        return value
    known_types = vars(builtins) | {"ExpectedToolError": ExpectedToolError}
    base = next(known_types[name] for name in record.exception_types if name in known_types and "Group" not in name)
    kind: Any = type(record.exception_types[0], (base,), {"__str__": lambda _: value})
    return kind.__new__(kind, value)
