"""Whole conversations with images. In memory a row has the turns of `sft`, with a placeholder for each image."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.images.references import split_at_placeholders
from distill_pipeline.core.messages.rendering import Turn, truncate_after_last_reply
from distill_pipeline.core.messages.trajectory import MEDIA_PLACEHOLDER
from distill_pipeline.dataset.configs.config import DatasetConfig, Row, SelectedRun, build_conversation_row
from distill_pipeline.errors import RunError


def _build_rows(selected: SelectedRun) -> Iterator[Row]:
    for run, image_ids in zip(selected.run.conversations, selected.image_ids, strict=True):
        if sum(message.text.count(MEDIA_PLACEHOLDER) for message in run.messages) < len(image_ids):
            raise RunError(
                f"{run.origin.path}, line {run.origin.line}: a redacted secret spans an image, so the row would have "
                "its images in the wrong turns. Reject that run, or list its task in `withdraw`."
            )
        if messages := truncate_after_last_reply(run.messages, must_be_target=True):
            row = build_conversation_row(messages, run.tools, run.origin.line)
            yield row | {"images": image_ids[: count_images(row)]}


def count_images(row: Row) -> int:
    return sum(turn["content"].count(MEDIA_PLACEHOLDER) for turn in row["messages"])


def to_multimodal_turn(turn: Turn) -> dict[str, Any]:
    """Return `turn` in TRL's shape: its content is a list of text parts and image parts."""
    first_text, *later_texts = split_at_placeholders(turn["content"])
    parts: list[dict[str, str | None]] = [{"type": "text", "text": first_text}] if first_text or not later_texts else []
    for text in later_texts:
        parts.append({"type": "image", "text": None})
        parts += [{"type": "text", "text": text}] if text else []
    return {"role": turn["role"], "content": parts}


def to_text_turn(turn: dict[str, Any]) -> Turn:
    """Invert `to_multimodal_turn`."""
    texts = [MEDIA_PLACEHOLDER if part["type"] == "image" else part["text"] for part in turn["content"]]
    return {"role": turn["role"], "content": "\n".join(texts)}


CONFIG = DatasetConfig(
    "vision",
    "one conversation of a passed run with images",
    {"images": "images", "messages": "multimodal_turns", "is_target": "flags"},
    ("vision",),
    _build_rows,
)
