"""Search the text of the runs, in a redacted copy that is kept in the cache."""

import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import polars as pl

from distill_pipeline.core.identity import compute_code_version
from distill_pipeline.core.parallel import map_in_processes
from distill_pipeline.core.parquet import scan_table, write_table
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.storage import LogFunction, open_locked
from distill_pipeline.core.text import compute_digest
from distill_pipeline.review.caching import cache_last_result
from distill_pipeline.review.conversations import ConversationView, GradingView, build_views
from distill_pipeline.review.project import ReviewProject, RunTable
from distill_pipeline.review.run_store import REFERENCE_COLUMNS, STORAGE_ORDER, STORED_SIZE, TrajectoryReader

MAX_TITLE_CHARS = 240
RUNS_PER_FILE, STORED_BYTES_PER_FILE = 500, 64 << 20
# These bound the CPU and the memory that indexing takes from the requests.
PROCESS_COUNT, FILES_PER_BATCH = 2, 8
_SCHEMA = {"text_key": pl.UInt64, "title": pl.String, "text": pl.String, "system": pl.String}


class RunPreview(NamedTuple):
    title: str = ""
    snippet: str = ""  # the text around the search phrase


class SearchIndex:
    def __init__(self, project: ReviewProject) -> None:
        self._redactor = project.redactor
        self._directory = project.state_directory.search / project.redactor.version / compute_code_version()
        self._loaded_entries = pl.DataFrame(schema={"text_key": pl.UInt64, "title": pl.String, "file": pl.String})

    @property
    def is_on_disk(self) -> bool:
        """False after a materialization with other secrets has deleted the index."""
        return (self._directory / "lock").exists()

    @property
    def _entries(self) -> pl.DataFrame:
        return self._loaded_entries if self.is_on_disk else self._loaded_entries.clear()

    def _reload_entries(self, table: RunTable) -> None:
        """Load the new index files. Delete those of other code versions and those with no run in `table`."""
        for directory in self._directory.parents[1].glob("*/*"):
            if directory != self._directory:
                shutil.rmtree(directory, ignore_errors=True)
        file_names = {path.name for path in self._directory.glob("*.parquet")}
        new_entries = [
            scan_table(self._directory / name).select("text_key", "title", file=pl.lit(name))
            for name in file_names - set(self._entries["file"].unique())
        ]
        entries = pl.concat([self._entries.lazy(), *new_entries]).collect()
        is_used = pl.col("text_key").is_in(table.runs["text_key"].implode()) & pl.col("file").is_in(file_names)
        self._loaded_entries = entries.filter(is_used)
        for name in file_names - set(self._loaded_entries["file"].unique()):
            (self._directory / name).unlink(missing_ok=True)

    def update(self, table: RunTable, log: LogFunction) -> None:
        """Index the runs of `table` that are missing. Each file is searchable as soon as it is written."""
        self._loaded_entries = self._entries
        with open_locked(self._directory / "lock"):
            self._reload_entries(table)
            pending = self.find_unindexed_runs(table).unique("text_key").sort(STORAGE_ORDER)
            pending = pending.select("text_key", "reason", *REFERENCE_COLUMNS, size=STORED_SIZE.fill_null(0))
            file_share = pl.max_horizontal(pl.col("size") / STORED_BYTES_PER_FILE, 1 / RUNS_PER_FILE)
            jobs = pending.with_columns(file_index=file_share.cum_sum().cast(pl.Int64)).partition_by("file_index")
            write_file = partial(_write_index_file, self._directory.absolute(), table.trajectories, self._redactor)
            total_bytes = int(pending["size"].sum())
            for start in range(0, len(jobs), FILES_PER_BATCH):
                batch = jobs[start : start + FILES_PER_BATCH]
                list(map_in_processes(write_file, batch, "Reading runs", lambda _: None, total_bytes, PROCESS_COUNT))
                self._reload_entries(table)
                if len(jobs) > FILES_PER_BATCH and start % (5 * FILES_PER_BATCH) == 0:
                    log(f"Preparing the search: {(start + len(batch)) / len(jobs):.0%}")

    def find_unindexed_runs(self, table: RunTable) -> pl.DataFrame:
        return table.runs.filter(~pl.col("text_key").is_in(self._entries["text_key"].implode()))

    def find_text_keys(self, phrase: str) -> pl.Series:
        """Return the `text_key` of each text that contains `phrase`, ignoring case."""
        return self._search_files(phrase, frozenset(self._entries["file"].unique()))

    @cache_last_result
    def _search_files(self, phrase: str, file_names: frozenset[str]) -> pl.Series:
        def search_column(column: str) -> pl.Series:
            matches = self._scan_files(file_names).filter(pl.col(column).str.contains(f"(?i){pl.escape_regex(phrase)}"))
            return matches.select("text_key").collect().to_series()

        # Most runs share their system prompt, so a word in it would match them all. It is searched last.
        keys = search_column("text")
        return keys if len(keys) else search_column("system")

    def get_previews(self, table: RunTable, runs: pl.DataFrame, phrase: str) -> dict[int, RunPreview]:
        """Return the previews of `runs` by `text_key`."""
        keys = runs["text_key"].drop_nulls().implode()
        entries = self._entries.filter(pl.col("text_key").is_in(keys))
        unindexed = runs.filter(~pl.col("text_key").is_in(entries["text_key"].implode()))
        titles = dict(entries.select("text_key", "title").rows())
        titles |= _build_index_rows(table.trajectories, self._redactor, unindexed).select("text_key", "title").rows()
        snippet = pl.col("text").str.extract(f"(?i)(?s:.{{0,60}}{pl.escape_regex(phrase)}.{{0,140}})", 0)
        texts = self._scan_files(frozenset(entries["file"])).filter(pl.col("text_key").is_in(keys))
        snippets = dict(texts.select("text_key", snippet).collect().rows()) if phrase else {}
        return {key: RunPreview(title, snippets.get(key) or "") for key, title in titles.items()}

    def _scan_files(self, file_names: frozenset[str]) -> pl.LazyFrame:
        paths = [self._directory / name for name in file_names]
        return pl.scan_parquet(paths, glob=False, hive_partitioning=False) if paths else pl.LazyFrame(schema=_SCHEMA)


def _write_index_file(directory: Path, reader: TrajectoryReader, redactor: Redactor, runs: pl.DataFrame) -> None:
    if (rows := _build_index_rows(reader, redactor, runs)).height:
        path = directory / f"{compute_digest(rows['text_key'].to_list())}.parquet"
        write_table(path, rows, compression="lz4", statistics=False)


def _build_index_rows(reader: TrajectoryReader, redactor: Redactor, runs: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each of `runs` that loads. The run's own page reports why another does not."""
    results = reader.read(runs.select(REFERENCE_COLUMNS).iter_rows(named=True))
    loaded = {
        key: (result, GradingView(note=note or ""))
        for key, note, result in zip(runs["text_key"], runs["reason"], results, strict=True)
        if not isinstance(result, Exception)
    }
    views = build_views(loaded.values(), redactor)
    rows = [(key, *_to_index_fields(*view)) for key, view in zip(loaded, views, strict=True)]
    return pl.DataFrame(rows, _SCHEMA, orient="row")


def _to_index_fields(conversation: ConversationView, grading: GradingView) -> tuple[str, str, str]:
    texts = [*conversation.iter_texts(), grading.note]
    return conversation.task.strip()[:MAX_TITLE_CHARS], "\n".join(filter(None, texts)), conversation.system
