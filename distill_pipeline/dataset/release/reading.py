"""Read a version's rows back."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

from distill_pipeline.core.messages.rendering import Turn
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.dataset.configs import CONFIGS
from distill_pipeline.dataset.configs.config import Row
from distill_pipeline.dataset.configs.vision import to_text_turn
from distill_pipeline.dataset.release.manifest import DataFile, Manifest

PREVIEW_CHARS = 700


def read_batches(directory: Path, file: DataFile, batch_size: int = 256) -> Iterator[list[Row]]:
    """Yield the rows of `file` without their images, which stand as placeholders in the text."""
    columns, parquet = CONFIGS[file.config].columns, pq.ParquetFile(directory / file.path)
    objects = [name for name, kind in columns.items() if kind == "objects"]
    names = [name for name in parquet.schema_arrow.names if name != "images"]
    for batch in parquet.iter_batches(batch_size, columns=names, use_threads=False):
        rows = batch.to_pylist()
        for row in rows:
            row |= {name: [json.loads(item) for item in row[name]] for name in objects}
            if "images" in columns:
                row["messages"] = list(map(to_text_turn, row["messages"]))
            if "messages" in row and "is_target" not in row:  # format 1 had no mask
                row["is_target"] = [turn["role"] == "assistant" for turn in row["messages"]]
        yield rows


def read_rows(
    directory: Path, manifest: Manifest, config: str, split: str, redactor: Redactor | None = None
) -> Iterator[Row]:
    for file in manifest.files:
        if (file.config, file.split) == (config, split):
            image_lists = _read_images(directory / file.path) if "images" in CONFIGS[config].columns else None
            for rows in read_batches(directory, file):
                for row in redactor.redact(rows) if redactor else rows:
                    yield row | {"images": next(image_lists)} if image_lists else row


def _read_images(path: Path) -> Iterator[list[Row]]:
    """Yield the `images` of each row. One row group at a time is in memory."""
    parquet = pq.ParquetFile(path)
    for index in range(parquet.num_row_groups):
        yield from parquet.read_row_group(index, ["images"], use_threads=False)["images"].to_pylist()


def read_first_conversation(directory: Path, manifest: Manifest, redactor: Redactor) -> list[Turn]:
    """For previews, which are redacted even where the dataset is not."""
    config = manifest.default_config
    file = next(file for file in manifest.files if file.config == config)
    (row,) = redactor.redact(next(read_batches(directory, file, batch_size=1)))
    return [
        turn | {"content": turn["content"][:PREVIEW_CHARS] + "\n…" * (len(turn["content"]) > PREVIEW_CHARS)}
        for turn in CONFIGS[config].conversations(row)[0][:12]
    ]
