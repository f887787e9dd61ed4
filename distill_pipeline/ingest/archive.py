"""Compressed copies of logs that their tools rotate, so that a deleted file keeps its rows.

The trajectory store is a cache, and is parsed again after an upgrade. These copies are what it is then parsed from.
Each is one chunk of a file, named by the hash of its content.
"""

import os
from compression import zstd
from pathlib import Path
from typing import BinaryIO

import msgspec

from distill_pipeline.core.settings.sources import Source
from distill_pipeline.core.storage import open_private, write_json
from distill_pipeline.errors import StateError
from distill_pipeline.ingest.chunks import Chunk
from distill_pipeline.ingest.formats import FORMATS

MANIFEST_NAME = "manifest.json"
_SUFFIX = ".zst"
_BLOCK_BYTES = 8 << 20


class ArchivedFile(msgspec.Struct, omit_defaults=True):
    root: str  # the path in `sources` under which it was found
    format: str
    chunk_hashes: list[str]
    image_ids: list[str] = []  # of all its images
    image_files: dict[str, str] = {}  # the id of each image file that it names, by path


class ArchiveManifest(msgspec.Struct):
    files: dict[str, ArchivedFile] = {}  # by path
    forgotten_paths: list[str] = []  # their rows are meant to leave the dataset

    @property
    def image_ids(self) -> set[str]:
        return {image_id for file in self.files.values() for image_id in file.image_ids}


def describe_file(root: str, format_name: str, chunks: list[Chunk]) -> ArchivedFile:
    image_ids = sorted({image_id for chunk in chunks for image_id in chunk.image_ids})
    image_files = {path: image_id for chunk in chunks for path, (_, image_id) in chunk.image_files.items()}
    return ArchivedFile(root, format_name, [chunk.hash for chunk in chunks], image_ids, image_files)


def should_keep(source: Source, format_name: str) -> bool:
    if format_name not in FORMATS:
        return False
    return FORMATS[format_name].is_rotated if source.keep_deleted is None else source.keep_deleted


def get_copy_path(directory: Path, chunk_hash: str) -> Path:
    return directory / f"{chunk_hash}{_SUFFIX}"


def write_copy(directory: Path, file: BinaryIO, chunk: Chunk) -> int:
    """Copy the bytes of `chunk` from `file`, and return the copy's size."""
    directory.mkdir(mode=0o700, exist_ok=True)
    temporary = directory / f".{os.getpid()}.tmp"
    with open(temporary, "wb", opener=open_private) as copy:
        for start in range(chunk.start, max(chunk.end, chunk.start + 1), _BLOCK_BYTES):
            copy.write(zstd.compress(os.pread(file.fileno(), min(_BLOCK_BYTES, chunk.end - start), start), 1))
        size = copy.tell()
    temporary.replace(get_copy_path(directory, chunk.hash))
    return size


def read_copy_sizes(directory: Path) -> dict[str, int]:
    """Return each copy's size by its hash. A copy that a crash truncated is found by its size, and written again."""
    entries = list(os.scandir(directory)) if directory.exists() else []
    return {entry.name.removesuffix(_SUFFIX): entry.stat().st_size for entry in entries}


def read_manifest(directory: Path) -> ArchiveManifest:
    path = directory / MANIFEST_NAME
    try:
        return msgspec.json.decode(path.read_bytes(), type=ArchiveManifest)
    except FileNotFoundError:
        return ArchiveManifest()
    except msgspec.DecodeError as error:
        raise StateError(f"{path} is corrupt: {error}. Restore it from a backup.") from None


def write_manifest(directory: Path, manifest: ArchiveManifest) -> None:
    """Replace the manifest, and delete the copies that it no longer lists."""
    directory.mkdir(mode=0o700, exist_ok=True)
    write_json(directory / MANIFEST_NAME, manifest)
    used = {f"{chunk_hash}{_SUFFIX}" for file in manifest.files.values() for chunk_hash in file.chunk_hashes}
    for path in list(directory.iterdir()):
        if path.name not in used and path.name != MANIFEST_NAME and not path.is_dir():
            path.unlink()


def is_under(path: str, file: ArchivedFile, root: Path) -> bool:
    """Return whether the archived `file` at `path` belongs to the source or directory `root`."""
    return file.root == str(root) or Path(os.path.abspath(path)).is_relative_to(os.path.abspath(root))  # noqa: PTH100
