"""Text decoding, JSON encoding and content hashes."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec
import stringzilla
import xxhash

from distill_pipeline.errors import InputError

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def read_text(path: Path) -> str:
    from bs4.dammit import UnicodeDammit  # slow to import, and most materializations read no such file

    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    # The BOM's encoding, else UTF-8, else Windows-1252. Statistical detectors misread short UTF-8 files.
    return UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"]).unicode_markup or "" if raw else ""


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate in `text`, which UTF-8 cannot encode, with U+FFFD."""
    return _LONE_SURROGATE.sub("\ufffd", text)


def encode_utf8(text: str) -> bytes:
    """Encode `text`, lone surrogates included. Unlike `str.encode`, this fills the string's UTF-8 cache."""
    try:
        return text.encode() if text.isascii() else bytes(stringzilla.Str(text))
    except UnicodeEncodeError, SystemError:  # stringzilla 5.3 raises SystemError for a lone surrogate
        return text.encode("utf-8", "surrogatepass")


def to_json(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=str)
    except UnicodeEncodeError:
        return replace_surrogates(json.dumps(msgspec.to_builtins(value, enc_hook=str), ensure_ascii=False)).encode()


def has_nonportable_number(value: dict[str, Any] | list[Any]) -> bool:
    """Return whether `value` holds a float or an integer over 63 bits, which JSON libraries serialize differently."""
    for item in value.values() if isinstance(value, dict) else value:
        kind = type(item)
        if kind is dict or kind is list:
            if has_nonportable_number(item):
                return True
        elif kind is float or (kind is int and item.bit_length() > 63):
            return True
    return False


def to_strict_json(raw: bytes) -> bytes:
    """Rewrite what Python's json module writes but JSON forbids: lone surrogates, NaN and a BOM."""
    return to_json(json.loads(raw.decode("utf-8-sig"), parse_constant=lambda _: None))


def compute_digest(value: Any) -> str:
    """Return a platform-independent hash of the JSON encoding of `value`."""
    return xxhash.xxh3_128_hexdigest(to_json(value))


def compute_file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()
