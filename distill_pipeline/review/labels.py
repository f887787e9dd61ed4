"""Format values and the state of a run in the plain words that the page and the terminal show."""

import json
from datetime import datetime
from typing import Any

from distill_pipeline.core.progress import STATUS_LABELS
from distill_pipeline.dataset.curation.rules import REASONS_LIFTED_BY_APPROVAL
from distill_pipeline.dataset.curation.schema import REJECT_REASONS
from distill_pipeline.review.costs import CostSummary
from distill_pipeline.review.run_store import RunRow

_REASON_LABELS = {"not_passed": "did not pass", "failed": "error"}
_REASON_DESCRIPTIONS = {
    "not_passed": "Its grader or its source says that it did not solve the task.",
    "failed": "It ended in an error of the provider or the pipeline, which says nothing about the answer.",
}


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_number(value: int | None) -> str:
    return "–" if value is None else f"{value:,}"


def format_usd(value: float) -> str:
    return "under $0.0001" if 0 < value < 0.0001 else f"${value:,.{4 if 0 < value < 1 else 2}f}"


def format_cost(cost: CostSummary) -> str:
    if not cost.unpriced_count:
        return format_usd(cost.usd)
    return f"over {format_usd(cost.usd)}" if cost.usd >= 0.0001 else "no price"


def format_share(count: int, total: int) -> str:
    """Return a percentage that is 0% or 100% only if that is exact."""
    if not total:
        return "–"
    return f"{min(max(count / total, 0.01), 0.99) if 0 < count < total else count / total:.0%}"


def format_short_path(path: str, max_chars: int = 36) -> str:
    """Shorten `path` at its start, since paths differ at their end."""
    if len(path) <= max_chars:
        return path
    _, slash, names = (tail := path[1 - max_chars :]).partition("/")
    return f"…/{names}" if slash else f"…{tail}"


def format_timestamp(value: datetime | str) -> str:
    return f"{str(value)[:16].replace('T', ' ')} UTC"


def format_status(status: str | None) -> str:
    return STATUS_LABELS.get(status, status.lower()) if status else "not known"


def format_reason(reject_reason: str | None) -> str:
    return _REASON_LABELS.get(reject_reason or "", (reject_reason or "kept").replace("_", " "))


def describe_reason(reject_reason: str) -> str:
    return (_REASON_DESCRIPTIONS.get(reject_reason) or REJECT_REASONS.get(reject_reason, "")).replace("`", "")


def get_blocking_reject_reason(run: RunRow) -> str | None:
    """Return the reject reason that an approval of `run` would not lift, if one is known."""
    return run["defect"] if run["reject_reason"] in REASONS_LIFTED_BY_APPROVAL else run["reject_reason"]


def describe_review_effect(run: RunRow) -> str:
    """Return what the review of `run` does to the dataset, or "" if there is nothing to add."""
    if run["review"] == "approved" and (reason := get_blocking_reject_reason(run)):
        return f"It stays out all the same. {describe_reason(reason)}"
    if not run["is_pending"]:
        return ""
    if run["review"] == "rejected":
        return "The next materialization leaves it out, with every run that has the same text."
    if run["review"] == "approved":
        return "It counts as passed from the next materialization on."
    return "Its verdict was undone. The next materialization goes by the grader again."
