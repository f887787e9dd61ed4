"""The limits of the images that are published."""

MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 40_000_000
MAX_RUN_IMAGE_BYTES = 256 << 20  # a row holds all images of its conversation, and a repeated one each time
