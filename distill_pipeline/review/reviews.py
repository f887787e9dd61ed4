"""Record a person's reviews. The page and the docs call a review a verdict."""

from distill_pipeline.core.human_reviews import HumanReview, ReviewDecision, append_reviews
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.review.errors import NotFoundError
from distill_pipeline.review.project import ReviewProject, RunTable
from distill_pipeline.review.run_store import RunRow, get_content_id

MAX_NOTE_CHARS = 2000


def find_runs(table: RunTable, run_ids: list[str]) -> list[RunRow]:
    """Return the rows of `run_ids`. Raise NotFoundError if any is unknown, so that no command is partly applied."""
    runs = {run["run_id"]: run for run in table.runs.filter(table.runs["run_id"].is_in(run_ids)).to_dicts()}
    if unknown_ids := [run_id for run_id in run_ids if run_id not in runs]:
        messages = [_describe_unknown_id(table, run_id) for run_id in unknown_ids]
        raise NotFoundError("\n".join([*messages, "No verdict was recorded."]))
    return list(runs.values())


def _describe_unknown_id(table: RunTable, unknown_id: str) -> str:
    if task_run_ids := ", ".join(table.runs.filter(task_id=unknown_id)["run_id"].head(10)):
        return f"'{unknown_id}' is a task. Name one of its runs: {task_run_ids}"
    return f"There is no run '{unknown_id}'."


def revert_review(project: ReviewProject, table: RunTable, run: RunRow, review_count: int) -> None:
    """Restore the decision and the note that `run` had when only `review_count` reviews existed."""
    earlier = table.rewind_reviews(review_count).get_run(run["run_id"])
    record_reviews(project, [run], earlier["review"] or "undone", earlier["review_note"] or "")


def record_reviews(project: ReviewProject, runs: list[RunRow], decision: ReviewDecision, note: str) -> None:
    """Append one review with `decision` and the redacted `note` for each of `runs`."""
    if len(note) > MAX_NOTE_CHARS:
        raise ConfigurationError(f"A note can have {MAX_NOTE_CHARS:,} characters at most. No verdict was recorded.")
    if empty_ids := [run["run_id"] for run in runs if not get_content_id(run)]:
        raise ConfigurationError(f"The run '{empty_ids[0]}' has no conversation to judge. No verdict was recorded.")
    note = project.redactor.redact_text(note.strip())
    reviews = [
        HumanReview(
            decision=decision,
            content_id=get_content_id(run),
            run_id=run["run_id"],
            task_id=run["task_id"],
            turns=run["turns"],
            note=note,
        )
        for run in runs
    ]
    append_reviews(project.state_directory.verdicts, reviews)
