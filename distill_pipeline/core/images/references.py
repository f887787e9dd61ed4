"""A conversation holds an image as a reference, which survives wherever parts are joined into one text.

Records, rows and pages have MEDIA_PLACEHOLDER instead, and list the image ids beside the text.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from distill_pipeline.core.messages.trajectory import (
    MEDIA_PLACEHOLDER,
    MEDIA_PREFIX,
    Image,
    Media,
    Message,
    Part,
    Text,
    ToolResult,
)

# The reject reasons of images. Each is also the id of an image that has this defect and no stored bytes.
MISSING, DAMAGED, OVERSIZED = IMAGE_DEFECTS = ("missing_image", "damaged_image", "oversized_image")

IMAGE_ID = re.compile("|".join(["[0-9a-f]{64}", *IMAGE_DEFECTS]))
_REFERENCE = re.compile(rf"<\|media:({IMAGE_ID.pattern})\|>")
_REFERENCE_OR_PLACEHOLDER = re.compile(rf"<\|media(?::({IMAGE_ID.pattern}))?\|>")
_REFERENCE_LINE = re.compile(rf"\n?{_REFERENCE.pattern}")
_LEADING_REFERENCES = re.compile(rf"(?:{_REFERENCE.pattern}\n?)*")
_PLACEHOLDER = re.compile(re.escape(MEDIA_PLACEHOLDER))
# The line breaks around an image are those that joined the parts, and were not sent to the model.
_PLACEHOLDER_LINE = re.compile(rf"\n?{_PLACEHOLDER.pattern}\n?")


def find_image_ids(text: str) -> list[str]:
    return _REFERENCE.findall(text) if MEDIA_PREFIX in text else []


def list_placeholder_ids(text: str) -> list[str]:
    """Return an id for each placeholder of `to_placeholders(text)`. It is "" for media that is not stored."""
    return _REFERENCE_OR_PLACEHOLDER.findall(text)


def to_placeholders(text: str) -> str:
    return _REFERENCE.sub(MEDIA_PLACEHOLDER, text) if MEDIA_PREFIX in text else text


def to_references(text: str, image_ids: Iterable[str]) -> str:
    """Invert `to_placeholders`, with the `image_ids` that `list_placeholder_ids` returned."""
    references = (Image(image_id).text if image_id else MEDIA_PLACEHOLDER for image_id in image_ids)
    return _PLACEHOLDER.sub(lambda _: next(references, MEDIA_PLACEHOLDER), text)


def remove_references(text: str) -> str:
    """Return `text` as it would be without its images, and so without the line breaks that join them to it."""
    return _REFERENCE_LINE.sub("", split_leading_references(text)[1])


def list_trailing_reference_offsets(text: str) -> list[int]:
    """Return the offset of each reference in the sequence that ends `text`, the last first. Each is on its own line."""
    offsets, end = [], len(text)
    while end > 0 and _REFERENCE.fullmatch(text, start := text.rfind("\n", 0, end) + 1, end):
        offsets.append(start)
        end = start - 1
    return offsets


def split_leading_references(text: str) -> tuple[str, str]:
    """Return the references that open `text`, and the rest of it."""
    end = _LEADING_REFERENCES.match(text).end()  # type: ignore[union-attr]
    return text[:end].rstrip("\n"), text[end:]


def split_at_placeholders(text: str) -> list[str]:
    """Return the texts before, between and after the placeholders of `text`."""
    return _PLACEHOLDER_LINE.split(text)


def format_task_text(text: str, image_ids: Iterable[str]) -> str:
    """Return what identifies a task with `text` and `image_ids`, wherever in its prompt the images stand."""
    return "\n".join([text.strip(), *image_ids])


def detach_images(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """Return `messages` with placeholders for their images, and the ids of those images in order."""
    image_ids = [image_id for message in messages for image_id in find_image_ids(message.text)]
    return [replace(message, parts=list(map(_detach_part, message.parts))) for message in messages], image_ids


def _detach_part(part: Part) -> Part:
    if isinstance(part, (Text, ToolResult)):
        return replace(part, text=to_placeholders(part.text))
    return Media() if type(part) is Image else part
