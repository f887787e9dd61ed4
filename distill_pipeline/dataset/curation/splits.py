"""Put each task in one split for good. Runs that share their task's text or its id share their split."""

from pathlib import Path

import polars as pl

from distill_pipeline.core import identity
from distill_pipeline.core.parquet import scan_table, write_table
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.redaction.tables import redact_columns
from distill_pipeline.core.storage import StateDirectory

_SCHEMA = {"key": pl.String, "split": pl.String}


def add_split_column(
    runs: pl.DataFrame, state: StateDirectory, validation_share: float, redactor: Redactor
) -> pl.DataFrame:
    """Add `split`. It is null where a run's text is in one split, and its file has its id in the other.

    A generated task is in the train split, and so is a given task once the task writer has seen it.
    """
    # A sub-agent, or what follows a compaction, is placed by the task of its family.
    keys = runs.select(
        "source",
        "reject_reason",
        is_train_only=pl.col("is_generated") | pl.col("is_writer_example"),
        id_key=pl.format("id {}", pl.coalesce("family_task_id", "task_id")),
        text_key=pl.format("text {}", pl.coalesce("family_task_hash", "task_hash")),
        former_key=pl.format("id {}", "former_task_id"),
    )
    memory = state.remembered_splits
    known, former = _read_assignments(memory, redactor), _read_assignments(state.former_splits, redactor)

    assigned = _join_assignments(keys, id=known, text=known, former=former)
    is_unassigned = pl.col("id_split").is_null() | pl.col("text_split").is_null()
    is_required = ~pl.col("reject_reason").eq_missing("sample") & pl.col("text_key").is_not_null()
    if (pending := assigned.filter(is_unassigned & is_required)).height:
        new = _assign_new_splits(pending, validation_share)
        is_kept = pl.col("reject_reason").is_null()
        kept_splits = set(map(new.get, pending.filter(is_kept)["id_key"].to_list()))
        has_train = assigned.select((is_kept & (pl.col("id_split") == "train")).any()).item()
        if kept_splits == {"validation"} and not has_train and validation_share < 1:
            new = _assign_new_splits(pending, 0)  # a first few rows are of no use without a train split
        known = pl.concat([known, pl.DataFrame([list(new), list(new.values())], _SCHEMA, orient="col")])
        write_table(memory, known)
        assigned = _join_assignments(keys, id=known, text=known)
    state.former_splits.unlink(missing_ok=True)

    # Files number their tasks alike, so an id that another file put in the other split is another task's.
    agrees = pl.col("id_split") == pl.col("text_split")
    is_current = ~pl.col("reject_reason").eq_missing("superseded")  # else its id may be another task's by now
    has_conflict = ~agrees & (agrees & is_current).any().over("source", "id_key")
    runs = runs.hstack(assigned.select(split=pl.when(~has_conflict).then("text_split")))
    return runs.with_columns(split=pl.when(~pl.col("is_generated") | (pl.col("split") == "train")).then("split"))


def _read_assignments(path: Path, redactor: Redactor) -> pl.DataFrame:
    """Read the splits at `path`. Ids that other redaction rules left are redacted again, in the file too."""
    if not path.exists():
        return pl.DataFrame(schema=_SCHEMA)
    known = scan_table(path).collect()
    parts = known["key"].str.splitn(" ", 2).struct.rename_fields(["kind", "task_id"]).struct.unnest()
    if not (redacted := redact_columns(parts, redactor)).equals(parts):
        keys = redacted.select(key=pl.format("{} {}", "kind", "task_id"))
        write_table(path, known := known.with_columns(keys).unique("key", keep="first", maintain_order=True))
    return known


def _join_assignments(keys: pl.DataFrame, **memories: pl.DataFrame) -> pl.DataFrame:
    for kind, memory in memories.items():
        named = memory.rename({"key": f"{kind}_key", "split": f"{kind}_split"})
        keys = keys.join(named, f"{kind}_key", "left", maintain_order="left")
    return keys


def _assign_new_splits(pending: pl.DataFrame, validation_share: float) -> dict[str, str]:
    """Assign splits in the runs' order of precedence, so that many nights and one full build decide alike."""
    new: dict[str, str] = {}
    rows = pending.select("id_key", "text_key", "id_split", "text_split", "former_split", "is_train_only").iter_rows()
    for id_key, text_key, id_split, text_split, former_split, is_train_only in rows:
        split = text_split or new.get(text_key) or id_split or new.get(id_key) or former_split
        if split is None:
            is_validation = not is_train_only and identity.is_in_validation_split(text_key, validation_share)
            split = "validation" if is_validation else "train"
        if id_split is None:
            new.setdefault(id_key, split)
        if text_split is None:
            new.setdefault(text_key, split)
    return new
