"""A source's `outcomes`: a table with an id and a grade in each row."""

from functools import cache
from pathlib import Path

import polars as pl

from distill_pipeline.core.tables import Table, read_tables, validate_table
from distill_pipeline.errors import InputError
from distill_pipeline.ingest.rows import hash_name
from distill_pipeline.ingest.runs.store_tables import StoreTables
from distill_pipeline.ingest.verdicts import SourceLabel, parse_label

_ID_COLUMNS = (
    "id",
    "run_id",
    "trace_id",
    "traceId",
    "session_id",
    "sessionId",
    "conversation_id",
    "custom_id",
    "task_id",
    "file",
)
_OUTCOME_COLUMNS = ("outcome", "passed", "pass", "verdict", "status", "success", "correct", "reward", "score", "value")


def apply_outcome_tables(runs: pl.DataFrame, tables: StoreTables) -> pl.DataFrame:
    """Add `table_status` and `table_score`. Of the ids that name a run, the most specific one counts."""
    if not any(source.outcomes for source in tables.settings):
        return runs
    read_labels = cache(_read_labels)
    is_matched: dict[Path, bool] = {}
    found: list[SourceLabel] = []
    for number, run_id, ids, family, *task_ids in runs.select(
        "source", "run_id", "ids", "family", "task_id", "family_task_id"
    ).rows():
        label: SourceLabel = None, None
        if (source := tables.settings[number]).outcomes:
            labels = read_labels(source.outcomes, source.outcome, source.pass_value)
            file_name = tables.index.sources[number].file.path.rpartition("/")[2]
            keys = [hash_name(run_id), *ids, *family, *map(hash_name, [*task_ids, file_name, file_name.split(".")[0]])]
            label = next((labels[key] for key in keys if key in labels), label)
            is_matched[source.outcomes] = is_matched.get(source.outcomes) or label[0] is not None
        found.append(label)
    for path in [path for path, has_match in is_matched.items() if not has_match]:
        tables.log(f"outcomes: none of the ids in {path} names a run of its source.")
    return runs.hstack(pl.DataFrame(found, {"table_status": pl.String, "table_score": pl.Float64}, orient="row"))


def _read_labels(path: Path, column: str | None, pass_value: str | float | None) -> dict[int, SourceLabel]:
    if len(tables := read_tables(path, [column] if column else [])) != 1:
        raise InputError(f"outcomes: {path} must hold one table, with a column of ids and one of outcomes.")
    table = validate_table(tables[0])
    id_index = _find_column(table, _ID_COLUMNS, "ids")
    outcome_index = _find_column(table, (column,) if column else _OUTCOME_COLUMNS, "outcomes (name it with `outcome`)")
    labels: dict[int, SourceLabel] = {}
    for number, cells in table.rows:
        if (name := cells[id_index]).strip() and cells[outcome_index].strip():
            label = parse_label(cells[outcome_index], pass_value)
            if labels.setdefault(hash_name(name), label)[0] != label[0]:
                raise InputError(f"{table.name}, row {number}: an earlier row gives '{name}' another outcome.")
    return labels


def _find_column(table: Table, names: tuple[str, ...], description: str) -> int:
    for name in names:
        if (index := table.find_column(name)) is not None:
            return index
    found = ", ".join(table.columns[:12])
    raise InputError(f"outcomes: {table.name} has no column of {description}, such as '{names[0]}'. It has: {found}.")
