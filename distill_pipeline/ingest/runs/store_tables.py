"""Read the index's tables, and build the trajectories that need records of several chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import polars as pl

from distill_pipeline.core.parallel import map_in_processes, split_into_batches
from distill_pipeline.core.parquet import scan_table, write_table
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.core.storage import LogFunction, StateDirectory
from distill_pipeline.ingest.frames import get_schema, to_frame
from distill_pipeline.ingest.index import StoreIndex
from distill_pipeline.ingest.rows import StoredRow
from distill_pipeline.ingest.scanner import TABLES
from distill_pipeline.ingest.store import PackWriter, TrajectoryStore, create_pack, sync_pack

DERIVED_BATCH_BYTES = 64 << 20  # of raw lines
_parse_source = cache(Source.model_validate_json)

RowBuilder = Callable[[Any, TrajectoryStore, PackWriter], StoredRow]


@dataclass
class StoreTables:
    index: StoreIndex
    state: StateDirectory
    log: LogFunction

    @cached_property
    def settings(self) -> list[Source]:
        """The entry of `sources` for each value of the `source` column."""
        return [_parse_source(source.source_json) for source in self.index.sources]

    def select_sources(self, predicate: Callable[[Source], object]) -> pl.Expr:
        return pl.col("source").is_in([number for number, source in enumerate(self.settings) if predicate(source)])

    def read_table(self, table: str) -> pl.DataFrame:
        """Return the rows of all files, with their `source`, their `pack` and the `line_base` of their chunk."""
        chunks = []
        for number, source in enumerate(self.index.sources):
            for file in source.files if table == "outcomes" else [source.file]:
                line_base = 0
                for chunk in file.chunks:
                    if table in chunk.row_ranges:
                        chunks.append((chunk.pack, *chunk.row_ranges[table], number, line_base))
                    line_base += chunk.lines
        packs = list(dict.fromkeys(chunk[0] for chunk in chunks))
        frames = pl.collect_all(scan_table(self.state.trajectories / f"{pack}.{table}") for pack in packs)
        rows = pl.concat([pl.DataFrame(schema=get_schema(TABLES[table])), *frames], rechunk=True)
        starts = dict(zip(packs, accumulate((frame.height for frame in frames), initial=0), strict=False))
        schema = {"pack": pl.String, "first": pl.Int64, "count": pl.Int64, "source": pl.Int32, "line_base": pl.Int64}
        owners = pl.DataFrame(
            [(pack, starts[pack] + first, *rest) for pack, first, *rest in chunks], schema, orient="row"
        )
        owners = owners.with_columns(row=pl.int_ranges("first", pl.col("first") + pl.col("count"))).explode("row")
        if owners.height != rows.height or not owners["row"].is_sorted():  # a pack holds rows of files that changed
            rows = rows[owners["row"]]
        return rows.hstack(owners.select("source", "pack", "line_base"))

    def derive_rows(
        self,
        name: str,
        row_type: type[StoredRow],
        keys: pl.Series,
        get_job: Callable[[int], tuple[Any, int]],
        build_row: RowBuilder,
    ) -> pl.DataFrame:
        """Return one row of `row_type` for each of `keys`, with its `pack`. The rows are cached under `name`.

        For a key that is not cached, `get_job(index)` gives the argument of `build_row` and its size in raw bytes.
        """
        directory = self.state.trajectories / name
        path, requested = directory / "rows.parquet", keys.alias("key").to_frame().with_row_index("index")
        packs_on_disk = [f"{name}/{file.stem}" for file in directory.glob("*.pack")]
        known = to_frame([], row_type).with_columns(key=pl.lit("", pl.String), pack=pl.lit("", pl.String))
        if path.exists():
            known = scan_table(path).collect().filter(pl.col("pack").is_in(packs_on_disk))
        missing = requested.unique("key", maintain_order=True).join(known, "key", "anti", maintain_order="left")
        used = known.join(requested, "key", "semi")
        if missing.height:
            directory.mkdir(exist_ok=True)
            jobs = list(map(get_job, missing["index"]))
            batches = split_into_batches(jobs, lambda job: job[1], DERIVED_BATCH_BYTES)
            work = partial(_build_rows, self.state.trajectories.absolute(), name, row_type, build_row)
            frames = list(map_in_processes(work, batches, "Linking calls", self.log, sum(job[1] for job in jobs)))
            for frame in frames:
                sync_pack(self.state.trajectories, frame["pack"][0])
            used = pl.concat([used, pl.concat(frames).with_columns(missing["key"]).select(used.columns)])
        if missing.height or used.height < known.height:
            write_table(path, used, is_private=True, compression="lz4", statistics=False)
            for pack in set(packs_on_disk) - set(used["pack"].unique()):
                (self.state.trajectories / f"{pack}.pack").unlink()
        return requested.join(used, "key", maintain_order="left").drop("index", "key")


def _build_rows(
    directory: Path, name: str, row_type: type[StoredRow], build_row: RowBuilder, jobs: list[tuple[Any, int]]
) -> pl.DataFrame:
    store, rows = TrajectoryStore(directory), []
    with create_pack(directory / name) as writer:
        for job, _ in jobs:
            rows.append(build_row(job, store, writer))
            writer.release_messages()
    return to_frame(rows, row_type).with_columns(pack=pl.lit(f"{name}/{writer.name}"))
