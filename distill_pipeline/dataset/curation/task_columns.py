"""Join the tasks' own columns to their runs."""

from collections.abc import Iterable

import polars as pl
import polars.selectors as cs

from distill_pipeline.core.identity import compute_task_hash
from distill_pipeline.core.outcomes import read_outcomes
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.dataset.curation.costs import IS_OWN
from distill_pipeline.dataset.curation.schema import CURATED_COLUMNS
from distill_pipeline.tasks import Task, load_tasks

# In memory a task column has this prefix, so that it cannot collide with a working column or be parsed as a regex.
TASK_COLUMN_PREFIX = "task:"


def load_tasks_of_runs(settings: Settings, runs: pl.DataFrame, redactor: Redactor) -> list[Task]:
    """Return the configured tasks, and the stored copy of each task that has runs and has left its file."""
    if not settings.tasks:
        return []
    tasks = {redactor.redact_id(task.id): task for task in load_tasks(settings)}
    if missing_ids := set(runs.select(pl.col("task_id").filter(IS_OWN)).to_series()) - tasks.keys():
        outcomes, _ = read_outcomes(StateDirectory(settings.state_dir).outcomes)
        for stored in filter(None, (outcome.task for outcome in outcomes.values())):
            if (task_id := redactor.redact_id(stored.id)) in missing_ids:
                tasks[task_id] = Task(stored.id, stored.prompt, fields=stored.fields)
    return list(tasks.values())


def add_task_columns(runs: pl.DataFrame, tasks: list[Task], redactor: Redactor) -> pl.DataFrame:
    """Add the redacted `fields` of `tasks` to `runs`. They are null for a run of no task.

    An imported run must have the task's prompt as well as its id, since unrelated files number their tasks alike.
    """
    tasks = [task for task in tasks if task.fields]
    if not tasks:
        return runs
    # With the prompt, which may identify a value as a secret.
    rows = [fields for _, fields in redactor.redact([task.prompt, task.fields] for task in tasks)]
    columns = {
        TASK_COLUMN_PREFIX + public_name: _parse_numbers(pl.Series([row.get(name) for row in rows], dtype=pl.String))
        for name, public_name in _resolve_collisions(dict.fromkeys(name for row in rows for name in row)).items()
    }
    keys = {
        "task_id": [redactor.redact_id(task.id) for task in tasks],
        "prompt_hash": pl.Series([compute_task_hash(task.format_content()) for task in tasks], dtype=pl.UInt64),
    }
    runs = runs.join(pl.DataFrame(keys | columns), "task_id", "left", maintain_order="left")
    is_match = IS_OWN | (pl.col("task_hash") == pl.col("prompt_hash"))
    return runs.with_columns(pl.when(is_match).then(name).alias(name) for name in columns).drop("prompt_hash")


def get_task_columns(runs: pl.DataFrame) -> list[str]:
    """Return the names of the task columns of `runs`, as the curated table spells them."""
    return [name.removeprefix(TASK_COLUMN_PREFIX) for name in runs.columns if name.startswith(TASK_COLUMN_PREFIX)]


def to_curated_table(runs: pl.DataFrame) -> pl.DataFrame:
    """Select the documented columns of `runs`, then its task columns without their prefix."""
    names = {TASK_COLUMN_PREFIX + name: name for name in get_task_columns(runs)}
    return runs.select(*CURATED_COLUMNS, cs.starts_with(TASK_COLUMN_PREFIX)).rename(names)


def prefix_task_columns(table: pl.DataFrame) -> pl.DataFrame:
    """Invert the renaming of `to_curated_table`."""
    return table.rename({name: TASK_COLUMN_PREFIX + name for name in table.columns if name not in CURATED_COLUMNS})


def _resolve_collisions(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to itself, or to `task_<name>` if it is taken. Case is ignored, as SQL engines do."""
    names = [name for name in names if name]
    reserved, used = set(CURATED_COLUMNS), {name.lower() for name in names}
    public_names = {}
    for name in names:
        public_name = name
        if name.lower() in reserved or name == "*" or name.startswith("^"):  # polars parses these two as patterns
            while public_name.lower() in reserved | used:
                public_name = f"task_{public_name}"
        reserved.add(public_name.lower())
        public_names[name] = public_name
    return public_names


def _parse_numbers(texts: pl.Series) -> pl.Series:
    """Convert `texts` to numbers if that loses nothing, so "007" and "1.10" stay text. Empty cells become null."""
    filled = texts.replace("", None)
    for dtype in (pl.Int64, pl.Float64):
        numbers = filled.cast(dtype, strict=False)
        formatted = numbers.cast(pl.String)
        is_lossless = formatted.eq_missing(filled) | formatted.eq_missing(filled + ".0")
        if numbers.count() and is_lossless.all() and numbers.is_finite().all():
            return numbers
    return texts
