"""Create small images, and compare published ones pixel for pixel."""

import base64
import io
import random
import re

import PIL.Image

from distill_pipeline.core.text import to_json
from distill_pipeline_tests.support.pipeline import ALL_FORMATS, make_chat, read_dataset_rows

WITH_VISION = [*ALL_FORMATS, "vision"]


def make_image(seed, image_format="PNG", mode="RGB", **options):
    image = PIL.Image.frombytes("RGB", (24, 16), random.Random(seed).randbytes(24 * 16 * 3)).convert(mode)
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def to_base64(data):
    return base64.b64encode(data).decode()


def to_data_url(data):
    return f"data:image/png;base64,{to_base64(data)}"


def make_image_part(data):
    return {"type": "image_url", "image_url": {"url": to_data_url(data)}}


def make_image_chat(data, question="What is this?", answer="A cat.", **fields):
    return make_chat([make_image_part(data), {"type": "text", "text": question}], answer, **fields)


def decode_pixels(data):
    image = PIL.Image.open(io.BytesIO(data))
    return image.size, image.convert("RGBA").tobytes()


def list_row_pixels(row):
    return [decode_pixels(cell["bytes"]) for cell in row["images"]]


def read_vision_pixels():
    return list(map(list_row_pixels, read_dataset_rows("vision")))


def list_wire_pixels(request):
    """Return the pixels of each PNG in `request`, wherever its API puts the base64 text."""
    return [decode_pixels(base64.b64decode(text)) for text in re.findall(rb"iVBOR[\w+/=]+", to_json(request))]
