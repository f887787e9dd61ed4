"""Convert rows of msgspec structs to polars tables."""

from collections.abc import Sequence
from functools import cache
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

import msgspec
import polars as pl

from distill_pipeline.ingest.summary import Hash

_DTYPES = {int: pl.Int64, str: pl.String, bool: pl.Boolean, float: pl.Float64}
_encode_lines = msgspec.json.Encoder().encode_lines


@cache
def get_schema(row_type: type[msgspec.Struct]) -> dict[str, Any]:
    """Return a column for each field of `row_type`, except those that hold another struct."""
    dtypes = {field.name: _get_dtype(field.type) for field in msgspec.structs.fields(row_type)}
    return {name: dtype for name, dtype in dtypes.items() if dtype is not None}


def to_frame(rows: Sequence[msgspec.Struct], row_type: type[msgspec.Struct]) -> pl.DataFrame:
    """Convert through JSON, which is several times faster than through Python lists."""
    schema = get_schema(row_type)
    frame = pl.read_ndjson(_encode_lines(rows), schema=schema) if rows else pl.DataFrame(schema=schema)
    return frame.with_columns(_fill_defaults(row_type))


@cache
def _fill_defaults(row_type: type[msgspec.Struct]) -> list[pl.Expr]:
    """Return expressions that restore the values which `omit_defaults` leaves out."""
    schema = get_schema(row_type)
    return [
        pl.col(field.name).fill_null(pl.lit(default, schema[field.name]))
        for field in msgspec.structs.fields(row_type)
        if (default := [] if field.default_factory is list else field.default) not in (None, msgspec.NODEFAULT)
    ]


def _get_dtype(annotation: Any) -> Any:
    if annotation == Hash:
        return pl.UInt64
    if get_origin(annotation) is list:
        return pl.List(_get_dtype(get_args(annotation)[0]))
    if get_origin(annotation) is Annotated or NoneType in get_args(annotation):
        return _get_dtype(get_args(annotation)[0])
    return _DTYPES.get(annotation)
