"""Tablassert stores a prompt's message as the Python repr of its list of parts. This module decodes it."""

import ast
import re
from codecs import escape_decode
from contextlib import suppress

import msgspec
from stringzilla import contains

from distill_pipeline.core.messages.parsing import get_content_text
from distill_pipeline.core.text import replace_surrogates

_PARTS_START = "[{'type': "
_TEXT_START = b"[{'type': 'text', 'text': "
_JSON_START = b'"' + _TEXT_START
_TEXT_OFFSET = len(_TEXT_START)
_TEXT_ENDS = {ord("'"): b"'}]", ord('"'): b'"}]'}  # by the opening quote
_WIDE_ESCAPE = re.compile(rb"\\(?:\\|(x[89a-f].|u.{4}|U.{8}))")


def decode_prompt_content(content: msgspec.Raw) -> str:
    """Return the text of a prompt message whose `content` is still JSON."""
    raw = bytes(content)
    if raw.startswith(_JSON_START) and not contains(raw, b"}, {'"):  # one text part, as nearly all have
        try:
            # escape_decode works on UTF-8, many times faster than the parsers. It knows all escapes but these.
            if contains(raw, b"\\u") or contains(raw, b"\\x") or contains(raw, b"\\U") or contains(raw, b"\\/"):
                literal = _WIDE_ESCAPE.sub(_encode_escape, msgspec.json.decode(raw).encode())[_TEXT_OFFSET:]
            else:
                literal = escape_decode(raw[_TEXT_OFFSET + 1 : -1])[0]
            if len(literal) > 3 and literal.endswith(_TEXT_ENDS[literal[0]]):
                return escape_decode(literal[1:-3])[0].decode()
        except ValueError, OverflowError, KeyError:
            pass
    value = msgspec.json.decode(raw)
    if type(value) is str and value.startswith(_PARTS_START):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # it only looked like one
            return replace_surrogates(get_content_text(ast.literal_eval(value)))
    return get_content_text(value)


def _encode_escape(escape: re.Match[bytes]) -> bytes:
    return replace_surrogates(chr(int(escape[1][1:], 16))).encode() if escape[1] else escape[0]
