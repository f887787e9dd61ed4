"""JSON that is not one record a line: an array, an indented document, or several of those in a row."""

import codecs
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from distill_pipeline.core.text import to_strict_json
from distill_pipeline.ingest.containers.limits import MAX_DOCUMENT_BYTES, InvalidFileError

# A list of messages is one record. Any other list holds records.
_MESSAGE_KEYS = {"role", "from", "parts"}
_OPENS_WITH_MESSAGE = re.compile(rb'\[\s*\{\s*"(?:role|from|content|value|parts)"', re.IGNORECASE)
_decode_raw_values = msgspec.json.Decoder(msgspec.Raw).decode_lines
_decode_raw_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def is_document(start: bytes) -> bool:
    start = start.removeprefix(codecs.BOM_UTF8).lstrip()
    is_array = re.match(rb"\[\s*[\[{\]]", start) and not _OPENS_WITH_MESSAGE.match(start)
    first_line, line_break, rest = start.partition(b"\n")
    # A line that ends in the middle of a value is truncated, unless the next line continues that value.
    is_open = start[:1] in b"[{" and first_line.rstrip()[-1:] in (b",", b"[", b"{")
    is_indented = line_break and is_open and (len(first_line.rstrip()) == 1 or rest[:1] in (b" ", b"\t", b'"'))
    return bool(is_array or is_indented or b"\r" in first_line.rstrip())


def read_record_lines(file: BinaryIO) -> Iterator[bytes]:
    if os.fstat(file.fileno()).st_size > MAX_DOCUMENT_BYTES:
        raise InvalidFileError(
            f"is one JSON document of more than {MAX_DOCUMENT_BYTES >> 20} MiB. Save it as JSON lines"
        )
    if file.read(3) != codecs.BOM_UTF8:
        file.seek(0)
    text = file.read()
    try:
        values = _decode_raw_values(text)
    except msgspec.DecodeError:
        values = _decode_raw_values(_repair_json(text))
    for value in values:
        items = _decode_raw_items(value) if memoryview(value)[:1] == b"[" else [value]
        for record in [value] if items and _is_message(items[0]) else items:
            yield from (remove_newlines(line) + b"\n" for line in _split_samples(record))


def remove_newlines(text: bytes) -> bytes:
    """Replace each newline in JSON `text`, where it can only be whitespace, with a space."""
    return text.replace(b"\n", b" ")


def _split_samples(record: msgspec.Raw) -> Iterator[bytes]:
    """Yield one record per sample if `record` is an Inspect log, which is too large to decode at once."""
    fields = _decode_raw_fields(record) if memoryview(record)[:1] == b"{" else {}
    if "eval" in fields and memoryview(fields.get("samples", b""))[:1] == b"[":
        for sample in _decode_raw_items(fields["samples"]):
            yield b"".join([b'{"eval":', fields["eval"], b',"samples":[', sample, b"]}"])
    else:
        yield bytes(record)


def _is_message(value: msgspec.Raw) -> bool:
    return memoryview(value)[:1] == b"{" and not _MESSAGE_KEYS.isdisjoint(_decode_raw_fields(value))


def _repair_json(text: bytes) -> bytes:
    try:
        return to_strict_json(text)
    except UnicodeDecodeError:
        raise InvalidFileError("is not UTF-8") from None
    except ValueError as error:
        raise InvalidFileError(f"is not JSON: {error}") from None
