"""Detect a file's format from its first records."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats import FORMATS, records
from distill_pipeline.ingest.lines import SHAPE_ERRORS, InvalidLineError, decode_line, read_numbered_lines

MAX_DETECTION_LINES = 50
# The keys under which an API or an export nests its list of records.
_WRAPPER_KEYS = ("data", "runs", "traces", "rows", "results")


class UnknownFormatError(Exception):
    """The message continues a sentence that begins with the file's path."""

    def __init__(self, observation: str) -> None:
        titles = ", ".join(log_format.title for log_format in FORMATS.values())
        super().__init__(
            f"is in no known format. {observation}. These are read: {titles}. "
            "If a field holds a list of chat messages, name it with the source's `messages` setting"
        )


def read_first_records(file: BinaryIO) -> Iterator[Any]:
    for _, _, line in islice(read_numbered_lines(file), MAX_DETECTION_LINES):
        with suppress(InvalidLineError):
            yield from unwrap_records(decode_line(line)[0])[:MAX_DETECTION_LINES]


def unwrap_records(value: Any) -> list[Any]:
    if type(value) is dict and not value.keys().isdisjoint(_WRAPPER_KEYS):
        for nested in map(value.get, _WRAPPER_KEYS):
            if isinstance(nested, list) and nested and isinstance(nested[0], dict):
                return nested if detect_record_format(nested[0]) and not detect_record_format(value) else [value]
    return [value]


def detect_record_format(record: Any) -> str | None:
    for name, log_format in FORMATS.items() if isinstance(record, (dict, list)) else ():
        with suppress(*SHAPE_ERRORS):
            if (log_format.matches_list if isinstance(record, list) else log_format.matches_record)(record):
                return name
    return None


def detect_file_format(file: BinaryIO, source: Source) -> str:
    """Return a key of FORMATS, or raise UnknownFormatError. `source.path` is the path of `file`."""
    if source.format:
        return source.format
    unknown = []
    for record in read_first_records(file):
        name = detect_record_format(record)
        if source.messages and name != records.FORMAT_NAME:
            return "chat"
        if name:
            return name
        unknown.append(record)
    if source.path.name == "records.ndjson":
        return records.FORMAT_NAME
    if not unknown:
        if source.path.suffix in (".jsonl", ".ndjson") or next(read_numbered_lines(file), None) is None:
            return "chat"  # its lines are then reported as invalid one by one
        raise UnknownFormatError("No line of it is JSON")
    if not isinstance(unknown[0], dict):
        raise UnknownFormatError("Its first record is no JSON object")
    field_names = ", ".join(key[:40] for key in list(unknown[0])[:20])
    raise UnknownFormatError(f"Its first record has the fields {field_names or '(none)'}")
