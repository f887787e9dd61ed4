"""The lines of tool_calls.ndjson, and the rule for which recorded tool calls a replay executes again."""

import msgspec

from distill_pipeline.core.records import FORMAT_VERSION


class ToolCallRecord(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One tool call. A later line with the same `run_id` and `call_index` replaces it."""

    format_version: int = FORMAT_VERSION
    run_id: str
    call_index: int
    name: str
    arguments: str
    result: str  # Python source of the result or of the exception's message; empty if it is no literal
    exception_types: list[str] = []  # the names of the exception's class and of its base classes
    is_error: bool = False  # an exception or an error result that may not be the model's fault
    is_stateful: bool = False  # it may have changed state that ends with its attempt
    state_written: list[str] = []


class ToolReplayPolicy(msgspec.Struct, frozen=True, omit_defaults=True):
    """By default, a replay executes no tool."""

    rebuilds_state: bool = False  # execute stateful calls, but return their recorded results
    # Each of these selects calls that are executed and return their new results.
    retries_all: bool = False
    retries_errors: bool = False
    retries_stateful: bool = False
    edited_tools: list[str] = []

    def reuses_result(self, record: ToolCallRecord) -> bool:
        is_retried = (self.retries_errors and record.is_error) or (self.retries_stateful and record.is_stateful)
        return bool(record.result) and not (self.retries_all or is_retried or record.name in self.edited_tools)

    def select_executed(self, records: list[ToolCallRecord]) -> list[ToolCallRecord]:
        """Return those of `records` that a replay executes. A stateful call needs the state of the earlier ones."""
        needs_state = self.rebuilds_state or any(each.is_stateful and not self.reuses_result(each) for each in records)
        return [each for each in records if not self.reuses_result(each) or (needs_state and each.is_stateful)]
