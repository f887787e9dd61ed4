"""Find the login name in a home directory's path, but not in a relative import or a web route."""

from collections.abc import Iterator
from functools import lru_cache

from distill_pipeline.core.redaction.dictionary import SERVICE_NAMES, is_english_word
from distill_pipeline.core.redaction.names import split_words
from distill_pipeline.core.redaction.rule import Finding, Rule, compile_pattern, get_line_prefix, is_word_start

# A shorter English word can be a first name, such as "will".
MIN_ROUTE_LENGTH = 6

_LETTER = r"[\w\xc0-\u017f]"
_HOME_PATH = (
    rf"-(?:home|Users)-({_LETTER}+)(?=-)"  # coding agents name a project's directory like this
    rf"|(?:/(?:home|Users)/|\\+Users\\+)({_LETTER}+ [A-Z]{_LETTER}+(?=\\)|(?![0-9.])(?:[.-]?{_LETTER}){{1,32}})"
)
_MOUNT_POINTS = ("/var", "/usr", "/export", "/mnt/c", "/c")
# Default accounts, dummy names and file names.
_IMPERSONAL_LOGIN = (
    r"(?i)(my|some|app|test)?(user(name)?[0-9]?|name)|me|you|your[\w-]*|foo|bar|baz|path|root|admin|guest|shared|public"
    r"|default|all|ubuntu|ec2-user|runner|node|app|jovyan|vscode|vagrant|pi|linuxbrew|sandbox|agent|git|www|index|about"
    r"|[\w-]+\.(html?|php|aspx?|[jt]sx?|vue|s?css|png|py|md|txt|json)"
)
_BEFORE_ROUTE = (
    r"(?i)(\b(href|to|path|url|action|get|post|put|delete|push)|route|redirect|navigate|fetch)\W{1,5}\Z|\}\Z"
)


def _match_login(text: str, offset: int) -> Iterator[Finding]:
    if not (match := compile_pattern(_HOME_PATH).match(text, offset)):
        return
    start, end = match.span(match.lastindex or 0)
    if not _is_absolute_path(text, offset) or not _can_be_login(login := text[start:end]):
        return
    if not (_is_english(login) and compile_pattern(_BEFORE_ROUTE).search(get_line_prefix(text, offset))):
        yield Finding(start, end, "USER")


def _is_absolute_path(text: str, offset: int) -> bool:
    """Return False for ./home/x, @/home/x, example.org/home/x and work-from-home-tips."""
    if text.endswith((".", "@", "~"), 0, offset):
        # A path in a traceback can climb to the root. An import is quoted.
        return bool(compile_pattern(r"(?:^|\s)(?:\.\./){2,}\.\.\Z").search(get_line_prefix(text, offset)))
    return text.endswith(_MOUNT_POINTS, 0, offset) or is_word_start(text, offset)


@lru_cache(maxsize=1024)
def _can_be_login(name: str) -> bool:
    is_route = len(name) >= MIN_ROUTE_LENGTH and _is_english(name)
    return not (is_route or name in SERVICE_NAMES or compile_pattern(_IMPERSONAL_LOGIN).fullmatch(name))


def _is_english(name: str) -> bool:
    return all(map(is_english_word, split_words(name))) and name.replace("-", "").isalpha()


RULE = Rule(r"(?:[/-]home[/-]|[/-]Users[/-]|\\Users\\{1,4})[^\[\\]", _match_login)
