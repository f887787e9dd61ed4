"""One task."""

import re
from pathlib import Path
from typing import Any

import msgspec

from distill_pipeline.core.identity import compute_image_hash
from distill_pipeline.core.images.collection import is_image_file_name
from distill_pipeline.core.images.limits import MAX_IMAGE_BYTES
from distill_pipeline.core.images.references import MISSING, format_task_text
from distill_pipeline.core.text import compute_file_digest

# Optional columns that the pipeline reads itself.
USER_INSTRUCTIONS_COLUMN = "user_instructions"
ADDITIONAL_ARGS_COLUMN = "additional_args"
INPUT_FILES_COLUMN = "input_files"
IMAGES_COLUMN = "images"

GENERATED_ID_PREFIX = "generated~"  # reserved, so that the id alone shows who wrote a task


class Task(msgspec.Struct, gc=False):
    """A table's other columns are in `fields`. `task["name"]` reads any column."""

    id: str
    prompt: str
    expected: str = ""
    fields: dict[str, str] = {}
    folder: str = ""  # the directory of an article's files
    is_remote: bool = False  # the directory is filled from PMC when the task first runs
    is_sample: bool = False

    def __getitem__(self, name: str) -> Any:
        return self.fields[name] if name in self.fields else getattr(self, name)

    @property
    def is_generated(self) -> bool:
        return self.id.startswith(GENERATED_ID_PREFIX)

    def files(self) -> list[Path]:
        """Return an article's files, except those that operating systems and spreadsheets create."""
        root = Path(self.folder)
        paths = sorted(root.rglob("*")) if self.folder else []
        return [path for path in paths if path.is_file() and not any(map(is_system_file, path.relative_to(root).parts))]

    def file_hashes(self) -> list[tuple[str, str]]:
        """Return the name and digest of each file and image. An article from PMC has none: its id names its content."""
        files = [] if self.is_remote or not self.folder else self.files()
        hashes = [(path.relative_to(self.folder).as_posix(), compute_file_digest(path)) for path in files]
        return hashes + [(f"image {index}", digest) for index, digest in enumerate(self.image_hashes())]

    @property
    def images(self) -> list[Path]:
        """The files that the `images` column names."""
        return [Path(name).expanduser().absolute() for name in self.image_names]

    @property
    def image_names(self) -> list[str]:
        """The paths in the `images` column. A cell that names no image file, such as a URL, has none."""
        # `dict.items` does not count as a read of every column. The content of the images is part of the task's key.
        for name, cell in dict.items(self.fields):
            if name.lower() == IMAGES_COLUMN:
                return _parse_image_names(cell)
        return []

    def image_hashes(self) -> list[str]:
        return list(map(_hash_image_file, self.images))

    def format_content(self) -> str:
        """Return the text that identifies the task: its prompt, and the hashes of its images."""
        return format_task_text(self.prompt, hashes) if (hashes := self.image_hashes()) else self.prompt

    def columns(self) -> dict[str, str]:
        """Return every column except the prompt."""
        return {"id": self.id, "expected": self.expected, **self.fields}


def _parse_image_names(cell: str) -> list[str]:
    """`cell` is a JSON list, or has its paths separated by semicolons or line breaks."""
    try:
        names = msgspec.json.decode(cell, type=list[str])
    except msgspec.DecodeError:
        names = [name.strip() for name in re.split(r"[;\n]", cell) if name.strip()]
    return names if any(map(is_image_file_name, names)) else []


def _hash_image_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return compute_image_hash(file.read(MAX_IMAGE_BYTES + 1))
    except OSError:
        return MISSING


def is_system_file(name: str) -> bool:
    return name.startswith((".", "~$", "__"))
