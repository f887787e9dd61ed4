"""Store the images of the chunk that is being parsed, and find the chunks whose images have changed."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from stringzilla import contains

from distill_pipeline.core.identity import compute_image_hash
from distill_pipeline.core.images.limits import MAX_IMAGE_BYTES
from distill_pipeline.core.images.references import IMAGE_DEFECTS, IMAGE_ID, MISSING, OVERSIZED
from distill_pipeline.core.images.store import ImageStore
from distill_pipeline.ingest.chunks import Chunk, read_signature

# Without the angle brackets, which some JSON encoders escape.
_REFERENCE = re.compile(rf"\|media:(?:{IMAGE_ID.pattern})\|".encode())


class ChunkImageCollector:
    """An ImageCollector that lists in `chunk` what it stores, and each file that it reads."""

    def __init__(self, store: ImageStore, chunk: Chunk, path: Path, root: Path, kept_files: Mapping[str, str]) -> None:
        """The log at `path` may name only files under `root`. `kept_files` has the ids of those that are deleted."""
        self._store, self._chunk, self._kept_files = store, chunk, kept_files
        self._directory, self._root = path.parent, root

    def add_bytes(self, data: bytes) -> str:
        if len(data) > MAX_IMAGE_BYTES:
            return OVERSIZED
        if (image_id := compute_image_hash(data)) not in self._chunk.image_ids:
            self._store.add_imported(image_id, data)
            self._chunk.image_ids.add(image_id)
        return image_id

    def add_file(self, name: str) -> str:
        """`name` is relative to the log's directory, or else to the root of the source."""
        real_root, image_id = Path(os.path.realpath(self._root)), ""
        for path in (self._directory / name, self._root / name):
            if image_id in ("", MISSING) and Path(os.path.realpath(path)).is_relative_to(real_root):
                if str(path) not in self._chunk.image_files:
                    self._chunk.image_files[str(path)] = read_signature(path), self._read_file(path)
                image_id = self._chunk.image_files[str(path)][1]
        return image_id

    def add_recorded(self, image_id: str) -> str:
        if not IMAGE_ID.fullmatch(image_id):
            return ""
        if not (self._store.recorded_directory / image_id).exists():  # the records are another state directory's
            self.add_file(f"{self._store.recorded_directory.name}/{image_id}")
        return image_id

    def _read_file(self, path: Path) -> str:
        if not path.is_file():
            if (image_id := self._kept_files.get(str(path), MISSING)) not in IMAGE_DEFECTS:
                self._chunk.image_ids.add(image_id)
            return image_id
        try:
            with path.open("rb") as file:
                return self.add_bytes(file.read(MAX_IMAGE_BYTES + 1))
        except PermissionError:
            return MISSING


def has_current_images(chunk: Chunk, stored_ids: set[str]) -> bool:
    """Return whether the images of `chunk` are among `stored_ids`, and the files that it names are unchanged."""
    return chunk.image_ids <= stored_ids and all(
        read_signature(Path(path)) == signature for path, (signature, _) in chunk.image_files.items()
    )


def escape_references(line: bytes) -> bytes:
    """Turn text in a log's `line` that looks like a reference into a placeholder, so that it gets no stored image."""
    return _REFERENCE.sub(b"|media|", line) if contains(line, b"|media:") else line
