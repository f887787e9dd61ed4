"""How far each raw file has been parsed. Files are parsed in byte ranges, so a later run parses only what is new."""

import errno
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
import xxhash

CHUNK_BYTES = 64 << 20
# A smaller last chunk is parsed again with what was appended to it, so that chunks do not multiply.
MIN_CLOSED_SHARE = 1 / 16


class Chunk(msgspec.Struct, omit_defaults=True):
    """The lines that begin in one byte range. Line numbers count from the chunk's first line."""

    start: int  # the offset of its first line
    end: int  # the offset after its last line
    hash: str = ""  # of the bytes between them
    lines: int = 0
    blank_lines: int = 0
    calls: int = 0  # calls and whole conversations
    pack: str = ""  # it may hold other chunks too
    row_ranges: dict[str, tuple[int, int]] = {}  # by table: the first row in the pack's table, and the row count
    skipped: dict[str, int] = {}  # by reason
    repaired_lines: int = 0
    invalid_lines: list[tuple[int, str]] = []
    field_names: list[str] = []  # of its first record, for the advice to name one as `outcome`
    is_terminated: bool = True  # its last line ends with a line break
    copy_size: int = 0  # of its copy in imported/, if it has one
    image_ids: set[str] = set()  # of the images that were imported with it
    image_files: dict[str, tuple[FileSignature, str]] = {}  # by the path that it names, with the image's id


class FileSignature(msgspec.Struct, frozen=True, array_like=True):
    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0
    inode: int = 0


def read_signature(path: Path) -> FileSignature:
    """Return the empty signature if `path` does not exist."""
    try:
        status = path.stat()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
            raise
        return FileSignature()
    return FileSignature(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


class IndexedFile(msgspec.Struct, omit_defaults=True):
    path: str
    parse_key: str  # a hash of the settings and the other files that decide how it is parsed
    signature: FileSignature
    format: str = ""  # empty until it is detected
    chunks: list[Chunk] = []
    is_parsed: bool = False  # the chunks cover the file as of `signature`
    is_appendable: bool = False  # its lines are independent, so its chunks stay valid when it grows
    format_error: str = ""

    def find_valid_chunks(self, signature: FileSignature) -> list[Chunk]:
        """Return the leading chunks that need no second parse. An edit can be anywhere, so all are hashed."""
        if signature == self.signature:
            return self.chunks
        chunks = self.chunks.copy() if self.is_appendable else []
        while chunks and not (
            chunks[-1].is_terminated and chunks[-1].end - chunks[-1].start >= MIN_CLOSED_SHARE * CHUNK_BYTES
        ):
            chunks.pop()
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as threads:
            checks = threads.map(partial(_is_unchanged, Path(self.path)), chunks)
            valid_count = next((index for index, is_same in enumerate(checks) if not is_same), len(chunks))
            threads.shutdown(cancel_futures=True)
        return chunks[:valid_count]


def _is_unchanged(path: Path, chunk: Chunk) -> bool:
    """Hash through a memory map, which takes a third of the time of reading."""
    offset = chunk.start - chunk.start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < chunk.end or chunk.start == chunk.end:
            return chunk.start == chunk.end
        with mmap.mmap(file.fileno(), chunk.end - offset, access=mmap.ACCESS_READ, offset=offset) as data:
            return xxhash.xxh3_128_hexdigest(memoryview(data)[chunk.start - offset :]) == chunk.hash
