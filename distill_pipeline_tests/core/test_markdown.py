import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from distill_pipeline.core.markdown import format_code_block, format_table

MARKUP = [
    "![a](http://h/x)",
    "<img src=x>",
    "__init__",
    "*a*",
    "# ",
    "`",
    "```",
    "~~~",
    "|",
    "\\",
    "\n",
    "\r",
    " ",
    "a",
]
TEXTS = st.lists(st.sampled_from(MARKUP)).map("".join)
parse = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse


@given(TEXTS, TEXTS)
def test_table_cell_escapes_any_text(first, second):
    cells = [token.children for token in parse(format_table(["A", "B"], [[first, second]])) if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} <= {"text", "code_inline"}
    rendered = ["".join(child.content for child in cell) for cell in cells[2:]]
    assert ["".join(text.split()).strip("-") for text in rendered] == [
        "".join(text.split()) for text in (first, second)
    ]


@given(TEXTS)
def test_code_block_contains_any_text(text):
    assert [token.type for token in parse(format_code_block(text))] == ["fence"]


@pytest.mark.parametrize("text", ["http://h/x", "www.example.org", "ada@uni.org", "__init__", "&lt;"])
def test_autolinks_and_markup_become_code_spans(text):
    assert format_table(["A"], [[text]]).endswith(f"| `{text}` |")


def test_plain_text_is_not_escaped():
    assert format_table(["A", "B"], [["not_passed: it failed.", 0.25]]).endswith("| not_passed: it failed. | 0.25 |")
