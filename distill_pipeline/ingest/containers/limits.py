"""Limits on the unpacked size of a file."""

MAX_DOCUMENT_BYTES = 512 << 20
# Logs that repeat the history compress well, but below this ratio. Small files are never refused.
MAX_COMPRESSION_RATIO = 500
ALWAYS_ALLOWED_BYTES = 128 << 20


class InvalidFileError(Exception):
    """A file cannot be unpacked. The message is a predicate whose subject is the file name."""


def check_compression_ratio(unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO * packed_bytes):
        raise InvalidFileError(
            f"unpacks to more than {MAX_COMPRESSION_RATIO} times its size, as a compression bomb does. "
            "If you trust it, unpack it yourself"
        )
