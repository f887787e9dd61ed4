"""The bytes of each image, once, in a file that is named by their hash and that only its owner can read."""

import os
from pathlib import Path
from uuid import uuid4

from distill_pipeline.core.identity import compute_image_hash
from distill_pipeline.core.storage import StateDirectory, open_private
from distill_pipeline.errors import StateError


class ImageStore:
    """Recorded images are permanent, like the records. Imported ones are deleted with their last source."""

    def __init__(self, state: StateDirectory) -> None:
        self.recorded_directory = state.recorded_images.absolute()
        self.imported_directory = state.imported_images.absolute()

    def add_recorded(self, image_id: str, data: bytes) -> None:
        _write_file(self.recorded_directory / image_id, data)

    def add_imported(self, image_id: str, data: bytes) -> None:
        if not (self.recorded_directory / image_id).exists():
            _write_file(self.imported_directory / image_id, data)

    def find_path(self, image_id: str) -> Path | None:
        paths = (directory / image_id for directory in (self.recorded_directory, self.imported_directory))
        return next(filter(Path.exists, paths), None)

    def read(self, image_id: str) -> bytes:
        """Return the bytes of `image_id`. Raise StateError if they are missing or do not have that hash."""
        if (path := self.find_path(image_id)) is None:
            raise StateError(f"The image {image_id} is missing from the state directory. Materialize all assets again.")
        if compute_image_hash(data := path.read_bytes()) != image_id:
            raise StateError(f"{path} is corrupt. Restore it from a backup, or delete it to leave out its runs.")
        return data

    def list_ids(self) -> set[str]:
        return _list_files(self.recorded_directory) | _list_files(self.imported_directory)

    def prune_imported(self, used_ids: set[str]) -> None:
        """Delete the imported images that are not in `used_ids`, or that have been recorded since."""
        if stored_ids := _list_files(self.imported_directory):
            for image_id in stored_ids - (used_ids - _list_files(self.recorded_directory)):
                (self.imported_directory / image_id).unlink()


def _list_files(directory: Path) -> set[str]:
    return set(os.listdir(directory)) if directory.exists() else set()  # noqa: PTH208 (no Path for each of many files)


def _write_file(path: Path, data: bytes) -> None:
    """Write `path` atomically, also among concurrent writers. A file that a crash truncated is written again."""
    if path.exists() and path.stat().st_size == len(data):
        return
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    temporary_path = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with open(temporary_path, "wb", opener=open_private) as file:
            file.write(data)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
