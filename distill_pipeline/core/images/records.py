"""A recorded message has a placeholder for each image in its `content`, and their ids in its `extra`."""

from typing import Any

import msgspec

from distill_pipeline.core.images.collection import ImageBuffer
from distill_pipeline.core.images.references import IMAGE_DEFECTS, list_placeholder_ids, to_placeholders
from distill_pipeline.core.messages.trajectory import MEDIA_PREFIX
from distill_pipeline.core.records import RecordedMessage
from distill_pipeline.core.text import to_json

# In `extra`, the list of ids. Among the fields that `CallLog.record` receives, the bytes by id.
IMAGES_KEY = "images"


def to_recorded_images(
    messages: list[RecordedMessage], buffer: ImageBuffer | None
) -> tuple[list[RecordedMessage], dict[str, Any]]:
    """Return `messages` without references, and the fields that make `CallLog.record` store the images of `buffer`."""
    images = buffer.images if buffer else {}
    recorded = [
        _move_references(message, images) if MEDIA_PREFIX in message.content else message for message in messages
    ]
    return recorded, {IMAGES_KEY: images} if images else {}


def get_recorded_image_ids(extra: str) -> list[str]:
    return msgspec.json.decode(extra).get(IMAGES_KEY) or [] if IMAGES_KEY in extra else []


def remove_recorded_image_ids(extra: str) -> str:
    fields = {key: value for key, value in msgspec.json.decode(extra or "{}").items() if key != IMAGES_KEY}
    return to_json(fields).decode() if fields else ""


def _move_references(message: RecordedMessage, images: dict[str, bytes]) -> RecordedMessage:
    """A reference to none of `images` is text that looks like one. It gets no id, so its run is `has_media`."""
    image_ids = [key if key in images or key in IMAGE_DEFECTS else "" for key in list_placeholder_ids(message.content)]
    extra = message.extra
    if any(image_ids):
        extra = to_json(msgspec.json.decode(extra or "{}") | {IMAGES_KEY: image_ids}).decode()
    return RecordedMessage(message.role, to_placeholders(message.content), extra)
