"""A line of outcomes.ndjson, ours or Tablassert's."""

from typing import Annotated, Self

import msgspec

Count = Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]


class _ToolCallCounts(msgspec.Struct):
    failed: Count | None = None
    wrong: Count | None = None


class _AttemptCost(msgspec.Struct):
    tokens: tuple[Count, Count] = (0, 0)
    usd: float | None = None


class OutcomeLine(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """All keys are declared, so that none is lost because it first appears late in a file."""

    format_version: int = 0
    run_id: str | None = None
    task_id: str | None = None
    pmc_id: str | None = None
    timestamp: str | None = None
    run_status: str | None
    reason: str | None = None
    is_rescued: bool = False
    is_sample: bool = False
    call_indexes: list[Count] | None = None
    unrecorded_calls: Count = 0
    license: str | None = None
    agent_version: str | None = None
    grader_version: str | None = None
    steps: Count | None = None
    coverage_history_len: Count | None = None
    score: float | None = None
    judge_score: float | None = None
    coverage_pct: float | None = None
    best_coverage: float | None = None
    biolink_valid_pct: float | None = None
    biolink_valid_pct_strict: float | None = None
    demoted_edge_pct: float | None = None
    qc_pass_rate: float | None = None
    node_count: Count | None = None
    edge_count: Count | None = None
    unresolved_count: Count | None = None
    provenance_ok: bool | None = None
    failed_tool_calls: Count | None = None
    wrong_tool_calls: Count | None = None
    usd: float | None = None
    paid_tokens: Count | None = None
    tool_calls: _ToolCallCounts | None = None  # nested structs are not columns
    attempt: _AttemptCost | None = None

    def flatten(self) -> Self:
        self.task_id = self.task_id or self.pmc_id
        if self.tool_calls:
            self.failed_tool_calls, self.wrong_tool_calls = self.tool_calls.failed, self.tool_calls.wrong
        if self.attempt:
            self.usd, self.paid_tokens = self.attempt.usd, sum(self.attempt.tokens)
        return self
