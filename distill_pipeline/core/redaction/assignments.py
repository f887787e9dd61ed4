"""Find values that only their name identifies as secrets, in code, configuration, flags, markup and prose."""

import re
import string
from collections.abc import Iterator

from distill_pipeline.core.redaction.names import (
    METADATA_WORDS,
    SECRET_QUALIFIERS,
    TRIGGERS,
    SecretNameConfidence,
    classify_name,
    split_words,
)
from distill_pipeline.core.redaction.rule import (
    FIELD_QUOTE,
    PLACEHOLDER,
    QUOTE,
    WHITESPACE,
    Finding,
    Rule,
    compile_pattern,
    find_word_start,
    get_line_prefix,
)
from distill_pipeline.core.redaction.unquoted import AUTH_SCHEME, UNQUOTED_VALUE, Assignment, find_unquoted_value
from distill_pipeline.core.redaction.values import is_label, is_secret, is_text_token

MAX_VALUE_LENGTH = 8192

_BUILDER_METHODS = ("password", "secret", "token", "apiKey", "api_key")
_NAME_CHARACTERS = f"{string.ascii_letters}{string.digits}_-"
_CLOSERS = rf"(?:{QUOTE}|[\]*”’]|</(?:b|strong|code)>){{0,4}}+"
_QUALIFIER = r"(?: (?:for|of|to|on) (?:[\w@.'-]+ ){0,3}?[\w@.'-]+| \([\w ]{1,20}\))"  # the password for the database
_TYPE = r"(?:: *&?[A-Za-z][\w.\[\], |]{1,30}?| string|\[[0-9]*\])"

# The rest of the name, and the separator before its value. The name of the last group is `Assignment.syntax`.
_SEPARATOR = (
    rf"(?P<name>mot de passe|[^\x00-\x7f]{{2,6}}|[\w\xf1-]{{1,60}}+)(?:"
    rf"(?P<pair>(?:{QUOTE})?,?{WHITESPACE}{{1,40}}(?:{QUOTE})?(?i:value)(?:{QUOTE})? *[:=] *)"  # name="key" value=
    rf"|(?P<element>(?: [\w:]+=\\*\"[^\"<>]*\"){{0,4}}(?:\\*\")?>{WHITESPACE}*(?:<!\[CDATA\[)?"
    rf"|</\w+>{WHITESPACE}*<(?:string|value|td)>)"
    rf"|(?P<fallback>{QUOTE}?[)\]]? *(?:or|\|\||\?\?) *(?={QUOTE})|:-(?!>))"  # getenv("KEY") or "...", ${KEY:-...}
    rf"|(?P<compare>{_CLOSERS} *[=!]==? *(?={QUOTE}))"
    rf"|{_CLOSERS}{_TYPE}??[ \t]*+(?P<equals>(?:[:?]|\|\||\?\?)?=>?(?!=)|<-|%3[Dd])[ \t]*"
    rf"|{_CLOSERS}(?:{_QUALIFIER}(?!:\w))?[ \t]*+(?P<colon>:(?!:)|：|是|为)(?:\*\*|</(?:b|strong)>)?[ \t]*"
    rf"|(?P<argument>(?:{QUOTE}, *(?:default=)?|\()(?=[bru]?{QUOTE}))"  # setenv("KEY", "..."), setPassword("...")
    rf"|(?P<cell>{_CLOSERS} *\|(?!\|) *)"
    rf"|(?P<prose>{_CLOSERS}{_QUALIFIER}? (?:(?:is|was|will be|has been)(?: now| still)?(?: (?:set|changed|reset) to)?"
    rf"|(?:set |changed )?to|->|[-–—→]):? +)"
    rf"|(?P<loose>{_CLOSERS}(?: [a-z]{{2,12}}){{1,3}}: +|'s |\\*\" \{{{WHITESPACE}+default += +)"  # key provided: ...
    rf"|(?P<space>[ \t]+)"
    rf")"
)
_SENTENCE_SYNTAXES = ("space", "prose", "loose")
_OPENING_QUOTE = rf"(?:[\[(]\s*|SecretStr\(|new String\()?(?:[bruf@]|rb|br)?(\"\"\"|'''|{QUOTE}|[“‘]|\*\*|&quot;|\x1f)"


def _match_assignment(text: str, offset: int) -> Iterator[Finding]:
    if not (separator := compile_pattern(_SEPARATOR).match(text, offset)):
        return
    start = find_word_start(text, offset, _NAME_CHARACTERS)
    name, syntax = text[start : separator.end("name")], separator.lastgroup or ""
    prefix = get_line_prefix(text, start)
    if prefix.endswith(" ") and (word := prefix[:-1].rpartition(" ")[2].lstrip("*\"'(").lower()) in SECRET_QUALIFIERS:
        name = f"{word} {name}"  # "API key"
    if not (confidence := _get_confidence(name, syntax, prefix, separator[0])):
        return
    # This rejects the many `key = ...` of code cheaply.
    if confidence == SecretNameConfidence.POSSIBLE and not compile_pattern(r"[^\n]{0,12}?[\w+/-]{16}").match(
        text, separator.end()
    ):
        return
    assignment = Assignment(name, confidence, syntax, prefix)
    if not _is_assignment(assignment, separator) or compile_pattern(PLACEHOLDER).match(text, max(0, start - 1)):
        return
    is_field = text.startswith(('"', "'", "\\", f"={FIELD_QUOTE}"), separator.end("name"))
    for finding in _find_values(text, separator, assignment):
        value = text[finding.start : finding.end]
        is_data = is_field or (syntax == "colon" and value[:3].isupper())
        if not is_label(value, name) and not (is_data and is_text_token(value, name)):
            yield finding


def _get_confidence(name: str, syntax: str, prefix: str, separator: str) -> SecretNameConfidence:
    """Return the confidence of `name`, adjusted for how it is used."""
    if name == "key" and prefix.endswith(("?", "&", "&amp;")):
        return SecretNameConfidence.LIKELY
    if syntax in _SENTENCE_SYNTAXES and name.lower() in ("key", "token", "pass"):
        return SecretNameConfidence.POSSIBLE  # "missing key 'row12'"
    if syntax == "loose" and separator.endswith(": "):
        is_metadata = not METADATA_WORDS.isdisjoint(split_words(separator))
        return SecretNameConfidence.NONE if is_metadata else min(classify_name(name), SecretNameConfidence.LIKELY)
    if syntax == "space" and name.lower().endswith("secret") and not name.startswith("-") and not name.isupper():
        return min(classify_name(name), SecretNameConfidence.LIKELY)  # an adjective, or the name of a secret follows
    return classify_name(name)


def _is_assignment(assignment: Assignment, separator: re.Match[str]) -> bool:
    """Return whether the text before the name fits the syntax too. The list ["password", "user"] assigns nothing."""
    name, prefix = assignment.name, assignment.prefix
    match assignment.syntax:
        case "argument" if "(" in separator[0]:
            is_builder = prefix.endswith(".") and name in _BUILDER_METHODS
            return is_builder or bool(compile_pattern(r"(?i)set|with").match(name))
        case "argument":
            setter = r"(?i)(env|set|put|define|header|property|add|\.get|fill|type)\w*\(\\*[\"'][#\w.]*$"
            return name.startswith("--") or bool(compile_pattern(setter).search(prefix))
        case "element":
            return "</" in separator[0] or bool(compile_pattern(r"<[\w:.]*$|<\w+ \w+=\\*\"[\w.]*$").search(prefix))
        case "cell":
            return prefix.lstrip().startswith("| ") or prefix.endswith("| ")
        case "pair":
            name_attribute = r"(?i)(name|key|type|id)\\*[\"']? *(: *|= *\\*[\"'])(\\*[\"'])?[\w.:]*$"
            return bool(compile_pattern(name_attribute).search(prefix))
        case "prose" if separator[0].endswith(" to "):
            return bool(compile_pattern(r"(?i)\b(chang|set|reset|updat)").search(prefix + separator[0]))
        case "fallback":  # not the prose "`password` or `salt`"
            return not prefix.endswith("`")
        case "colon" if prefix.endswith((":", ":-")) and name.isupper() and "-" in name:  # a list of cipher suites
            return False
        case "equals":
            return not prefix.endswith("type ")
        case "colon" if name == "PASS":  # a test runner's verdict, unless it follows a user name
            start = separator.start()
            user_field = compile_pattern(r"(?i)(user(name)?|login|e?mail) *: ")
            return bool(user_field.search(separator.string, max(0, start - 80), start))
    return True


def _find_values(text: str, separator: re.Match[str], assignment: Assignment) -> Iterator[Finding]:
    offset, syntax, confidence = separator.end(), assignment.syntax, assignment.confidence
    if opening := compile_pattern(_OPENING_QUOTE).match(text, offset):
        if syntax in _SENTENCE_SYNTAXES and opening[0].startswith(("(", "[")):  # a remark in brackets
            return
        yield from _find_quoted_values(text, opening.end(), opening[1], confidence, opening[0].startswith("["))
    elif syntax == "element":
        confidence = SecretNameConfidence.PASSWORD if assignment.name.lower() == "pass" else confidence
        yield from _find_quoted_values(text, offset, "]]>" if separator[0].endswith("[") else "</", confidence)
    elif syntax in ("colon", "pair") and compile_pattern(r"[\"'] *:\s*$").search(separator[0]):
        # After a quoted key, an unquoted value is a number or code.
        if (number := compile_pattern(r"[0-9]+\b").match(text, offset)) and is_secret(number[0], confidence):
            yield Finding(*number.span(), "SECRET", compile_pattern(r"(?<!\\)\" *:").search(separator[0]) is not None)
    elif span := find_unquoted_value(text, offset, assignment):
        yield Finding(*span, "SECRET")


def _find_quoted_values(
    text: str, start: int, opening: str, confidence: SecretNameConfidence, is_list: bool = False
) -> Iterator[Finding]:
    """Yield the value that begins at `start` after the quote `opening`, and with `is_list` the items after it."""
    closing, limit = {"“": "”", "‘": "’"}.get(opening, opening), start + MAX_VALUE_LENGTH
    end = text.find(closing, start, limit)
    while end > 0 and text[end - 1] == "\\" and len(closing) == 1 and closing != FIELD_QUOTE:  # an escaped quote
        end = text.find(closing, end + 1, limit)
    if scheme := compile_pattern(AUTH_SCHEME).match(text, start, max(start, end)):
        start = scheme.end()
    value = text[start:end].rstrip() if closing == "</" else text[start:end]
    # In "login <password> now" the tag is a dummy value, and not an element.
    if closing == "</" and (end < 0 or compile_pattern(r"^<|<[a-z].*>|\s.*<|<.*\s").search(value)):
        return
    if end < 0:  # the text is truncated
        value = match[0] if (match := compile_pattern(rf"{UNQUOTED_VALUE}\Z").match(text, start, limit)) else ""
    # In input("Password: ") the quote closes a string, so what follows it is code.
    is_code = closing != FIELD_QUOTE and compile_pattern(
        r"^(?:[)\]},;]|\+[\w.]+[(+]|\.(?:[\s$]|[a-zA-Z_]+[(\s]|$))|\n|\\n"
    ).search(value)
    if not is_code and "\n" not in value and is_secret(value, confidence):
        yield Finding(start, start + len(value), "SECRET")
        while is_list and (item := compile_pattern(r"\\*[\"'],\s*\\*[\"']([^\s\"'\\]+)").match(text, end)):
            end = item.end()
            if is_secret(item[1], confidence):
                yield Finding(*item.span(1), "SECRET")


RULES = [Rule(trigger, _match_assignment) for trigger in TRIGGERS]
