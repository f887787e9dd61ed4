"""Find the cells under a secret-like column name, in a Markdown table, CSV, a database client's output or an INSERT."""

from collections.abc import Iterator

from distill_pipeline.core.redaction.names import SecretNameConfidence, classify_name
from distill_pipeline.core.redaction.rule import WHITESPACE, Finding, Rule, compile_pattern
from distill_pipeline.core.redaction.values import is_code, is_prose_word, is_secret, is_text_token

_LINE_BREAK = r"\r?\n|(?:\\+r)?\\+n"
_LINE = rf"(?:{_LINE_BREAK})([^\r\n\\]{{1,2000}})"
_WHITESPACE = f"{WHITESPACE}*+"
# One value of a row of VALUES, with the separator before it.
_CELL = (
    rf"(?:(?P<opening>(?:\),)?{_WHITESPACE}\()|,){_WHITESPACE}"
    r"(?:'(?P<text>(?:[^'\n]|'')*+)'|[\w.:?%-]++(?:\([^()]*\))?)"
)


def _match_column(text: str, offset: int) -> Iterator[Finding]:
    if not (rest := compile_pattern(rf"[\w ,|\t\"*-]{{1,300}}+(?={_LINE_BREAK})").match(text, offset)):
        return
    before = compile_pattern(_LINE_BREAK).split(text[max(0, offset - 300) : offset])[-1]
    header = before + rest[0]
    separator = next((candidate for candidate in "|\t," if candidate in header.strip(" \t,")), None)
    # Parameters and imports on several lines have a space after each comma.
    if not separator or (separator == "," and ", " in header):
        return
    names, column = header.split(separator), before.count(separator)
    name = names[column].strip(' "*')
    is_operand = sum(bool(cell.strip()) for cell in names) < 2  # of a `|` that continues on the next line
    if (
        (is_operand and not header.lstrip().startswith("|"))
        or name.count(" ") > 1
        or (confidence := classify_name(name)) < SecretNameConfidence.LIKELY
    ):
        return
    end = rest.end()
    while (line := compile_pattern(_LINE).match(text, end)) and (
        len(cells := line[1].split(separator)) == len(names) or not line[1].strip("-+=|: ")
    ):
        end = line.end()
        value = cells[column].strip(" \"'`*}]") if len(cells) == len(names) else ""
        if value == name:
            return  # the next table has its own trigger
        if (
            is_secret(value, confidence)
            and " " not in value
            and not (is_prose_word(value) or is_code(value.rstrip(",;"), "") or is_text_token(value, name))
        ):
            start = line.start(1) + sum(len(cell) + 1 for cell in cells[:column]) + cells[column].index(value)
            yield Finding(start, start + len(value), "SECRET")


def _match_insert(text: str, offset: int) -> Iterator[Finding]:
    if not (
        statement := compile_pattern(rf"(?i)insert into [^\s(]+ ?\(([^()]{{1,2000}})\){_WHITESPACE}values").match(
            text, offset
        )
    ):
        return
    confidences = [classify_name(name.strip(' `"[]\\\n')) for name in statement[1].split(",")]
    offset, column = statement.end(), 0
    while max(confidences) >= SecretNameConfidence.LIKELY and (cell := compile_pattern(_CELL).match(text, offset)):
        offset, column = cell.end(), 0 if cell["opening"] else column + 1
        if cell["text"] and column < len(confidences) and is_secret(cell["text"], confidences[column]):
            yield Finding(*cell.span("text"), "SECRET")


RULES = [
    Rule(
        r"(?i:password|passwd|secret|token|(?:api|access)[_ ]?key)[\"*]{0,2}(?:[,\t\r\n]| \||\||  |\\n)", _match_column
    ),
    Rule("(?i:insert into )", _match_insert),
]
