"""Present any file of records as JSON lines that can be read by offset.

A file that is JSON lines already is read in place. Any other is unpacked into a temporary file without a name,
which the system removes when it is closed. So no copy of a source's text, secrets included, outlives the process.
"""

import codecs
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO, cast

from distill_pipeline.errors import InputError
from distill_pipeline.ingest.containers import archive, document, streams, tables
from distill_pipeline.ingest.containers.limits import InvalidFileError, check_compression_ratio

Unpacker = Callable[[BinaryIO], Iterator[bytes]]

MAX_LAYERS = 3  # such as gzip around UTF-16 around a JSON array
_UNPACKERS_BY_MAGIC: dict[bytes, Unpacker] = {
    b"\x1f\x8b": streams.decompress_gzip,
    b"\x28\xb5\x2f\xfd": streams.decompress_zstd,
    b"\x50\x2a\x4d\x18": streams.decompress_zstd,  # the skippable frame that pzstd opens with
    codecs.BOM_UTF16_LE: streams.transcode_utf16,
    codecs.BOM_UTF16_BE: streams.transcode_utf16,
    b"PK\x03\x04": archive.read_sample_lines,
    b"PAR1": tables.read_parquet_lines,
    b"ARROW1": tables.read_arrow_file_lines,
    b"\xff\xff\xff\xff": tables.read_arrow_stream_lines,
}


def is_packed(path: Path) -> bool:
    """Return whether `open_lines` has to unpack `path`."""
    with path.open("rb") as file:
        return _detect_unpacker(file) is not None


def open_lines(path: Path) -> BinaryIO:
    """Open `path` as JSON lines, one record per line. The caller closes the result."""
    try:
        file: BinaryIO = path.open("rb", buffering=1 << 18)
        packed_bytes = path.stat().st_size
        for _ in range(MAX_LAYERS + 1):
            if (unpack := _detect_unpacker(file)) is None:
                return file
            with file as packed:
                file = _spool_to_temporary_file(unpack(packed), packed_bytes)
            if unpack not in (streams.decompress_gzip, streams.decompress_zstd, streams.transcode_utf16):
                return file
        file.close()
        raise InvalidFileError(f"is packed more than {MAX_LAYERS} times over")
    except InvalidFileError as cause:
        raise InputError(f"{path} {cause}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _detect_unpacker(file: BinaryIO) -> Unpacker | None:
    start = file.read(1 << 14)
    file.seek(0)
    if start[257:262] == b"ustar":
        raise InvalidFileError("is a tar archive. Unpack it, and set `path` to the directory")
    unpack = next((unpack for magic, unpack in _UNPACKERS_BY_MAGIC.items() if start.startswith(magic)), None)
    return unpack or (document.read_record_lines if document.is_document(start) else None)


def _spool_to_temporary_file(chunks: Iterator[bytes], packed_bytes: int) -> BinaryIO:
    spool = TemporaryFile(buffering=1 << 18)  # noqa: SIM115
    try:
        size = 0
        for chunk in chunks:
            check_compression_ratio(size := size + len(chunk), packed_bytes)
            spool.write(chunk)
        spool.seek(0)
    except BaseException:
        spool.close()
        raise
    return cast(BinaryIO, spool)
