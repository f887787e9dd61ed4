"""Layers around a stream of bytes: compression and UTF-16."""

import codecs
import gzip
from collections.abc import Iterator
from compression import zstd
from functools import partial
from typing import Any, BinaryIO

from distill_pipeline.ingest.containers.limits import InvalidFileError


def read_chunks(file: Any) -> Iterator[bytes]:
    try:
        yield from iter(partial(file.read, 1 << 20), b"")
    except zstd.ZstdError as error:
        raise InvalidFileError(f"is damaged: {error}") from None


def decompress_gzip(file: BinaryIO) -> Iterator[bytes]:
    return read_chunks(gzip.GzipFile(fileobj=file, mode="rb"))


def decompress_zstd(file: BinaryIO) -> Iterator[bytes]:
    return read_chunks(zstd.ZstdFile(file))


def transcode_utf16(file: BinaryIO) -> Iterator[bytes]:
    return (text.encode() for text in codecs.iterdecode(read_chunks(file), "utf-16", errors="replace"))
