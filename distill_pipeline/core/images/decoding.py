"""Decode an image within the limits, and remove its metadata without changing a pixel."""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import PIL.Image

from distill_pipeline.core.images.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from distill_pipeline.core.images.references import DAMAGED, OVERSIZED
from distill_pipeline.errors import InputError

ANIMATED = "has_media"  # an animation is a video
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_PNG_SIGNATURE, _JPEG_START, _JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"\xff\xd9"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
# Any marker that begins a segment or ends the image. The other sequences occur inside the data of a scan.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_JPEG_METADATA_MARKERS, _JPEG_SCAN_MARKER = frozenset([*range(0xE0, 0xF0), 0xFE]), 0xDA
# These two application segments decide the color space. The fields after this many bytes may hold a thumbnail.
_JPEG_COLOR_SEGMENTS, _JPEG_COLOR_BYTES = (b"JFIF\0", b"Adobe"), 12


class ImageError(InputError):
    """An image cannot be published. `reject_reason` is that of its runs."""

    def __init__(self, reject_reason: str, cause: str) -> None:
        super().__init__(cause)
        self.reject_reason = reject_reason


class EncodedImage(NamedTuple):
    data: bytes
    format: str  # "png" or "jpeg": the file suffix, and the subtype of the content type


def check_byte_count(byte_count: int) -> None:
    if byte_count > MAX_IMAGE_BYTES:
        raise ImageError(OVERSIZED, f"it has {byte_count:,} bytes, and the limit is {MAX_IMAGE_BYTES >> 20} MiB")


def decode_image(data: bytes) -> PIL.Image.Image:
    """Decode all pixels of `data`. Raise ImageError if it is damaged, animated or over a limit."""
    check_byte_count(len(data))
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise PIL.Image.DecompressionBombError
        is_animated = image.format != "MPO" and getattr(image, "is_animated", False)  # MPO: a JPEG with a preview
        image.load()
    except PIL.Image.DecompressionBombError:
        raise ImageError(OVERSIZED, f"it has more than the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise ImageError(DAMAGED, "it is no PNG, JPEG, WebP or GIF image") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise ImageError(DAMAGED, f"it cannot be decoded: {error}") from None
    if is_animated:
        raise ImageError(ANIMATED, "it is an animation")
    return image


def strip_metadata(data: bytes) -> EncodedImage:
    """Return the image `data`, which `decode_image` accepts, with its pixels and nothing else.

    Pillow would encode the pixels again, which changes those of a JPEG and takes most of a release's time for a PNG.
    """
    if data.startswith(_PNG_SIGNATURE):
        return EncodedImage(b"".join([_PNG_SIGNATURE, *_select_png_chunks(data)]), "png")
    if data.startswith(_JPEG_START):
        return EncodedImage(b"".join([_JPEG_START, *_select_jpeg_segments(data), _JPEG_END]), "jpeg")
    decode_image(data).save(buffer := io.BytesIO(), "PNG")
    return strip_metadata(buffer.getvalue())


def _select_png_chunks(data: bytes) -> Iterator[bytes]:
    offset, chunk_type = len(_PNG_SIGNATURE), b""
    while offset < len(data) and chunk_type != b"IEND":
        # A chunk is its length, its type, its content and a checksum.
        end, chunk_type = offset + 12 + int.from_bytes(data[offset : offset + 4]), data[offset + 4 : offset + 8]
        if chunk_type in _PNG_PIXEL_CHUNKS:
            yield data[offset:end]
        offset = end


def _select_jpeg_segments(data: bytes) -> Iterator[bytes]:
    marker = _JPEG_MARKER.search(data)
    while marker and marker[0] != _JPEG_END:
        start, code = marker.end(), marker[0][1]
        end = start + int.from_bytes(data[start : start + 2])  # the length counts its own two bytes
        next_marker = _JPEG_MARKER.search(data, end)
        if code == _JPEG_SCAN_MARKER:
            yield data[marker.start() : next_marker.start() if next_marker else None]
        elif code not in _JPEG_METADATA_MARKERS:
            yield data[marker.start() : end]
        elif code in (0xE0, 0xEE) and (content := data[start + 2 : end]).startswith(_JPEG_COLOR_SEGMENTS):
            content = content[:_JPEG_COLOR_BYTES] + b"\0\0"  # in JFIF, a thumbnail of 0 by 0 pixels
            yield marker[0] + (len(content) + 2).to_bytes(2) + content
        marker = next_marker
