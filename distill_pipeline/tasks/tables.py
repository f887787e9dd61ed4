"""Tasks that are the rows of a table."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from distill_pipeline.core import identity
from distill_pipeline.core.tables import MissingColumnsError, Table, normalize_text, read_table_with_columns
from distill_pipeline.errors import InputError
from distill_pipeline.tasks.task import Task

ColumnNames = Mapping[Any, str]  # the user's name for id, prompt or expected


def read_task_table(path: Path, names: ColumnNames) -> Table:
    try:
        return read_table_with_columns(path, [normalize_text(names.get("prompt", "prompt"))])
    except MissingColumnsError as error:
        if "prompt" not in names:
            advice = 'If it has another name, say so: task_columns = { prompt = "question", expected = "answer" }'
            raise MissingColumnsError(f"{error} {advice}") from None
        with suppress(InputError):  # one file may use the default names while another needs `task_columns`
            return read_table_with_columns(path, ["prompt"])
        raise


def parse_task_rows(table: Table, names: ColumnNames) -> Iterator[tuple[str, Task]]:
    """Yield the location and the task of each row."""
    indexes = [_find_column(table, role, names) for role in ("id", "prompt", "expected")]
    id_index, prompt_index, expected_index = indexes
    assert prompt_index is not None
    if not table.rows:
        raise InputError(f"{table.name}: has a header and no tasks.")
    other_columns = [(index, name) for index, name in enumerate(table.columns) if index not in indexes]
    key_counts: Counter[str] = Counter()
    location_prefix = f"{table.name}, row "
    for number, cells in table.rows:
        location, prompt = f"{location_prefix}{number}", cells[prompt_index].strip()
        fields = {name: cells[index].strip() for index, name in other_columns}
        if id_index is None:  # named after the prompt and its images, so that the order of the rows does not matter
            image_names = [("image", name) for name in Task("", prompt, fields=fields).image_names]
            key = identity.compute_task_key(prompt, image_names)
            key_counts[key] = count = key_counts[key] + 1
            task_id = key[:12] + (f"-{count}" if count > 1 else "")
        else:
            task_id = cells[id_index].strip()
        if not task_id or not prompt:
            raise InputError(f"{location}: the {'prompt' if task_id else 'id'} is empty.")
        expected = "" if expected_index is None else cells[expected_index].strip()
        yield location, Task(task_id, prompt, expected, fields)


def _find_column(table: Table, role: str, names: ColumnNames) -> int | None:
    for name in (names.get(role, role), role):
        if (index := table.find_column(name)) is not None:
            return index
    if role in names:
        raise InputError(
            f"{table.name}: has no column '{names[role]}' (task_columns). Found: {', '.join(table.columns)}."
        )
    return None
