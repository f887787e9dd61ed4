"""Find secrets by their own format, or by their position in a URL, a header or a command."""

import string
from collections.abc import Callable, Iterator
from functools import partial

from distill_pipeline.core.redaction.names import SecretNameConfidence
from distill_pipeline.core.redaction.rule import (
    Finding,
    Rule,
    compile_pattern,
    find_word_start,
    get_line_prefix,
    is_word_start,
)
from distill_pipeline.core.redaction.values import is_code, is_dummy_value, is_prose_word, is_secret, looks_random

# The prefix of a service's keys, and the pattern of the rest. Most are formats that gitleaks detects.
API_KEYS = [
    (r"sk-", r"[\w-]{20,}"),  # OpenAI, Anthropic, OpenRouter, DeepSeek
    (r"[sr]k_(?:live|test|prod)_|whsec_|sq0(?:atp|csp)-", r"[\w-]{16,}"),  # Stripe, Square
    (r"AKIA|ASIA|ABIA|ACCA", r"[A-Z0-9]{16}\b"),  # AWS
    (r"ABSK|bedrock-api-key-", r"[A-Za-z0-9+/]{40,}=*"),  # Bedrock
    (r"AIza|GOCSPX-|ya29\.|1//0", r"[\w-]{24,}(?:\.[\w-]{8,})*"),  # Google
    (r"gsk_|xai-|pplx-|r8_|nvapi-|tvly-|fw_|csk-|e2b_|pcsk_|lsv2_|tgp_v1_|jina_|wandb_v1_", r"[\w-]{24,}"),  # AI
    (r"SG\.", r"[\w-]{16,}\.[\w-]{16,}"),  # SendGrid
    (r"SK[0-9a-f]{4}|key-[0-9a-f]{4}|dapi[0-9a-f]{4}", r"[0-9a-f]{28}\b"),  # Twilio, Mailgun, Databricks
    (r"LTAI|AKCp|PMAK-|NRAK-|xkeysib-|sb_secret_|tskey-|AGE-SECRET-KEY-1", r"[\w-]{16,}"),
]
TOKENS = [
    (r"hf_|api_org_|gh[pousr]_|npm_|shp(?:at|ss|ca|pa)_|do[opr]_v1_|lin_api_|ntn_|sbp_|rubygems_", r"[A-Za-z0-9]{30,}"),
    (r"github_pat_|gl(?:pat|rt|dt|ptt)-|pypi-Ag|dckr_pat_|hv[sb]\.|xox[abeprs]-|xapp-", r"[\w-]{18,}"),
    (r"ATATT3|ATBB|glsa_|glc_|sntry[su]_|dp\.pt\.|pscale_|pul-|figd_|ops_eyJ", r"[\w+=-]{28,}"),
    (r"eyJ", r"[\w-]{8,4000}+\.[\w-]{8,}\.[\w-]{8,}(?:\.[\w-]{8,})*"),  # JSON Web Token
]
# A program, and the flag under which it takes a password.
PASSWORD_FLAGS = {
    "redis-cli ": "-a ",
    "sqlcmd |zip |ipmitool |mosquitto_[ps]ub ": "-P ",
    "ldap(?:search|add|modify|delete|whoami) ": "-w ",
    "7za? |rar ": "-p",
    "keytool |jarsigner ": r"-\w*(?:store|key)pass ",
    "openssl ": r"-pass\w* pass:",
    "smbclient |rpcclient ": r"-U [^\s%]+%",
    "gh secret set ": "(?:--body|-b) ",
}
# A value ends at a backslash, so that JSON stays valid.
_WORD = r"[^\s\"'`\\]{1,500}"
_QUOTE = r"\\*[\"']"
_ARGUMENT = rf"(?:{_QUOTE}(?![ ,;)\]}}])(?P<value>[^\n\"'\\]{{1,200}}){_QUOTE}|(?P<bare>{_WORD}))"
_REST_OF_COMMAND = r"(?:[^\n|;&\\]|\\+\r?\n|\\+[\"']){0,300}?"
_URL_CHARACTER = r"[^\s\"'\\]"
# An unencoded password may contain / ? # and @. A port before a path, as in //host:80/@scope, is not a password.
_PORT_AND_PATH = r"(?:[0-9]{1,5}|\$\{?\w+\}?|\{+[\w.]*\}+|<\w+>|%[ds]|(?i:port))[/?#]"
_URL_PASSWORD = (
    rf"://[^\s:/\"'\\\[]{{0,100}}:(?!{_PORT_AND_PATH})((?:(?!://){_URL_CHARACTER}){{1,200}}?)@(?=[\w\[${{<])"
    # The host follows the last @, or the first one that has a dotted name or a port and no @ before its path.
    rf"(?=[^\s\"'\\@]*?(?:$|[\s\"'\\]|://|[?&]\w+=)|[\w-]+(?:\.[a-z0-9]|:[0-9])[\w.:-]*/)"
)
_COOKIE = r"([\w.-]+)=([^\s;,\"'\\]+);? ?"


def _match_pattern(
    pattern: str, kind: str, is_valid: Callable[[str], bool], text: str, offset: int
) -> Iterator[Finding]:
    """Yield the last matched group of `pattern` at `offset`, or else the whole match, if it `is_valid`."""
    regex = compile_pattern(pattern)
    if (regex.groups or is_word_start(text, offset)) and (match := regex.match(text, offset)):
        start, end = match.span(match.lastindex or 0)
        if is_valid(text[start:end]):
            yield Finding(start, end, kind)


def _make_rule(trigger: str, rest: str, kind: str, is_valid: Callable[[str], bool]) -> Rule:
    return Rule(trigger, partial(_match_pattern, f"(?:{trigger}){rest}", kind, is_valid))


def _is_key(value: str) -> bool:
    """Return False for a slug such as sk-learn-tutorial-for-beginners, or a mask such as ghp_xxxxxxxx."""
    is_slug = compile_pattern(r"[a-z0-9]{1,5}(?:[-_](?:[a-z]{1,15}|v?[0-9]{1,4})){3,}").fullmatch(value)
    return not (is_slug or compile_pattern(r"[xX]{8}|0{16}|EXAMPLE$|(?i:your[-_])").search(value))


def _is_password(value: str) -> bool:
    return not is_dummy_value(value)


def _is_non_word_password(value: str) -> bool:
    """Return False for the next word of a sentence, as in "requirepass is unset"."""
    return _is_password(value) and not is_prose_word(value)


def _is_mixed_case_random(value: str) -> bool:
    """Return False for a hash, which has one letter case."""
    return looks_random(value) and not (value.islower() or value.isupper())


def _is_credential(value: str) -> bool:
    """Return False for the words in "bearer bonds" and "Basic authentication"."""
    return not is_code(value, "") and is_secret(value, SecretNameConfidence.LIKELY)


def _match_private_key(text: str, offset: int) -> Iterator[Finding]:
    # Match up to the END line or, in truncated text, to the end of the base64 data.
    header = r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----"
    complete = r"(?:[^-]|-[^-])*+-----END [A-Z0-9 ]*-----"
    truncated = r"[A-Za-z0-9+/=]*(?:(?:[ \t\r\n]|\\+[nr])+[A-Za-z0-9+/=]{8,})*"
    match = compile_pattern(f"{header}(?:{complete}|{truncated})").match(text, offset)
    if match and compile_pattern(r"[A-Za-z0-9+/]{16}").search(match[0]):  # code that only names the lines holds no key
        yield Finding(offset, match.end(), "PRIVATE_KEY")


def _match_telegram_token(text: str, offset: int) -> Iterator[Finding]:
    start = find_word_start(text, offset, string.hexdigits + "ux")  # after an escape such as \u00e9
    bot = compile_pattern(r"[0-9]{8,10}\Z").search(text, max(start, offset - 10), offset)
    if bot and (rest := compile_pattern(r":AA[\w-]{32,}").match(text, offset)):
        yield Finding(bot.start(), rest.end(), "TOKEN")


def _match_before_trigger(pattern: str, is_valid: Callable[[str], bool], text: str, offset: int) -> Iterator[Finding]:
    """Yield the password that `pattern` captures in the text that ends at `offset`."""
    match = compile_pattern(rf"{pattern}\Z").search(text, max(0, offset - 160), offset)
    if match and is_valid(match[match.lastindex or 0]):
        yield Finding(*match.span(match.lastindex or 0), "PASSWORD")


def _match_url(text: str, offset: int) -> Iterator[Finding]:
    if (offset := text.rfind("://", max(0, offset - 300), offset)) < 0:
        return
    yield from _match_pattern(_URL_PASSWORD, "PASSWORD", _is_password, text, offset)
    yield from _match_pattern(r"://([\w-]{20,200})(?::[\w-]{0,20})?@\w", "TOKEN", looks_random, text, offset)


def _match_sql_password(text: str, offset: int) -> Iterator[Finding]:
    """Yield the password of an IDENTIFIED BY clause. In lower case, those words are more often prose."""
    is_statement = compile_pattern(r"(?i)\b(?:user|grant|role) |[\"'`] *$").search(get_line_prefix(text, offset))
    if is_statement or text.startswith("IDENTIFIED", offset):
        pattern = rf"(?i:identified (?:with \w+ )?by )(?={_QUOTE}){_ARGUMENT}"
        yield from _match_pattern(pattern, "PASSWORD", _is_password, text, offset)


def _match_cookies(text: str, offset: int) -> Iterator[Finding]:
    header = compile_pattern(rf"(?i)cookie(?:{_QUOTE})?\]?(?: *[:=] *| +(?={_QUOTE}))(?:{_QUOTE}|\x1f)?").match(
        text, offset
    )
    offset = header.end() if header else len(text)
    while pair := compile_pattern(_COOKIE).match(text, offset):
        name, value, offset = pair[1], pair[2].rstrip("\x1f"), pair.end()
        is_session = compile_pattern(r"(?i)sess|sid|auth|token|jwt|login").search(name) and len(value) >= 6
        if (is_session or (len(value) >= 16 and looks_random(value))) and not is_dummy_value(value):
            yield Finding(pair.start(2), pair.start(2) + len(value), "TOKEN")


RULES = [
    Rule("-----BEGIN ", _match_private_key),
    *(_make_rule(start, rest, "API_KEY", _is_key) for start, rest in API_KEYS),
    *(_make_rule(start, rest, "TOKEN", _is_key) for start, rest in TOKENS),
    Rule(":AA", _match_telegram_token),
    _make_rule(r"slack\.com/(?:services|workflows|triggers)/|\.com/api/webhooks/", r"([\w/-]{20,})", "TOKEN", _is_key),
    _make_rule(r"(?i:bearer)", r"(?: +|%20)([\w.~+/|-]{5,}[\w/+]=*)", "TOKEN", _is_credential),
    _make_rule(r"Basic ", r"([A-Za-z0-9+/]{12,}=*)(?![\w/-])", "TOKEN", looks_random),
    Rule(r"(?i:cookie)", _match_cookies),
    # In a URL: a password, or a token as the user name.
    Rule(r"[!#-&(-~]@", _match_url),
    # In a command.
    _make_rule(
        r"curl |wget ",
        rf"{_REST_OF_COMMAND}(?<!\S)(?:-[a-zA-Z]{{0,4}}[uU]|--(?:proxy-)?user)[ =]?(?:{_QUOTE}[^\s:\"']*:"
        rf"([^\n\"'\\]{{1,200}})|[^\s:]*:{_ARGUMENT})",
        "PASSWORD",
        _is_password,
    ),
    _make_rule(r"mysql|mariadb", rf"\w* {_REST_OF_COMMAND}(?<!\S)-p(?![0-9:]+\s){_ARGUMENT}", "PASSWORD", _is_password),
    _make_rule(
        r"sshpass | login |mongo(?:sh|dump|restore)? ",
        rf"{_REST_OF_COMMAND}(?<!\S)-p (?![0-9]+:|-){_ARGUMENT}",
        "PASSWORD",
        _is_password,
    ),
    *(
        _make_rule(program, rf"{_REST_OF_COMMAND}(?<!\S){flag}(?!-){_ARGUMENT}", "PASSWORD", _is_password)
        for program, flag in PASSWORD_FLAGS.items()
    ),
    _make_rule(r"https? (?:-a|--auth) ", rf"[^\s:]+:{_ARGUMENT}", "PASSWORD", _is_password),
    _make_rule(r"sqlplus ", r"(?:-\w+ )?\w+/([^\s@\"'\\]+)", "PASSWORD", _is_password),
    _make_rule(r"(?i:set password )", rf"(?i:for \S+ )?= (?={_QUOTE}){_ARGUMENT}", "PASSWORD", _is_password),
    _make_rule(r"getConnection\(", rf"[^\n,()]+,[^\n,()]+, *(?={_QUOTE}){_ARGUMENT}\)", "PASSWORD", _is_password),
    _make_rule(r"net user ", rf"[\w.-]+ (?![/*])(?:{_ARGUMENT})(?= /| *$| *\r?\n)", "PASSWORD", _is_password),
    _make_rule(r"htpasswd -", rf"(?=[a-mo-zA-Z]*b)\w+ \S+ \S+ {_ARGUMENT}", "PASSWORD", _is_password),
    _make_rule(r"requirepass |masterauth ", _ARGUMENT, "PASSWORD", _is_non_word_password),
    Rule(r"(?i:identified )", _match_sql_password),
    _make_rule(r"SecureString |(?:wandb|vault) login ", rf"(?:-String )?(?!-){_ARGUMENT}", "PASSWORD", _is_credential),
    Rule("--password-stdin", partial(_match_before_trigger, rf"echo (?:-n )?{_ARGUMENT} *\|[^|\n]*", _is_password)),
    Rule(r"\| (?:sudo )?chpasswd", partial(_match_before_trigger, rf":([^\s\"'\\]+)(?:{_QUOTE})? ", _is_password)),
    Rule(r"@tcp\(", partial(_match_before_trigger, r"\w:([^\s\"'\\:]+)", _is_password)),  # Go's MySQL driver
    # Before its name in a sentence.
    Rule(
        r" (?:as|is) (?:the|my|your|our) (?i:password|api key|token)",
        partial(_match_before_trigger, r"(?<!\S)[\"'`]?([^\s\"'`\\]+)\\*[\"'`]?", _is_credential),
    ),
    # A random value a few words after a keyword: "Token generated successfully: ...".
    _make_rule(
        r"(?i:password|secret|token|api key) ",
        r"(?!(?i:id|hash|name|count)\b)(?:[A-Za-z]+:? |= ){1,5}\(?([A-Za-z0-9]{24,})(?![\w/.-]*[\w/])",
        "SECRET",
        _is_mixed_case_random,
    ),
    # After the user in a sentence: "log in with ada / ...".
    _make_rule(
        r"(?i:log ?in|sign in|credentials):? ",
        r"(?:with |as |are )?[\w.@-]{2,40}(?: / |/(?!\S*/))([^\s\"'`\\]*[^\s\"'`\\/.,)])(?![\w/])",
        "PASSWORD",
        _is_credential,
    ),
    # After the user in a call: auth=("ada", "..."), HTTPBasicAuth("ada", "..."), smtp.login("ada", "...").
    _make_rule(
        r"[Aa]uth ?= ?\(|Auth\(|\.[lL]ogin\(|Credentials?\(",
        rf"[^\n,()]{{1,100}}, *(?={_QUOTE}){_ARGUMENT}\)",
        "PASSWORD",
        _is_password,
    ),
]
