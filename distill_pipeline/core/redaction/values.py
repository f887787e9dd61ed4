"""Classify the value under a secret-like name: a secret, or a dummy value, code or ordinary words."""

from distill_pipeline.core.redaction.dictionary import is_english_word, to_word_set
from distill_pipeline.core.redaction.names import TRANSLATED_KEYWORD, SecretNameConfidence, split_words
from distill_pipeline.core.redaction.rule import compile_pattern

# A value made of these alone describes a secret and is not one: "my_api_key", "new password", "changeme".
_LABEL_WORDS = to_word_set(
    "password passwd pass pwd pw passphrase passwort secret key apikey token api access auth authorization bearer "
    "basic client credential credentials private refresh session user username db x my a the some new old current "
    "confirm test testing example sample dummy fake mock demo placeholder change changeme changeit me this value not "
    "no needed set real actual valid invalid wrong bad foo bar baz abc xyz sk id env var name redacted hidden masked "
    "removed todo tbd none null nil undefined true false yes empty unset unknown default n na required optional "
    "string str text bytes int integer number bool boolean any object varchar char mypassword mysecret mytoken mykey "
    "ollama include omit same origin read write asc desc oauth secrets function symbol aws"
)
# Function words, and words that describe a password.
_ORDINARY_WORDS = _LABEL_WORDS | to_word_set(
    "an and or of to for in on at by with from as if is are was be been must should can cannot will may has have do "
    "does it its that these those which what when where how you your we our their his her they i too very also only "
    "now then still just always never here there below above again enter use please see ask get one two more least "
    "long short weak strong secure safe correct incorrect right blank missing forgotten lost stolen known given shown "
    "sent kept reset ok okay good fine different similar simple easy hard common unique random present absent plain "
    "plaintext case sensitive mandatory necessary important temporary public active available out up all each every "
    "policy length field file hash prompt manager login data input self await lambda function return yield async type "
    "error failure success option flag argument parameter instead but so like such via using without requires "
    "minimum maximum characters chars digits letters"
)
_TEMPLATE = (
    r"\$?\{\{.*|[$#%]\{.*|\$\(.*|.*\{[\w.\[\]'\" :!()]*\}.*|<[A-Z]?[a-z_-]*|<[A-Z_-]+|<.*>|&lt;.*|--[a-z-]+|"
    r"\\+[uUx][0-9a-f]+|\[[^\[\]]*\]?|.*\[[A-Z_]+_[0-9a-f]+\].*|(%(\(\w+\))?[sdrvq]\W*)+|%\w+%|@\w+@|"
    r"__\w+__|\$(env:)?([A-Z_][A-Z0-9_]*|[a-z_]+([A-Z][a-z]+)*|[0-9])|(env|os\.environ)[:/].*"
)
_MASKED = (
    r"[xX]{4}(?![a-zA-Z0-9])|\*\*\*|\.\.\.|…|••|EXAMPLE|"
    r"<[a-z_ -]+>|\$\(\w|(?:^\$[A-Z]|\$[A-Z]{2})[A-Z]*_[A-Z]|\(\?[:i]|\][+*{]|^\{\w+:"
)
_PATH = (
    r"(~|\.{1,2}|[A-Z]:)?([/\\]+[a-z.][\w.-]*|/Users/.*)+/?|\w+://.*|urn:.*|.*\]\(\w+://.*|\.\.?/.*|"
    r"[\w./-]+\.(pem|key|crt|json|txt|ya?ml|env|py)"
)
_IDENTIFIER = r"[A-Za-z_$][\w$]*"
_VOWELS = frozenset("aeiouyAEIOUY")
_BIT_MASK = r"0x[0-9A-Fa-f]{1,16}|0b[01]+"
_POINTER_OR_SLICE = r"\*+(?:[A-Z]?[a-z]{2,})+[0-9]{0,2}|\[\][*\w.]+(?:[{(].*)?"
_OPERATOR = r"[0-9]?>{1,2}[/&].*|[0-9]\*[a-z<(].*|\.\*.*"  # a redirection, or a repetition in ABNF or a regex
_ALGORITHM = r"(?:aes|sha|[hr]s|rsa)-?(?:1|128|256|384|512|2048)|base-?64|utf-?8|bcrypt|argon2(?:id)?"
_COLOR = r"#[0-9A-Fa-f]{6}"
_LICENSE_KEY = r"(?=.*[0-9])(?=.*[A-Z])[A-Z0-9]{4,6}(-[A-Z0-9]{4,6}){3,}"
# The usual values of a plain `key`: a UUID, or a path or compound id that contains a hash.
_DATA_IDENTIFIER = r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|^[a-z_-]+[/:]|\.[a-z]{2,4}$"


def is_secret(value: str, confidence: SecretNameConfidence) -> bool:
    """Return whether the literal `value` is a secret under a name of this `confidence`."""
    if len(value) < 3 or not confidence or is_dummy_value(value) or compile_pattern(_PATH).fullmatch(value):
        return False
    if confidence == SecretNameConfidence.PIN:
        return value.isdigit() and 4 <= len(value) <= 8
    if " " in value:
        return confidence >= SecretNameConfidence.KEY and is_passphrase(value)
    if confidence == SecretNameConfidence.POSSIBLE:
        return len(value) >= 16 and looks_random(value) and not compile_pattern(_DATA_IDENTIFIER).search(value)
    if confidence == SecretNameConfidence.LIKELY:
        is_readable = is_readable_identifier(value) or compile_pattern(_COLOR).fullmatch(value)
        return looks_random(value) or (has_mixed_characters(value) and not is_readable)
    if compile_pattern(r"[0-9.,-]+").fullmatch(value):
        return len(value) >= (4 if confidence == SecretNameConfidence.PASSWORD else 6)
    if confidence == SecretNameConfidence.KEY and compile_pattern(r"[a-z]+(?:_[a-z]+)*(?:_v[0-9])?").fullmatch(value):
        return not all(
            len(word) == 1 or is_english_word(word) for word in split_words(value)
        )  # the name of a mode or a constant
    return any(map(str.isalnum, value))


def is_readable_identifier(value: str) -> bool:
    """Return whether `value` is words joined as in code: oauth2_token, AES-256-GCM, arg1, HTTP/1.1."""
    word = r"(?:[A-Za-z]+(?:[0-9]{1,2}[A-Za-z]?)?|[0-9]{1,3}[a-z]?)"
    pattern = compile_pattern(rf"[A-Za-z]+[0-9]?|_*{word}(?:[_.:,=-]+{word})+|[A-Za-z]+/[0-9](?:\.[0-9]+)+")
    return bool(pattern.fullmatch(value)) and not (looks_random(value) or _has_random_case(value))


def is_label(value: str, name: str) -> bool:
    """Return whether `value` names something, as in the constant TOKEN_HEADER_KEY = "x-auth-token"."""
    if not is_readable_identifier(value):
        return False
    words, name_words = split_words(value), split_words(name)
    if words == name_words or not (set(words) & set(name_words)) <= _LABEL_WORDS | {"admin", "root"}:
        return len(words) > 1 or words == name_words
    return not {"key", "token", "auth", "credentials"}.isdisjoint(words) and "secret" not in words


def is_text_token(value: str, field_name: str) -> bool:
    """Return whether a data field holds a word of tokenized text, as in {"token": "COVID19"}."""
    is_word = compile_pattern(r"[\W_]{0,2}[0-9]{0,4}(?:-?[A-Za-z]+-?[0-9]{0,4}){1,3}\W?").fullmatch(value)
    return field_name.lower() == "token" and bool(is_word) and len(value) < 16 and not looks_random(value)


def is_dummy_value(value: str) -> bool:
    """Return whether `value` is a template variable, a masked secret, or a description such as "your-api-key"."""
    if compile_pattern(_TEMPLATE).fullmatch(value) or compile_pattern(_MASKED).search(value) or not value.strip("xX"):
        return True
    if compile_pattern(f"(?i){_ALGORITHM}|{TRANSLATED_KEYWORD}").fullmatch(value):
        return True
    if not compile_pattern(r"[A-Za-z _./:-]+=?").fullmatch(value):
        return False
    words = split_words(value)
    is_variable = value.isupper() and "_" in value
    is_instruction = value.lower().startswith("your") or not {
        "your",
        "here",
        "insert",
        "replace",
        "placeholder",
    }.isdisjoint(words)
    return is_variable or is_instruction or _LABEL_WORDS.issuperset(words)


def is_passphrase(value: str) -> bool:
    """Return whether `value` is like "correct horse battery", and not a description like "at least 8 letters"."""
    words = value.split()
    if len(words) > 12 or compile_pattern(r"^[\s,)+%.]|[:\s]$|[=;]\s|\s[=+/$<(&-]").search(value):
        return False
    plain_word = compile_pattern(r"\W*[A-Za-z-]+[0-9]*\W*")
    if any(has_mixed_characters(word) and not plain_word.fullmatch(word) for word in words):
        return len(words) <= 5
    if value[0].isupper() and compile_pattern(r"(?i)passw|secret|token|key").search(value):
        return False
    ordinary_count = sum(_is_listed_or_inflected(word.strip(".,()")) for word in words)
    is_sentence = compile_pattern(rf"(?i)\b(password|the|must|should)\b|{TRANSLATED_KEYWORD}").search(value)
    return 2 * ordinary_count < len(words) and not is_sentence


def is_ordinary_word(word: str) -> bool:
    """Return whether `word` is short, a function word or describes a password, as in "the password is expired"."""
    return len(word) < 4 or _is_listed_or_inflected(word)


def _is_listed_or_inflected(word: str) -> bool:
    is_inflected = compile_pattern(r"[A-Za-z][a-z]+(ed|ing|ly|[ai]ble|[ts]ion|ment)").fullmatch(word)
    return word.lower() in _ORDINARY_WORDS or bool(is_inflected)


def is_prose_word(word: str) -> bool:
    """Return whether `word` more likely continues a sentence than is a password. It may be a compound of two."""
    parts = word.rstrip("!).,").split("-")
    if len(parts) > 2 or not parts[-1].isalpha():
        return False
    return _is_listed_or_inflected(parts[-1]) or all(len(part) < 4 or is_english_word(part) for part in parts)


def is_code(value: str, line_suffix: str) -> bool:
    """Return whether the unquoted `value` is an expression, a type or a redirection. `line_suffix` follows it."""
    if compile_pattern(f"{_BIT_MASK}|{_POINTER_OR_SLICE}|{_OPERATOR}").fullmatch(value):
        return True
    if compile_pattern(rf"[*&!~-]*{_IDENTIFIER}((\??\.|->|::){_IDENTIFIER})+!?").fullmatch(value):
        return not _has_random_case(value) and not any(
            len(part) >= 12 and looks_random(part) for part in value.split(".")
        )
    if not (call := compile_pattern(rf"[*&!~-]*({_IDENTIFIER}(\??\.|->|::)?)*+!?[(\[{{<]").match(value)):
        return False
    # In code, no word follows a closing bracket, as in pa(ss)w0rd, or starts with a digit, as in Tr0ub(4dor).
    if compile_pattern(r"(?<!\[)[)\]][A-Za-z0-9!@#$%^&]|[(\[{<](?!0[xb])[0-9]+[A-Za-z]").search(value):
        return False
    if call[0].endswith("<") and looks_random(compile_pattern(r"\W").sub("", value)):
        return False
    arguments = value[call.end() :] + line_suffix
    closing = ")]}>"["([{<".index(call[0][-1])]
    return closing in arguments or bool(compile_pattern(r"^\\*[\"']|^\s*$|[,(\[{]\s*$").search(arguments))


def has_mixed_characters(value: str) -> bool:
    """Return whether `value` mixes letters with digits or symbols, as passwords that people choose do."""
    if len(value) < 6 or not compile_pattern(r"[A-Za-z]").search(value):
        return False
    return bool(compile_pattern(r"[0-9]|[A-Za-z][!@#$%^&*?][A-Za-z]|[a-z][@#$]").search(value))


def _has_random_case(value: str) -> bool:
    """Return whether `value` has several capital letters that do not start a word of camel case."""
    return len(compile_pattern(r"[a-z][A-Z](?![a-z]{2})").findall(value)) >= 2


def looks_random(value: str) -> bool:
    """Return whether a part of `value` looks machine-generated rather than made of words."""
    for chunk in compile_pattern(r"[A-Za-z0-9+]{8,}").findall(value):
        segments = compile_pattern(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+").findall(chunk)
        words = [segment for segment in segments if len(segment) >= 3 and not _VOWELS.isdisjoint(segment)]
        max_word_share = 0.8 if len(chunk) < 3.2 * len(segments) else 0.5
        if len(segments) >= 4 and sum(map(len, words)) < max_word_share * len(chunk):
            return True
        is_unpronounceable = compile_pattern(r"^[0-9a-f]+$|[b-df-hj-np-tv-xz]{6}").search(chunk)
        if len(chunk) >= 12 and not chunk.isdigit() and is_unpronounceable:
            return True
    return bool(compile_pattern(_LICENSE_KEY).fullmatch(value))
