"""List each task with its attempts, or with the reason why it has none."""

import mmap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from distill_pipeline.core.outcomes import PENDING, RUNNING, SUPERSEDED
from distill_pipeline.core.storage import read_state
from distill_pipeline.core.text import to_json
from distill_pipeline.errors import PipelineError
from distill_pipeline.review.caching import cache_last_result
from distill_pipeline.review.errors import NotFoundError
from distill_pipeline.review.markup import contains_phrase
from distill_pipeline.review.project import ReviewProject, RunTable
from distill_pipeline.review.run_store import get_file_signature
from distill_pipeline.review.search import MAX_TITLE_CHARS
from distill_pipeline.tasks import Task, load_tasks
from distill_pipeline.tasks.generated import list_generated_tasks, read_writer_calls

_STATE_SCHEMA = dict.fromkeys(["task_id", "status", "note"], pl.String)
_REASON = pl.col("reject_reason")
_STATUS_REASONS = ["not_passed", "unverified", "failed", "not_graded", "superseded", "unknown_outcome"]
_EXCLUSION = pl.when(_REASON.null_count() == 0).then(_REASON.filter(~_REASON.is_in(_STATUS_REASONS)).first())
_STATUS_NOTICES = {
    PENDING: "It waits for the next materialization.",
    RUNNING: "It is running now, or was when a materialization was stopped.",
}


@dataclass
class TaskView:
    id: str
    prompt: str
    expected: str
    status: str | None
    exclusion: str | None  # the reject reason, if no run is kept and `status` does not say why
    runs: pl.DataFrame  # the current one first
    notice: str  # why it has no run, or that its current run is not in the table yet


@dataclass
class LatestAttempt:
    status: str
    note: str
    traceback: str


class TaskCatalog:
    """Joins the configured tasks, state.json and the curated table on the redacted task id."""

    def __init__(self, project: ReviewProject) -> None:
        self._project = project

    def get_configured_tasks(self) -> dict[str, Task]:
        """Return the tasks of the `tasks` setting and the generated ones by id. Their text is not redacted."""
        return self._load_tasks(self._get_task_file_signatures())

    def get_task(self, table: RunTable, task_id: str) -> TaskView:
        task, state = self.get_configured_tasks().get(task_id), self._get_states().get(task_id, {})
        is_current = pl.col("run_id") == str(state.get("run_id"))
        order = [is_current, pl.col("status").ne_missing(SUPERSEDED), "started", "source_path", "source_line"]
        runs = table.runs.filter(task_id=task_id).sort(order, descending=True, nulls_last=True)
        if not (task or state or runs.height):
            raise NotFoundError(f"There is no run or task '{task_id}'.")
        status = state.get("status") or (runs["status"][0] if runs.height else PENDING)
        notice = ""
        if state.get("run_id") and runs.filter(is_current).is_empty():
            notice = "Its latest attempt is not in the curated table yet. Materialize curated_table to read it here."
        elif runs.is_empty():
            notice = _explain_missing_run(status, str(state.get("notes") or ""))
        texts = [task.prompt, task.expected] if task else ["", ""]
        ((prompt, expected, notice),) = self._project.redactor.redact([[*texts, notice]])
        return TaskView(task_id, prompt, expected, status, runs.select(_EXCLUSION).item(), runs, notice)

    def get_latest_attempt(self, task_id: str) -> LatestAttempt | None:
        """Return what state.json and the outcomes say of `task_id`. It needs no curated table."""
        if not (state := self._get_states().get(task_id)):
            return None
        outcome = read_stored_outcome(self._project.state_directory.outcomes, str(state.get("run_id")))
        ((note, traceback),) = self._project.redactor.redact([[str(state.get("notes") or ""), outcome.traceback]])
        return LatestAttempt(str(state.get("status")), note, traceback)

    def get_overview(self, table: RunTable) -> pl.DataFrame:
        """Return one row per task: task_id, status, exclusion, attempt_count, kept_count and an unredacted note."""
        state_signature = get_file_signature(self._project.state_directory.state)
        return self._build_overview(table, state_signature, self._get_task_file_signatures())

    @cache_last_result
    def _build_overview(self, table: RunTable, *file_signatures: object) -> pl.DataFrame:
        states = dict.fromkeys(self.get_configured_tasks(), (PENDING, ""))
        for task_id, state in self._get_states().items():
            states[task_id] = str(state.get("status")), str(state.get("notes") or "")
        known = pl.DataFrame([(task_id, *state) for task_id, state in states.items()], _STATE_SCHEMA, orient="row")
        is_kept = pl.col("reject_reason").is_null()
        attempted = table.runs.group_by("task_id", maintain_order=True).agg(
            pl.col("status").sort_by(~is_kept, maintain_order=True).first(),
            exclusion=_EXCLUSION,
            attempt_count=pl.len(),
            kept_count=is_kept.sum(),
        )
        tasks = known.join(attempted, "task_id", "full", coalesce=True, maintain_order="left_right")
        counts = pl.col("attempt_count", "kept_count").fill_null(0)
        status = pl.coalesce("status", "status_right")
        return tasks.select("task_id", status, "exclusion", pl.col("note").fill_null(""), counts)

    def search_tasks(self, overview: pl.DataFrame, phrase: str) -> pl.DataFrame:
        """Return the rows of `overview` with `phrase` in the id or in the redacted note."""
        pattern = f"(?i){pl.escape_regex(phrase)}"
        is_id_match = pl.col("task_id").str.contains(pattern)
        candidates = self.describe_tasks(overview.filter(~is_id_match, pl.col("note").str.contains(pattern)))
        task_ids = [task["task_id"] for task in candidates if contains_phrase(task["notice"], phrase)]
        return overview.filter(is_id_match | pl.col("task_id").is_in(task_ids))

    def describe_tasks(self, overview: pl.DataFrame) -> list[dict[str, Any]]:
        """Return the rows of `overview` with a redacted `title` and `notice` in place of `note`."""
        rows, tasks = overview.to_dicts(), self.get_configured_tasks()
        for row in rows:
            task, note = tasks.get(row["task_id"]), row.pop("note")
            notice = note if row["attempt_count"] else _explain_missing_run(row["status"], note)
            ((title, row["notice"]),) = self._project.redactor.redact([[task.prompt if task else "", notice]])
            row["title"] = title[:MAX_TITLE_CHARS]
        return rows

    @cache_last_result
    def _load_tasks(self, file_signatures: object) -> dict[str, Task]:
        with suppress(PipelineError):  # runs are readable without their tasks, and a materialization reports the error
            tasks = load_tasks(self._project.settings) + list_generated_tasks(
                read_writer_calls(self._project.state_directory)
            )
            return {self._project.redactor.redact_id(task.id): task for task in tasks}
        return {}

    def _get_states(self) -> dict[str, Any]:
        return self._read_states(get_file_signature(self._project.state_directory.state))

    @cache_last_result
    def _read_states(self, file_signature: object) -> dict[str, Any]:
        records = read_state(self._project.state_directory.state)["records"]
        return {self._project.redactor.redact_id(task_id): record for task_id, record in records.items()}

    def _get_task_file_signatures(self) -> tuple[object, ...]:
        paths = [Path(entry).expanduser() for entry in self._project.settings.tasks]
        return tuple(map(get_file_signature, [*paths, self._project.state_directory.generated_tasks]))


def _explain_missing_run(status: str, note: str) -> str:
    return " ".join(filter(None, [note, _STATUS_NOTICES.get(status)])) or "No call was recorded."


class StoredOutcome(msgspec.Struct):
    """The fields of an outcome line that the curated table lacks."""

    answer: str = ""
    traceback: str = ""


def read_stored_outcome(outcomes_path: Path, run_id: str) -> StoredOutcome:
    """Return the last line of `run_id` in `outcomes_path`."""
    if not (outcomes_path.exists() and outcomes_path.stat().st_size):
        return StoredOutcome()
    with outcomes_path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        if (offset := data.rfind(b'"run_id":' + to_json(run_id))) >= 0:
            with suppress(msgspec.DecodeError):
                line = data[data.rfind(b"\n", 0, offset) + 1 : data.find(b"\n", offset)]
                return msgspec.json.decode(line, type=StoredOutcome)
    return StoredOutcome()
