"""Rows as Arrow tables, with declared schemas: nothing is inferred, so "007" stays that text."""

import json
import math
from array import array
from decimal import Decimal
from functools import lru_cache
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any

import msgspec
import polars as pl
import pyarrow as pa
from stringzilla import Str

from distill_pipeline.core.memo import cache_last_call
from distill_pipeline.core.text import has_nonportable_number
from distill_pipeline.dataset.configs import CONFIGS
from distill_pipeline.dataset.configs.config import Row
from distill_pipeline.dataset.configs.vision import to_multimodal_turn

TURNS = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
# Each message and tool is a JSON object of its own. A struct would give every one the keys of all others.
OBJECTS = pa.list_(pa.json_())
_PARTS = pa.list_(pa.struct([("type", pa.string()), ("text", pa.string())]))
MULTIMODAL_TURNS = pa.list_(pa.struct([("role", pa.string()), ("content", _PARTS)]))
IMAGES = pa.list_(pa.struct([("bytes", pa.binary()), ("path", pa.string())]))
# `datasets` and the Hub's viewer decode a column as images only if the schema's metadata declares it so.
_IMAGE_FEATURES = {"info": {"features": {"images": {"feature": {"_type": "Image"}, "_type": "List"}}}}
_ORIGIN = dict.fromkeys(("task_id", "run_id", "model_id", "source_path"), pa.string()) | {"source_line": pa.int64()}
_TYPES = {"turns": TURNS, "objects": OBJECTS, "flags": pa.list_(pa.bool_()), "flag": pa.bool_()}
_TYPES |= {"multimodal_turns": MULTIMODAL_TURNS, "images": IMAGES}
SCHEMAS = {
    config.name: pa.schema(
        {name: _TYPES[kind] for name, kind in config.columns.items()} | _ORIGIN,
        {"huggingface": json.dumps(_IMAGE_FEATURES)} if "images" in config.columns else None,
    )
    for config in CONFIGS.values()
}
_encode = msgspec.json.Encoder().encode


def to_arrow_table(rows: list[Row], schema: pa.Schema) -> pa.Table:
    columns = [_to_array([row[field.name] for row in rows], field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def _to_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Build the array from its buffers: `pa.array` is slower, and imports pandas into every worker."""
    if kind == OBJECTS:
        texts = _to_array(list(map(_encode_objects, values)), pa.list_(pa.string()))
        return pa.ListArray.from_arrays(texts.offsets, pa.ExtensionArray.from_storage(pa.json_(), texts.values), kind)
    if kind == MULTIMODAL_TURNS:
        values = [list(map(to_multimodal_turn, turns)) for turns in values]
    if kind == _PARTS.value_type:  # the text of an image part is null
        columns = [pl.Series([part[field.name] for part in values], dtype=pl.String).to_arrow() for field in kind]
        return pa.StructArray.from_arrays([column.cast(pa.string()) for column in columns], fields=list(kind))
    if pa.types.is_list(kind):
        items = _to_array(list(chain.from_iterable(values)), kind.value_type)
        return pa.Array.from_buffers(kind, len(values), [None, _compute_offsets(values)], children=[items])
    if pa.types.is_struct(kind):
        children = [_to_array(list(map(itemgetter(field.name), values)), field.type) for field in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind))
    if pa.types.is_binary(kind):
        return pa.Array.from_buffers(
            kind, len(values), [None, _compute_offsets(values), pa.py_buffer(b"".join(values))]
        )
    if pa.types.is_string(kind):
        encoded = list(map(Str, values))  # the UTF-8 bytes that each string already holds
        return pa.Array.from_buffers(
            kind, len(values), [None, _compute_offsets(encoded), pa.py_buffer(b"".join(encoded))]
        )
    return pl.Series(values, dtype=pl.Boolean if pa.types.is_boolean(kind) else pl.Int64).to_arrow()


def _compute_offsets(values: list[Any]) -> pa.Buffer:
    return pa.py_buffer(array("i", accumulate(map(len, values), initial=0)))


@cache_last_call
def _encode_objects(values: list[Any]) -> list[str]:
    return list(map(encode_exact_json, values))


def encode_exact_json(value: Any) -> str:
    """Return JSON that `datasets` reads back with the same values."""
    if "function" in value:  # a tool's schema, which most rows repeat
        return _encode_schema(_encode(value))
    is_plain = "role" in value and not ("tool_calls" in value and has_nonportable_number(value["tool_calls"]))
    return _encode(value if is_plain else _replace_inexact_numbers(value)).decode()


@lru_cache(maxsize=1024)
def _encode_schema(text: bytes) -> str:
    return _encode(_replace_inexact_numbers(msgspec.json.decode(text))).decode()


def _replace_inexact_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if type(item) is str else _replace_inexact_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_inexact_numbers(item) for item in value]
    if isinstance(value, float) and math.isfinite(value):
        return msgspec.Raw(_format_exact_float(value))
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return str(value)  # its parser refuses the whole row otherwise
    return value


@lru_cache(maxsize=4096)
def _format_exact_float(number: float) -> bytes:
    """`datasets` parses JSON with pandas' fast parser, which reads 0.7 as 0.7000000000000001.

    Other spellings of the same number come out right. This finds one that both it and exact parsers read as meant.
    """
    from pandas.io.json import ujson_loads  # slow to import

    exact = Decimal(number)
    near = 0 if 1e-6 < abs(number) < 1e15 or not number else exact.adjusted()
    shifts = (near + shift for shift in sorted(range(-17, 18), key=abs))
    spellings = (
        f"{exact.scaleb(-shift) + Decimal(nudge).scaleb(-15):.15f}e{shift}" for shift in shifts for nudge in (0, 1, -1)
    )
    for text in (first := json.dumps(number), *([] if ujson_loads(first) == number else spellings)):
        if abs(float(text.partition("e")[0])) < 2**62 and ujson_loads(text) == float(text) == number:
            return text.encode()
    return first.encode()
