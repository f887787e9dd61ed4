"""Escape a trajectory's text for HTML. Its links, images and Markdown are never rendered."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from markupsafe import Markup, escape
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

MAX_HIGHLIGHTED_CHARS = 8000
_LEXERS = {
    name: get_lexer_by_name(name, stripnl=False, ensurenl=False)
    for name in ("python", "py", "json", "sql", "bash", "sh", "yaml", "javascript", "js")
}
_FORMATTER = HtmlFormatter(nowrap=True, classprefix="t-")
# Control, zero-width, bidirectional and tag characters, which can hide or reorder text.
_INVISIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]")
_OPENING_DELIMITER = re.compile(r"^[ \t]*(?:```([\w+-]{0,20})[ \t]*\r?\n|<code>\r?\n?)", re.MULTILINE)


def render_text(text: str, phrase: str = "") -> Markup:
    """Escape `text`, mark each occurrence of `phrase`, and show invisible characters as code points."""
    pieces = re.split(f"({re.escape(phrase)})", text, flags=re.IGNORECASE) if phrase else [text]
    html = "".join(
        f"<mark>{escape(piece)}</mark>" if index % 2 else escape(piece) for index, piece in enumerate(pieces)
    )
    return Markup(_INVISIBLE.sub(lambda match: f'<span class="code-point">U+{ord(match[0]):04X}</span>', html))


def render_code(text: str, language: str, phrase: str = "") -> Markup:
    """Highlight `text` as `language`, unless `render_text` has something to mark in it."""
    lexer = _LEXERS.get(language.lower())
    if not lexer or len(text) > MAX_HIGHLIGHTED_CHARS or contains_phrase(text, phrase) or _INVISIBLE.search(text):
        return render_text(text, phrase)
    return Markup(highlight(text, lexer, _FORMATTER).removesuffix("\n"))  # Pygments escapes it


class TextBlock(NamedTuple):
    """Prose, or code with its delimiters. The student is trained on the delimiters, so they are displayed."""

    text: str
    language: str = ""
    opening: str = ""  # empty for prose
    closing: str = ""


def split_code_blocks(text: str) -> Iterator[TextBlock]:
    offset = 0
    while opening := _OPENING_DELIMITER.search(text, offset):
        closing = "</code>" if opening[1] is None else "```"
        if (end := text.find(closing, opening.end())) < 0:
            break
        yield from _to_prose_block(text[offset : opening.start()])
        code, offset = text[opening.end() : end].rstrip(), end + len(closing)
        language = "python" if opening[1] is None else opening[1]
        yield TextBlock(code, language, opening[0], text[opening.end() + len(code) : offset])
    yield from _to_prose_block(text[offset:])


def _to_prose_block(text: str) -> Iterator[TextBlock]:
    if text.strip():
        yield TextBlock(text.strip("\r\n"))


def contains_phrase(text: str, phrase: str) -> bool:
    return bool(phrase) and phrase.lower() in text.lower()
