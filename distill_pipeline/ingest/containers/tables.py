"""Parquet, and the Arrow files of a dataset that Hugging Face's `save_to_disk` wrote."""

import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import msgspec

from distill_pipeline.core.text import to_json
from distill_pipeline.ingest.containers.limits import InvalidFileError, check_compression_ratio

BATCH_ROWS = 32


def read_parquet_lines(file: BinaryIO) -> Iterator[bytes]:
    import pyarrow.parquet as pq  # slow to import, and most sources need none of it

    def batches() -> Iterator[Any]:
        table = pq.ParquetFile(file, arrow_extensions_enabled=True)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        check_compression_ratio(sum(group.total_byte_size for group in groups), os.fstat(file.fileno()).st_size)
        for group in range(table.num_row_groups):  # pyarrow buffers every row group that one call requests
            yield from table.iter_batches(BATCH_ROWS, [group], use_threads=False)

    return _to_json_lines(batches())


def read_arrow_stream_lines(file: BinaryIO) -> Iterator[bytes]:
    import pyarrow as pa

    def batches() -> Iterator[Any]:
        yield from pa.ipc.open_stream(file)

    return _to_json_lines(batches())


def read_arrow_file_lines(file: BinaryIO) -> Iterator[bytes]:
    file.seek(8)  # after its magic bytes, an Arrow file is a stream
    return read_arrow_stream_lines(file)


def _to_json_lines(batches: Iterator[Any]) -> Iterator[bytes]:
    import pyarrow as pa

    try:
        for batch in batches:
            batch.validate(full=True)
            columns = {field.name: _build_json_converter(field.type) for field in batch.schema}
            for start in range(0, batch.num_rows, BATCH_ROWS):
                for row in batch.slice(start, BATCH_ROWS).to_pylist(maps_as_pydicts="lossy"):
                    yield to_json({name: convert(row[name]) for name, convert in columns.items()}) + b"\n"
    except (pa.ArrowException, OverflowError) as error:
        raise InvalidFileError(f"is a damaged table: {error}") from None


def _build_json_converter(arrow_type: Any) -> Callable[[Any], Any]:
    """Return a function that restores a JSON value: it drops the null keys of a struct and decodes the JSON type."""
    import pyarrow as pa

    if isinstance(arrow_type, pa.JsonType):
        return lambda text: None if text is None else msgspec.json.decode(text)
    if pa.types.is_struct(arrow_type):
        fields = {field.name: _build_json_converter(field.type) for field in arrow_type}
        return lambda value: value and {key: fields[key](item) for key, item in value.items() if item is not None}
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        convert = _build_json_converter(arrow_type.value_type)
        return lambda items: items and list(map(convert, items))
    return lambda value: value
