"""Format runs as text, for the commands `show` and `runs`."""

import re
from collections.abc import Iterator

import polars as pl

from distill_pipeline.core.text import to_json
from distill_pipeline.review.conversations import TurnView
from distill_pipeline.review.errors import TableNotReadyError
from distill_pipeline.review.labels import describe_reason, describe_review_effect, format_status, format_usd
from distill_pipeline.review.project import ReviewProject, RunTable
from distill_pipeline.review.run_details import load_run_details
from distill_pipeline.review.run_store import RunRow, format_source_lines, get_task_values
from distill_pipeline.review.search import RunPreview
from distill_pipeline.review.tasks import TaskCatalog

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LIST_COLUMNS = {"RUN": "run_id", "TASK": "task_id", "DATASET": "reject_reason", "REVIEW": "review", "TURNS": "turns"}


def replace_control_characters(text: str) -> str:
    """Replace the characters with which a model's `text` could send escape sequences to the terminal."""
    return _CONTROL_CHARACTER.sub("\ufffd", text.replace("\r\n", "\n"))


def format_run_or_task(project: ReviewProject, run_or_task_id: str) -> str:
    """Format the run with this id, or the current run of the task with this id."""
    tasks, redacted_id = TaskCatalog(project), project.redactor.redact_id(run_or_task_id)
    try:
        table = project.get_table()
    except TableNotReadyError:  # the first materialization failed, and the user needs the cause
        if not (attempt := tasks.get_latest_attempt(redacted_id)):
            raise
        lines = [f"Task     {redacted_id}", f"Outcome  {format_status(attempt.status)}. {attempt.note}"]
        return replace_control_characters("\n".join([*lines, *_format_traceback(attempt.traceback)]))
    if redacted_id in table.runs["run_id"]:
        lines = list(_format_run(project, tasks, table, table.get_run(redacted_id)))
    elif (task := tasks.get_task(table, redacted_id)).notice:
        lines = [f"Task     {task.id}", f"Outcome  {format_status(task.status)}. {task.notice}"]
        if task.runs.height:
            lines.append(f"Earlier  {', '.join(task.runs['run_id'].head(20))}")
        if attempt := tasks.get_latest_attempt(redacted_id):
            lines += _format_traceback(attempt.traceback)
    else:
        lines = list(_format_run(project, tasks, table, task.runs.row(0, named=True)))
    return replace_control_characters("\n".join(lines))


def _format_run(project: ReviewProject, tasks: TaskCatalog, table: RunTable, run: RunRow) -> Iterator[str]:
    details, reason = load_run_details(project, tasks, table, run), run["reject_reason"]
    grading, conversation = details.grading, details.conversation
    other_ids = table.runs.filter(pl.col("run_id") != run["run_id"], task_id=run["task_id"])["run_id"].head(20)
    score = "" if run["score"] is None else f", score {run['score']:g}"
    review = [
        run["review"] and f"{run['review']}.",
        run["review_note"],
        describe_review_effect(run),
    ]
    fields = {
        "Run": run["run_id"],
        "Task": run["task_id"] + (f" (its other runs: {', '.join(other_ids)})" if len(other_ids) else ""),
        "Outcome": f"{format_status(run['status'])}{score}. {grading.note}",
        "Answer": grading.answer,
        "Expected": grading.expected,
        "Dataset": f"rejected as {reason}: {describe_reason(reason)}" if reason else f"kept, in {run['split']}",
        "Repeats": run["duplicate_of"],
        "Parent": run["parent_run_id"],
        "Tools": ", ".join(run["tools_called"] or []),
        "Columns": ", ".join(f"{name} = {value}" for name, value in get_task_values(run).items()),
        "Review": " ".join(filter(None, review)),
        "Teacher": run["model_id"],
        "Tokens": f"{run['tokens']:,}" + ("" if run["usd"] is None else f", {format_usd(run['usd'])}"),
        "Raw": f"{run['source_path']}, {format_source_lines(run)}",
        "Problem": details.load_error,
    }
    yield from (f"{name:9}{value}" for name, value in fields.items() if value)
    yield from _format_turns(conversation.turns, conversation.system)
    for child in conversation.children:
        yield "\n══ another conversation of this run ══"
        yield from _format_turns(child.turns, child.system)
    yield from _format_turns(grading.side_calls)
    yield from _format_traceback(grading.traceback)


def _format_traceback(traceback: str) -> list[str]:
    return ["\n── traceback ──", traceback] if traceback else []


def _format_turns(turns: list[TurnView], system: str = "") -> Iterator[str]:
    for turn in [TurnView("system", system), *turns] if system else turns:
        yield f"\n── {turn.role}{f' (no loss: {turn.mask_reason})' if turn.mask_reason else ''} ──"
        yield from filter(None, [turn.reasoning and f"<think>\n{turn.reasoning}\n</think>", turn.text])
        for call in turn.calls:
            yield f"→ {call.name} {to_json(call.arguments).decode()}"
            yield from [] if call.result is None else [f"← {call.result}"]


def format_run_list(runs: pl.DataFrame, previews: dict[int, RunPreview], terminal_width: int) -> str:
    """Format one line per run. Ids are never truncated, so that they can be copied."""
    rows = [[*_LIST_COLUMNS, "TEXT"]]
    for run in runs.iter_rows(named=True):
        title, snippet = previews.get(run["text_key"], RunPreview())
        run["reject_reason"] = run["reject_reason"] or "kept"
        cells = ["-" if run[column] is None else str(run[column]) for column in _LIST_COLUMNS.values()]
        rows.append([" ".join(replace_control_characters(cell).split()) for cell in [*cells, snippet or title]])
    widths = [max(len(row[index]) for row in rows) + 2 for index in range(len(_LIST_COLUMNS))]
    text_width = max(40, terminal_width - sum(widths))
    lines = ("".join(map(str.ljust, row, widths, strict=False)) + row[-1][:text_width] for row in rows)
    return "\n".join(map(str.rstrip, lines))
