"""Export `vision` rows: the images become files in a directory beside the JSON Lines file."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from distill_pipeline.core.images.references import split_at_placeholders
from distill_pipeline.core.messages.rendering import Turn
from distill_pipeline.core.storage import write_atomically
from distill_pipeline.dataset.configs.config import Row
from distill_pipeline.dataset.configs.vision import count_images, to_multimodal_turn

# LLaMA-Factory counts these tags in every turn, and stops unless each has its file.
_MEDIA_TAG = re.compile("<(image|video|audio)>")


class VisionRowConverter:
    """Applies the text converter `convert_text` to a row, and adds the paths of its images."""

    def __init__(self, convert_text: Callable[[Row], Iterable[Row]], output_path: Path, is_llama_factory: bool) -> None:
        self._convert_text = convert_text
        self._image_directory = output_path.absolute().with_name(f"{output_path.stem}_images")
        self._is_llama_factory = is_llama_factory

    def __call__(self, row: Row) -> Iterator[Row]:
        for line in self._convert_text(row):
            paths = list(map(self._write_image, row["images"][: count_images(line)]))
            if self._is_llama_factory:  # its `media_dir` defaults to the directory of dataset_info.json
                names = [f"{path.parent.name}/{path.name}" for path in paths]
                yield line | {"messages": list(map(_to_tagged_turn, line["messages"])), "images": names}
            else:
                yield line | {
                    "messages": list(map(to_multimodal_turn, line["messages"])),
                    "images": list(map(str, paths)),
                }

    def _write_image(self, cell: Row) -> Path:
        if not (path := self._image_directory / Path(cell["path"]).name).exists():  # the name holds the hash
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(cell["bytes"])
        return path


def _to_tagged_turn(turn: Turn) -> Turn:
    texts = [_MEDIA_TAG.sub(r"<\1 >", text) for text in split_at_placeholders(turn["content"])]
    return turn | {"content": "<image>".join(texts)}
