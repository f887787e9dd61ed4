"""Format untrusted text as Markdown that renders it literally."""

import re
import textwrap
from collections.abc import Iterable

# No emphasis, link, tag or address can be spelled with these.
_MARKUP_FREE_TEXT = re.compile(r"(?:[^\W_]|(?<=[^\W_])_(?=[^\W_])|[ ,%'=-]|[.:](?= |$)|(?<=\d)\.(?=\d))*")


def format_code_span(value: object) -> str:
    """Format `value` as a one-line code span that is safe in a table cell. Escaping would not stop autolinks."""
    text = " ".join(str(value).split()) or "-"
    text = text.replace("\\|", "\\ |").replace("|", "\\|")  # viewers disagree on whether \\| ends a cell
    ticks = "`" * (1 + _count_consecutive_backticks(text))
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def format_code_block(text: str) -> str:
    """Format `text` as a fenced code block, wrapped at 100 columns because Dagster's UI does not wrap it."""
    wrapped = "\n".join(textwrap.fill(format_row, 100, replace_whitespace=False) for format_row in text.splitlines())
    fence = "`" * (3 + _count_consecutive_backticks(text))
    return f"{fence}text\n{wrapped}\n{fence}"


def format_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    def format_row(cells: Iterable[object]) -> str:
        escaped = (text if _MARKUP_FREE_TEXT.fullmatch(text) else format_code_span(text) for text in map(str, cells))
        return f"| {' | '.join(escaped)} |"

    names = list(header)
    return "\n".join([format_row(names), "| --- " * len(names) + "|", *map(format_row, rows)])


def _count_consecutive_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
