"""Take the image out of a content block of any API or log format. No URL is fetched.

A parser keeps images only inside `collect_images`. Elsewhere an image is a Media part, and is not decoded.
"""

import io
import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol
from urllib.parse import unquote

from distill_pipeline.core.identity import compute_image_hash
from distill_pipeline.core.images.references import DAMAGED
from distill_pipeline.core.messages.trajectory import Image, Media

# A block nests its bytes or its path under these keys. The first that is present counts.
_BASE64_KEYS = ("data", "base64", "bytes", "content")
_SOURCE_KEYS = ("image_url", "image", "source", "inlineData", "inline_data", "file", *_BASE64_KEYS, "url", "path")
_TYPE_KEYS = ("type", "modality", "media_type", "mediaType", "mime_type", "mimeType", "mime")
_IMAGE_TYPE = re.compile("image|screenshot")
_DATA_URL = re.compile(r"data:([^,;]*)[^,]{0,200};base64,")
_FILE_NAME = re.compile(
    r"(?![a-z][a-z0-9+.-]+:)[^\0\n]{1,4096}\.(?:png|jpe?g|jfif|webp|gif|bmp|tiff?|hei[cf]|avif|svg)", re.IGNORECASE
)


class ImageCollector(Protocol):
    """Each method returns the id of the image, or "" if it is not stored."""

    def add_bytes(self, data: bytes) -> str: ...

    def add_file(self, name: str) -> str: ...

    def add_recorded(self, image_id: str) -> str:
        """Add an image that a line of records.ndjson lists."""


class ImageBuffer:
    """Holds the images of one prompt until its call is recorded. A request may not make the recorder read a file."""

    def __init__(self) -> None:
        self.images: dict[str, bytes] = {}

    def add_bytes(self, data: bytes) -> str:
        self.images[image_id := compute_image_hash(data)] = data
        return image_id

    def add_file(self, name: str) -> str:
        return ""

    def add_recorded(self, image_id: str) -> str:
        return ""


active_collector: ContextVar[ImageCollector | None] = ContextVar("active_collector", default=None)


@contextmanager
def collect_images[T: ImageCollector | None](collector: T) -> Iterator[T]:
    """Give `collector` each image that is parsed in this block."""
    token = active_collector.set(collector)
    try:
        yield collector
    finally:
        active_collector.reset(token)


def is_image_file_name(name: str) -> bool:
    """Return whether `name` is a path, and no URL, with the suffix of an image. Its format may be unsupported."""
    return bool(_FILE_NAME.fullmatch(name))


def read_media(block: dict[str, Any]) -> Media:
    """Return an Image if the media `block` holds or names an image that the active collector stores."""
    if (collector := active_collector.get()) is None:
        return Media()
    value: Any = block
    key, is_image = "", False
    while isinstance(value, dict):
        key = next(filter(value.get, _SOURCE_KEYS), "")
        is_image |= key.startswith("image") or any(_IMAGE_TYPE.search(str(value.get(name))) for name in _TYPE_KEYS)
        value = value.get(key)
    image_id = _collect_value(collector, key, value, is_image)
    return Image(image_id) if image_id else Media()


def _collect_value(collector: ImageCollector, key: str, value: Any, is_image: bool) -> str:
    if isinstance(value, str) and (header := _DATA_URL.match(value)):
        is_image = is_image or header[1].startswith("image/")
        return _collect_base64(collector, value[header.end() :]) if is_image else ""
    if not is_image:
        return ""
    if isinstance(value, bytes):
        return collector.add_bytes(value)
    if hasattr(value, "save"):  # a Pillow image, which smolagents sends as PNG
        value.save(buffer := io.BytesIO(), format="PNG")
        return collector.add_bytes(buffer.getvalue())
    if not isinstance(value, str):
        return ""
    if is_image_file_name(name := unquote(value[7:]) if value.startswith("file://") else value):
        return collector.add_file(name)
    is_base64 = (key in _BASE64_KEYS or key == "image") and ":" not in value[:40]
    return _collect_base64(collector, value) if is_base64 else ""


def _collect_base64(collector: ImageCollector, text: str) -> str:
    """Accept the standard and the URL-safe alphabet, with or without padding and line breaks."""
    try:
        return collector.add_bytes(b64decode(text.replace("-", "+").replace("_", "/") + "=="))
    except ValueError:
        return DAMAGED
