"""Decide whether an unquoted value after a secret-like name is a literal, or a variable, a type or a word of prose."""

from typing import NamedTuple

from distill_pipeline.core.redaction.names import SecretNameConfidence, classify_name, split_words
from distill_pipeline.core.redaction.rule import WHITESPACE, compile_pattern, get_line_prefix
from distill_pipeline.core.redaction.values import (
    has_mixed_characters,
    is_code,
    is_ordinary_word,
    is_passphrase,
    is_prose_word,
    is_readable_identifier,
    is_secret,
)

VARIABLE_SEARCH_DISTANCE = 2000

AUTH_SCHEME = r"(?i:bearer|basic|token|bot|key|api-?key|digest|ssws) +"
# A value ends at a backslash, so that JSON stays valid, at a closing tag or Markdown link, at CJK text, and at
# the next field of a query or a connection string.
_CHARACTER = (
    r"(?:[^\s\"'`\\<)&;,=:|\x1f“”\u3000-\u9fff\uff00-\uffef]"
    r"|<(?!/[\w:.-]+>)|\)(?!\])|[&;,|](?!(?:[\w.-]{1,30}|[A-Za-z ]{1,30})[=:]|[\s&|]))"
)
UNQUOTED_VALUE = rf"{_CHARACTER}++(?:[=:]++{_CHARACTER}*+){{0,3}}"
# .netrc, a Dockerfile and `config set` put only a space between a name and its value.
_BEFORE_SETTING = r"(config(ure)? set|set -\w+|setx|setenv|\bENV) $"
_BEFORE_PASSWORD = rf"{_BEFORE_SETTING}|(?i:\b(login|user(name)?) (?!and |account )\S+ (and )?$)"
_LINE_END = r"[ \t]*(?:$|[\r\n\x1f]|\\+[nr]|#|\\*[\"'`](?:[,\]}\s]|$))"


class Assignment(NamedTuple):
    """The left-hand side of something that may assign a secret."""

    name: str
    confidence: SecretNameConfidence
    syntax: str  # the kind of separator, such as "equals", "colon" or "prose"
    prefix: str  # the text before the name on its line


def find_unquoted_value(text: str, start: int, assignment: Assignment) -> tuple[int, int] | None:
    """Return the span of the value at `start` if it is a secret."""
    if scheme := compile_pattern(AUTH_SCHEME).match(text, start):
        start = scheme.end()
    elif assignment.syntax == "colon":
        line_break = compile_pattern(rf"(?:[|>]-?|```\w*)?(?:{WHITESPACE}|```\w*|- ){{1,40}}").match(text, start)
        if line_break:
            start, assignment = line_break.end(), assignment._replace(syntax="next_line")
    if not (match := compile_pattern(UNQUOTED_VALUE).match(text, start)):
        return None
    name, confidence, syntax, prefix = assignment
    value = _strip_punctuation(match[0])
    end = start + len(value)
    suffix = text[end : end + 200].partition("\n")[0].partition("\\n")[0]
    is_next_name = suffix.startswith(" = ") or (syntax == "next_line" and suffix.startswith(":"))
    is_flag = value.startswith("--") or (syntax == "space" and compile_pattern(r"-[a-z-]+").fullmatch(value))
    if is_next_name or is_flag or is_code(value, suffix):
        return None

    if confidence >= SecretNameConfidence.KEY and (passphrase := _match_passphrase(text, start, assignment)):
        return start, start + len(passphrase)
    is_unspaced = syntax == "equals" and text[start - 1] not in " \t"
    is_in_query = is_unspaced and (
        prefix.endswith(("?", "&", ";", "&amp;")) or compile_pattern(r"[;&]\w").match(suffix)
    )
    # No variable or sentence can be in these positions.
    is_literal = (
        name.startswith("-") or is_in_query or syntax in ("pair", "fallback") or (is_unspaced and name.isupper())
    )
    if is_literal and confidence == SecretNameConfidence.LIKELY and name.isupper() and "_" in name and len(value) >= 6:
        confidence = SecretNameConfidence.KEY  # AZURE_OPENAI_KEY=...
    if not is_secret(value, confidence):
        return None
    if is_literal:
        return None if name.startswith("-") and _is_help_text(value) else (start, end)
    return (start, end) if _is_literal_value(text, start, value, suffix, assignment) else None


def _strip_punctuation(value: str) -> str:
    """Remove the trailing punctuation that belongs to the enclosing sentence or code."""
    if argument := compile_pattern(r"\w+(?=\)[.\[)])").match(value):
        return argument[0]
    value = value.rstrip(".,;:?")
    for _ in range(4):
        for opening, closing in ("()", "[]", "{}", "<>"):
            if value.endswith(closing) and value.count(closing) > value.count(opening):
                value = value[:-1].rstrip(".,;:/")
    return value


def _match_passphrase(text: str, start: int, assignment: Assignment) -> str | None:
    """Return a value of several words that ends with its line, or with its field of a connection string."""
    _, _, syntax, prefix = assignment
    starts_field = prefix.endswith(";") or compile_pattern(r"(?:^|: \\*[\"'])[\s*#\"'>-]*(?:export )?$").search(prefix)
    if syntax not in ("equals", "colon") or not starts_field:
        return None
    match = compile_pattern(rf"[\w!@$%^&*]+(?: [\w!@$%^&*]+){{1,7}}(?=;|{_LINE_END})").match(text, start)
    if not match or "_" in match[0] or compile_pattern(r" (if|or|and|in|is|not|as|[*%&^]) ").search(match[0]):
        return None
    is_description = (
        syntax == "colon" and not match[0].partition(" ")[0].islower() and not has_mixed_characters(match[0])
    )
    return match[0] if is_passphrase(match[0]) and not is_description else None


def _is_help_text(value: str) -> bool:
    """Return whether `value` documents a flag, as in "--password TEXT" or "the --password option"."""
    return value.isalpha() and (value.isupper() or is_prose_word(value))


def _is_literal_value(text: str, start: int, value: str, suffix: str, assignment: Assignment) -> bool:
    """Return whether `value` is a literal, in a position where a variable or a word of prose could be too."""
    name, confidence, syntax, prefix = assignment
    is_password = confidence == SecretNameConfidence.PASSWORD
    if syntax in ("space", "loose", "next_line"):  # only the value itself can show that it is a secret
        if syntax == "space" and compile_pattern(_BEFORE_PASSWORD if is_password else _BEFORE_SETTING).search(prefix):
            return not is_prose_word(value)
        is_strong_name = confidence >= SecretNameConfidence.KEY
        required = SecretNameConfidence.LIKELY if is_strong_name else SecretNameConfidence.POSSIBLE
        return is_secret(value, required) and "=" not in value.rstrip("=") and not _is_variable(text, start, value)
    if syntax == "prose" and is_prose_word(value):
        return False
    if syntax == "colon" and _is_type_annotation(value, suffix, is_password):
        return False
    if not compile_pattern(r"[A-Za-z_][\w-]*(?:\$[0-9])?|[0-9]+").fullmatch(value):
        is_long_password = is_password and len(value) >= 8 and not is_readable_identifier(value)
        return is_long_password or is_secret(value, SecretNameConfidence.LIKELY)
    is_snake_case = compile_pattern(r"[a-z]+[0-9]{0,2}(_[a-z]+[0-9]{0,2})+|[a-z]{1,5}[0-9]").fullmatch(value)
    if (syntax == "equals" and is_snake_case) or (syntax != "prose" and _is_variable(text, start, value)):
        return False
    if is_secret(value, SecretNameConfidence.LIKELY):
        return True
    if confidence >= SecretNameConfidence.KEY and has_mixed_characters(value) and "_" not in value:
        return True

    # A plain word or a number is a value only at the end of its line or sentence.
    if "_" in value or is_ordinary_word(value) or (len(split_words(value)) > 1 and classify_name(value)):
        return False
    if syntax == "equals":
        is_last = compile_pattern(rf"{_LINE_END}| (-|\w+=)").match(suffix)
        return bool(is_last) and not compile_pattern(r"(self\.|this\.|, )$").search(prefix)
    if (confidence == SecretNameConfidence.KEY and len(value) < 6) or (syntax == "prose" and name.lower() == "secret"):
        return value.isdigit() and len(value) >= 6  # not "the secret is patience"
    is_last = compile_pattern(rf"{_LINE_END}|[.,;!)](?:[\s\\\"']|$)| \|| and ").match(suffix)
    is_configuration_line = (
        syntax == "colon" and is_password and not prefix.strip(" \t-") and compile_pattern(_LINE_END).match(suffix)
    )
    return value.isdigit() or bool(is_last and (is_configuration_line or not is_prose_word(value)))


def _is_type_annotation(value: str, suffix: str, is_password: bool) -> bool:
    """Return whether `value` is a class name in a declaration. A password in a list can be followed by a comma too."""
    is_class_name = compile_pattern(r"(?:[A-Z]{1,3}[a-z]{2,}[0-9]{0,3}){2,6}").fullmatch(value)
    return bool(is_class_name) and suffix.startswith((";", ")") if is_password else (";", ")", ",", " |", " ="))


def _is_variable(text: str, offset: int, word: str) -> bool:
    """Return whether `word` is named like a variable, or nearby code assigns, passes or dereferences it."""
    # In camel case it ends with what it holds, as rsaPrivateKey does. In an object literal a comma ends its line.
    if compile_pattern(r"[\w$]*[a-z0-9](?:Key|Token|Credential)s?(?:[A-Z][a-z]+)?(?:\$[0-9])?").fullmatch(word):
        return True
    if compile_pattern(r"[A-Za-z_]+[0-9]?[,;](?:\r?\n|\\+n)").match(text, offset):
        return True
    start, stop = max(0, offset - VARIABLE_SEARCH_DISTANCE), offset + VARIABLE_SEARCH_DISTANCE
    for _ in range(10):
        if (start := text.find(word, start, stop)) < 0:
            break
        end = start + len(word)
        if start != offset and compile_pattern(r"\b\w").match(text, start):
            is_parameter = compile_pattern(r"(def|function|func|fn) [^\n]*[(, ]$").search(get_line_prefix(text, start))
            is_argument = (is_parameter or text[start - 1] == "(") and text[end : end + 1] in ",):="
            if is_argument or compile_pattern(r"(: [\w\[\]]+)? :?= |[.\[][a-z0-9]").match(text, end):
                return True
        start = end
    return False
