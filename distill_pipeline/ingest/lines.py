"""Read and decode files with one JSON value a line."""

import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from distill_pipeline.core.text import to_strict_json

MAX_LINE_BYTES = 256 << 20
# Stands for a line past the limit. No decoder takes it.
TOO_LONG = b"\0 too long\n"

Line = tuple[int, int, bytes]  # its number from 1, its offset and its bytes

_decode_json = msgspec.json.Decoder().decode


class InvalidLineError(ValueError):
    """The message is the cause."""


class MalformedLineError(InvalidLineError):
    """The line is not UTF-8 or not JSON, as a partly written line is."""


# Formats assume a line's shape. Any of these exceptions makes that one line invalid.
SHAPE_ERRORS = (TypeError, ValueError, LookupError, AttributeError, RecursionError, OverflowError)


def to_invalid_line_error(error: Exception) -> InvalidLineError:
    if isinstance(error, InvalidLineError):
        return error
    if isinstance(error, UnicodeDecodeError):
        return InvalidLineError("not UTF-8")
    if isinstance(error, RecursionError):
        return InvalidLineError("nested too deeply")
    return InvalidLineError(f"wrong shape: {f'no field {error}' if isinstance(error, KeyError) else error}")


def decode_line(line: bytes, decode: Any = _decode_json) -> tuple[Any, bool]:
    """Return the line's value, and whether the line had to be repaired."""
    try:
        try:
            return decode(line), False
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return decode(to_strict_json(line)), not line.startswith(b"\xef\xbb\xbf")
    except InvalidLineError:
        raise
    except msgspec.ValidationError as error:
        raise InvalidLineError(f"wrong shape: {error}") from None
    except UnicodeDecodeError:
        raise MalformedLineError("not UTF-8") from None
    except RecursionError:
        raise InvalidLineError("nested too deeply") from None
    except ValueError as error:
        if line is TOO_LONG:
            raise InvalidLineError(f"longer than the limit of {MAX_LINE_BYTES >> 20} MiB") from None
        raise MalformedLineError(
            f"not JSON: {getattr(error, 'msg', error)} (character {getattr(error, 'pos', 0) + 1})"
        ) from None


def read_lines_in_range(file: BinaryIO, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and bytes of each line that begins in [start, stop)."""

    def skip_rest() -> int:
        while (piece := file.readline(1 << 20)) and not piece.endswith(b"\n"):
            pass
        return file.tell()

    file.seek(max(start - 1, 0))
    offset, read_line, limit = skip_rest() if start else 0, file.readline, MAX_LINE_BYTES
    while offset < stop and (line := read_line(limit)):
        if len(line) == limit and not line.endswith(b"\n"):
            yield offset, TOO_LONG
            offset = skip_rest()
        else:
            yield offset, line
            offset += len(line)


def read_numbered_lines(file: BinaryIO) -> Iterator[Line]:
    """Yield the lines that are not blank."""
    for number, (offset, line) in enumerate(read_lines_in_range(file, 0, sys.maxsize), 1):
        if len(line) > 200 or not is_blank(line):
            yield number, offset, line


def is_blank(line: bytes) -> bool:
    return not line.removeprefix(b"\xef\xbb\xbf").strip()


def is_partial_line(line: bytes) -> bool:
    """Return whether a last line without a line break is only the beginning of one."""
    try:
        decode_line(line)
    except InvalidLineError as error:
        return isinstance(error, MalformedLineError) and not is_blank(line)
    return False
