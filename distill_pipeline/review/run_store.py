"""Read what ingestion and curation stored. No other module of the package depends on their layout."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from distill_pipeline.core import identity
from distill_pipeline.core.messages.trajectory import Message, Trajectory
from distill_pipeline.core.parquet import scan_table
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.dataset.curation.task_columns import TASK_COLUMN_PREFIX, prefix_task_columns
from distill_pipeline.errors import PipelineError
from distill_pipeline.ingest.chunks import read_signature
from distill_pipeline.ingest.store import TrajectoryStore
from distill_pipeline.ingest.summary import CONTENT_HASHES

RunRow = dict[str, Any]  # a row of `RunTable.runs`
REFERENCE_COLUMNS = ("pack", "record")  # what `TrajectoryReader.read` needs of a row
STORED_SIZE = pl.col("conversation_tokens") * 4  # in bytes
STORAGE_ORDER = ("pack", "record")


def get_file_signature(path: Path) -> object:
    """Return a hashable value that changes whenever the file at `path` does."""
    return read_signature(path)


def read_curated_runs(state: StateDirectory) -> pl.DataFrame:
    """Return the curated table with `REFERENCE_COLUMNS`, the content hashes and these columns.

    `text_key` identifies a run's searchable text, and is null if it has none. `is_own` is false for an imported run.
    `defect` is the reject reason that would remain after an approval.
    """
    runs = prefix_task_columns(scan_table(state.runs).collect())
    runs = runs.hstack(scan_table(state.locations).collect().drop("run_id"))
    text_hash, address_hash, reasoning_hash = map(pl.col, CONTENT_HASHES)
    conversation_hash = pl.when(pl.col("turns") > 0).then(text_hash ^ address_hash ^ reasoning_hash)
    note_hash = pl.when(pl.col("reason") != "").then(pl.col("reason").hash())
    return runs.with_columns(
        text_key=pl.coalesce(conversation_hash ^ note_hash, conversation_hash, note_hash),
        is_own=pl.col("source") == 0,
    )


def get_content_id(run: RunRow) -> str:
    """Return the id that binds a review to the text of `run`, or "" if it has no conversation."""
    return identity.format_content_id(*(run[name] for name in CONTENT_HASHES)) if run["turns"] else ""


def get_task_values(run: RunRow) -> dict[str, Any]:
    """Return the values that `run` has in the tasks' own columns."""
    names = [name for name in run if name.startswith(TASK_COLUMN_PREFIX) and run[name] not in (None, "")]
    return {name.removeprefix(TASK_COLUMN_PREFIX): run[name] for name in names}


def format_source_lines(run: RunRow) -> str:
    """Return the lines of `run` in its raw file, such as "lines 3-9"."""
    first, last = run["first_line"], run["source_line"]
    if last is None:
        return "no line"
    return f"lines {first}-{last}" if first and first < last else f"line {last}"


class TrajectoryReader:
    """Loads the trajectories of curated runs. It can be pickled for a worker process."""

    def __init__(self, state: StateDirectory) -> None:
        self._directory = state.trajectories.absolute()

    def read(self, runs: Iterable[RunRow]) -> Iterator[Trajectory | Exception]:
        """Yield the trajectory of each of `runs`, or the error that prevents loading it."""
        store = TrajectoryStore(self._directory)
        for run in runs:
            try:
                yield (
                    store.load_trajectory(run["pack"], run["record"], calls=False)
                    if run["pack"]
                    else Trajectory(messages=[])
                )
            except (PipelineError, OSError) as error:
                yield error

    def read_side_calls(self, run: RunRow) -> list[tuple[str, Message]]:
        """Return the purpose and the reply of each judge, reflexion and simulated user call of `run`."""
        calls = run["side_calls"] or []
        return [
            (call["purpose"], trajectory.messages[-1])
            for call, trajectory in zip(calls, self.read(calls), strict=True)
            if isinstance(trajectory, Trajectory)
        ]
