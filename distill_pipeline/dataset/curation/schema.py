"""The curated table's columns. The Parquet file, the UI and the docs all take them from here."""

from collections.abc import Sequence

from distill_pipeline.core.progress import format_count
from distill_pipeline.ingest.formats.records import SCORE_COLUMNS

VISION_IS_OFF = "has_images"

# name: (polars type, description)
CURATED_COLUMNS = {
    "run_id": ("String", "One attempt at one task. Unique in the table."),
    "task_id": ("String", "The task, or the article."),
    "is_generated": ("Boolean", "The teacher wrote its task (`generated_task_count`)."),
    "reject_reason": ("String", "The first rule that rejects the run. Null if it is kept."),
    "duplicate_of": ("String", "The run that a duplicate or a near duplicate repeats."),
    "parent_run_id": ("String", "The conversation that a sub-agent, a fork or a continuation belongs to."),
    "review": ("String", "A person's verdict: approved or rejected. Null without one."),
    "review_note": ("String", "The note with that verdict."),
    "split": ("String", "train or validation."),
    "status": ("String", "The run's own status. Null if the files do not prove one."),
    "reason": ("String", "What the grader, the judge or the error said."),
    "outcome_from": ("String", "'outcome line', 'outcomes table', 'judge' or 'state.json'."),
    "model_id": ("String", "The teacher."),
    "agent_version": ("String", "A hash of the agent's code, for runs that this pipeline made."),
    "grader_version": ("String", "A hash of the code that graded it."),
    "started": ("Datetime", "When its first call was answered, in UTC."),
    "source_root": ("String", "Its entry in `sources`, such as a directory of logs."),
    "source_path": ("String", "The raw file."),
    "source_line": ("Int64", "The 1-based line of its last agent call there."),
    "calls": ("Int64", "Its lines, of every purpose."),
    "turns": ("Int64", "The agent's replies."),
    "errors": ("Int64", "Steps that ended in an error."),
    "image_count": ("Int64", "The stored images that the model saw."),
    "redacted_turns": ("Int64", "Replies that became context, because a redacted value first appears in them."),
    "input_tokens": ("Int64", "As the provider counted them."),
    "output_tokens": ("Int64", "As the provider counted them; estimated where the source has no count."),
    "conversation_tokens": ("Int64", "The length of the conversation, estimated at four characters a token."),
    "target_tokens": ("Int64", "The same estimate for its targets."),
    "tools_called": ("List", "The names of the tools that it called."),
    "tools_declared": ("List", "The names of the tools that it was offered."),
    "undeclared_tools": ("List", "The tools that it called and whose schemas its log lacks."),
    "context_gap": ("String", "What its log omits or holds in an unknown form. No later reply is a target."),
    "paid_tokens": ("Int64", "What this project bought for it. A replayed call is free. Null for an imported run."),
    "usd": ("Float64", "What its calls cost. Null for an imported run, and without prices."),
    "is_rescued": ("Boolean", "The answer that was graded last was not the agent's own."),
    "license": ("String", "Of an article that was fetched from PMC."),
    "score": ("Float64", "The grader's score, or the source's numeric outcome."),
    "judge_score": ("Float64", "The judge's score."),
    **SCORE_COLUMNS,
}

# reason: what it means. A run gets the first that applies.
REJECT_REASONS = {
    "sample": "A run of the made-up sample, in a state directory that has other work.",
    "withdrawn": "Its task is listed in `withdraw`, or it repeats a run of such a task.",
    "test_task": "It has the id or the prompt of a test task, or its task was generated from one.",
    "repeats_given_task": "Its task is generated, and `tasks` now has the same prompt.",
    "rejected_in_review": "A person rejected this conversation.",
    "unjudged": "Its source gives no verdict, and neither the judge nor a person has.",
    "unknown_outcome": "The files do not prove how this run ended.",
    "superseded": "Its task's prompt or files have changed since.",
    "not_graded": "The grader has changed, and the run could not be graded again.",
    "failed": "FAILED: our side or the provider broke.",
    "unverified": "Its task is generated, and neither agreement nor the judge verified its answer.",
    "not_passed": "Its status is not in `passed_statuses`.",
    "no_calls": "No agent call was recorded.",
    "rescued": "It passed with an answer that a revision made, not the agent.",
    "incomplete": "One of its calls is missing from the file.",
    "several_conversations": "One run holds several separate conversations.",
    "has_media": "It has audio, video, a file, an image that was never stored, or one in a system turn or a reply.",
    "unanswered_call": "Some calls of a turn have a result, and others have none.",
    "cut_off_reply": "A reply hit the token limit or broke off.",
    "empty_reply": "A reply was empty.",
    "unparsable_reply": "The agent could not parse a reply.",
    "context_gap": "It has no target before its log omits something. The column `context_gap` says what.",
    "no_target": "Each of its replies is masked or failed.",
    "no_target_after_redaction": "Each of its targets is the first to hold a redacted value.",
    "missing_image": "The file of one of its images does not exist.",
    "damaged_image": "One of its images cannot be decoded as PNG, JPEG, WebP or GIF.",
    "oversized_image": "One of its images has over 20 MiB or 40 million pixels, or all together have over 256 MiB.",
    "has_images": "The model saw images, and `formats` lacks `vision`.",
    "filtered": "It does not meet `filter`, or it repeats a run that `filter` leaves out by its id.",
    "contaminated": "It quotes the `decontaminate` file.",
    "too_long": "It is longer than `token_limit`.",
    "split_conflict": "Its task id is in one split and its task text in the other.",
    "duplicate": "It repeats a kept run exactly, or is another log of that run.",
    "near_duplicate": "It is as similar to a kept run as `near_duplicates` says.",
    "not_best": "Its task has `best_n` better runs.",
    "group_limit": "One of its groups already has as many runs as `group_limits` allows.",
}


def format_vision_advice(rejected: dict[str, int], formats: Sequence[str]) -> str:
    """Return the setting that publishes the runs which `rejected` counts as VISION_IS_OFF, or "" if it has none."""
    if not (run_count := rejected.get(VISION_IS_OFF)):
        return ""
    names = ", ".join(f'"{name}"' for name in [*formats, "vision"])
    return (
        f"To publish {format_count(run_count, 'run')} with images, set formats = [{names}]. That costs no call. "
        "Images are not redacted, so look at them first with `distill-pipeline review`."
    )
