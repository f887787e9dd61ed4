"""Inspect's `.eval` file: a zip archive with one JSON document for each sample."""

import zipfile
from collections.abc import Iterator
from typing import BinaryIO

from distill_pipeline.ingest.containers.document import remove_newlines
from distill_pipeline.ingest.containers.limits import InvalidFileError
from distill_pipeline.ingest.containers.streams import read_chunks

_HEADERS = ("header.json", "_journal/start.json")  # the first is written when the evaluation ends


def read_sample_lines(file: BinaryIO) -> Iterator[bytes]:
    """Yield each sample as a separate log: {"header": ..., "samples": [...]}."""
    try:
        with zipfile.ZipFile(file) as archive:
            names = dict.fromkeys(archive.namelist())  # a retried sample has two entries
            if not (header := next((name for name in _HEADERS if name in names), None)):
                raise InvalidFileError(
                    "is a zip archive, but no Inspect log. Unpack it, and set `path` to the directory"
                )
            for name in names:
                if name.startswith("samples/") and name.endswith(".json"):
                    for opening, member in ((b'{"header":', header), (b',"samples":[', name)):
                        yield opening
                        yield from map(remove_newlines, read_chunks(archive.open(member)))
                    yield b"]}\n"
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError) as error:
        raise InvalidFileError(f"is a damaged zip archive: {error}") from None
