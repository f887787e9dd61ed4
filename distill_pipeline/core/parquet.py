"""Read and write the pipeline's own tables. Polars is slow to import, so that waits until one is needed."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distill_pipeline.core.storage import write_atomically

if TYPE_CHECKING:
    import polars as pl


def encode_table(table: pl.DataFrame, **options: Any) -> memoryview:
    """Return `table` as Parquet. Python then writes it, since polars reports a failed write as a corrupt file."""
    table.write_parquet(buffer := io.BytesIO(), **options)
    return buffer.getbuffer()


def write_table(path: Path, table: pl.DataFrame, is_private: bool = False, **options: Any) -> None:
    with write_atomically(path, is_private) as temporary:
        temporary.write_bytes(encode_table(table, **options))


def scan_table(path: Path) -> pl.LazyFrame:
    import polars as pl

    return pl.scan_parquet(path, glob=False, hive_partitioning=False)  # the path may hold [, * or =
