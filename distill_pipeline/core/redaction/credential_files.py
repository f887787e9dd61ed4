"""Find the secrets in credential files that have no field names, by the layout of their lines."""

import string
from collections.abc import Iterator
from functools import partial

from distill_pipeline.core.redaction.rule import WHITESPACE, Finding, Rule, compile_pattern, find_word_start
from distill_pipeline.core.redaction.values import is_dummy_value

_HOST_CHARACTERS = f"{string.ascii_letters}{string.digits}_./*-"
_VALUE = r"((?:[^\s\"'\\]|\\+:){3,200}+)"
_ACCOUNT = r"[A-Za-z_][\w.@-]{0,62}"
_SOURCE_FILE = r"[\w./-]*\.(?:[chs]|cc|cpp|go|java|[jt]sx?|py|rb|rs|sh|md|txt|log|json|ya?ml):"

# The trigger of each layout, and a pattern that starts at the trigger's field and captures the secret.
_LAYOUTS = {
    # .pgpass has host:port:database:user:password. The output of grep has file:line:text.
    r":[0-9]{4,5}:[A-Za-z_*]|:\*:": (
        rf"(?<![:=])(?!{_SOURCE_FILE})(?:[\w./-]*[A-Za-z.][\w./-]*|\*):(?:[0-9]{{4,5}}|\*):"
        rf"(?:{_ACCOUNT}|\*):(?:{_ACCOUNT}|\*):(?![:*]){_VALUE}(?=$|[\r\n\"'`\\]| +[>#])"
    ),
    # /etc/shadow and .htpasswd have user:hash.
    r":\$(?:[156y]|2[abxy]|apr1|argon2(?:id|i|d))\$|:\{SHA\}": r"[\w.-]+:(\$\w+\$[\w./$=,+]{20,}|\{SHA\}[\w+/]{27}=)",
    # PgBouncer's userlist.txt has "user" "hash".
    r"md5[0-9a-f]{4}|SCRAM-SHA-256\$": r"(?<=\")(md5[0-9a-f]{32}\b|SCRAM-SHA-256\$[\w+/=:$]{40,})",
    # Postfix's sasl_passwd has [host]:port user:password.
    r"\]:(?:25|465|587)[ \t]": rf"[\w.-]+\]:[0-9]+[ \t]+{_ACCOUNT}:{_VALUE}",
    # .passwd-s3fs has key id:secret key, and the CSV file from the AWS console has key id,secret key.
    r"AKIA": r"AKIA[A-Z0-9]{16}[:,]([A-Za-z0-9+/]{40})",
}
_KEY_FILES = {
    "Private-Lines: ": r"Private-Lines: [0-9]+",  # PuTTY
    "OpenVPN Static key V1": r"OpenVPN Static key V1-----",
}


def _match_layout(pattern: str, text: str, offset: int) -> Iterator[Finding]:
    """Yield the secret that `pattern` captures in the field that contains `offset`."""
    field_start = find_word_start(text, offset, _HOST_CHARACTERS)
    if (match := compile_pattern(pattern).match(text, field_start)) and not is_dummy_value(match[1]):
        yield Finding(*match.span(1), "PASSWORD")


def _match_netrc(text: str, offset: int) -> Iterator[Finding]:
    """Yield the password of an entry of .netrc, which may have each token on a line of its own."""
    login = compile_pattern(rf"login[ \t]+[^\s\\]+{WHITESPACE}+\Z").search(text, max(0, offset - 80), offset)
    if login and compile_pattern("machine |default").search(text, max(0, offset - 200), offset):
        yield from _match_layout(rf"password[ \t]+{_VALUE}(?=$|[\r\n\\\"'])", text, offset)


def _match_key_lines(header: str, text: str, offset: int) -> Iterator[Finding]:
    line = r"[A-Za-z0-9+/=]{16,}+"
    if match := compile_pattern(rf"{header}{WHITESPACE}+({line}(?:{WHITESPACE}+{line})*)").match(text, offset):
        yield Finding(*match.span(1), "PRIVATE_KEY")


RULES = [
    Rule(r"password[ \t]", _match_netrc),
    *(Rule(trigger, partial(_match_layout, pattern)) for trigger, pattern in _LAYOUTS.items()),
    *(Rule(trigger, partial(_match_key_lines, header)) for trigger, header in _KEY_FILES.items()),
]
