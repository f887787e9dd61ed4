import io

import PIL.Image
import PIL.PngImagePlugin
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill_pipeline.core.identity import compute_image_hash
from distill_pipeline.core.images import references
from distill_pipeline.core.images.decoding import ImageError, decode_image, strip_metadata
from distill_pipeline.core.messages.trajectory import Image
from distill_pipeline_tests.support.images import decode_pixels, make_image

SECRET = b"52.52N 13.40E"


def build_metadata_options():
    exif, text = PIL.Image.Exif(), PIL.PngImagePlugin.PngInfo()
    exif[0x010E], exif[0x0112] = SECRET.decode(), 6  # description and orientation
    text.add_text("Comment", SECRET.decode())
    return {"exif": exif, "pnginfo": text, "comment": SECRET, "xmp": SECRET, "icc_profile": SECRET}


VARIANTS = [
    *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "1")),
    ("PNG", "P", {"transparency": 3}),
    *(("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")),
    ("JPEG", "RGB", {"progressive": True, "restart_marker_blocks": 1}),
    ("JPEG", "RGB", {"keep_rgb": True}),
    ("MPO", "RGB", {"save_all": True, "append_images": [PIL.Image.new("RGB", (4, 4))]}),
    ("WEBP", "RGBA", {}),
    ("GIF", "P", {}),
]


@pytest.mark.parametrize(("image_format", "mode", "options"), VARIANTS)
def test_strip_metadata_keeps_pixels_and_removes_metadata_and_trailing_bytes(image_format, mode, options):
    data = make_image(1, image_format, mode, **options, **build_metadata_options()) + SECRET
    decode_image(data)
    stripped = strip_metadata(data).data
    image = PIL.Image.open(io.BytesIO(stripped))
    assert (SECRET in stripped, dict(image.getexif()), image.info.get("icc_profile")) == (False, {}, None)
    assert decode_pixels(stripped) == decode_pixels(data)


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 700), st.binary(max_size=3), st.integers(0, 3))
def test_mutated_image_is_rejected_or_published_with_the_same_pixels(image_format, offset, inserted, removed_count):
    data = make_image(2, image_format)
    data = data[:offset] + inserted + data[offset + removed_count :]
    try:
        decode_image(data)
    except ImageError as error:
        assert error.reject_reason in references.IMAGE_DEFECTS
    else:
        assert decode_pixels(strip_metadata(data).data) == decode_pixels(data)


def test_image_hash_is_pinned():
    assert compute_image_hash(b"abc") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


@given(
    st.lists(st.sampled_from(["a", "\n", "<|media|>", "<|media:", "|>", Image("0" * 64).text, Image("f" * 64).text]))
)
def test_placeholders_and_ids_restore_the_text(pieces):
    text = "".join(pieces)
    assert references.to_references(references.to_placeholders(text), references.list_placeholder_ids(text)) == text
