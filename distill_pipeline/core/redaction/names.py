"""Rate how strongly a name indicates that its value is a secret."""

from enum import IntEnum
from functools import lru_cache

from distill_pipeline.core.redaction.dictionary import to_word_set
from distill_pipeline.core.redaction.rule import compile_pattern


class SecretNameConfidence(IntEnum):
    NONE = 0
    POSSIBLE = 1  # `key`: a secret if the value is long and random
    LIKELY = 2  # `token`: if it is random, or mixes letters and digits
    PIN = 3  # if it is four to eight digits
    KEY = 4  # `api_key`: unless it is code or a dummy value
    PASSWORD = 5  # the same, and it may be short, a number or several words


TRANSLATED_KEYWORD = "passwort|kennwort|contraseña|wachtwoord|mot de passe|пароль|Пароль|密码|密钥|パスワード|비밀번호"
# The keyword of a secret-like name. It may end a longer word, as in PGPASSWORD, but not start one, as in "keyboard".
# A common keyword is a trigger only where a value may follow, since each match costs as much as scanning 5 kB.
_RARE_KEYWORD = r"(?i:password|passwd|passphrase|passcode|pwd|secret|credential|authorization|sessid|appid)[sS]?"
_COMMON_KEYWORD = r"(?i:keys?|token|pass|pw|auth|creds|jwt|psk|pin|sig|signature|session)|_PAT"
_BEFORE_A_VALUE = (
    r"[\"'`\\*:=<>|%_A-DF-Z0-9\t\xef-]|\([\"'\\]| [^a-z]"
    r"| (?:is|was|for|of|to|on|string|has|will) | (?:provided|given|used|here|value)| [a-z]{1,8}[A-Z0-9$@!=]"
)
TRIGGERS = [
    f"{_RARE_KEYWORD}[^a-z]",
    f"(?:{_COMMON_KEYWORD})(?:{_BEFORE_A_VALUE})",
    f"(?i:{TRANSLATED_KEYWORD})",
    "[_-](?i:key|token|pass) ",
]
_PASSWORD = (
    r"\w*(password|passwd|passphrase|passcode|pwd)|pw|psk|(db|user|admin|root|store|ssh|require)pass|"
    + TRANSLATED_KEYWORD
)
_SECRET = r"\w*secret|(api|access|secret|private|account|app|auth)key|(api|auth|access)token"
_OTHER = r"key|token|credential|cred|pass|auth|authorization|jwt|pat|pin|sig|signature|\w*sess(ion)?id|session|appid"

# The word before `key` or `token`.
SECRET_QUALIFIERS = to_word_set(
    "api access secret private priv auth account app application client consumer master admin license licence signing "
    "encryption decryption subscription service shared refresh bearer oauth bot personal session security webhook "
    "deploy openai anthropic azure aws github gitlab slack hf stripe vault devops preshared functions recovery"
)
_NON_SECRET_QUALIFIERS = to_word_set(
    "primary foreign unique sort sorting partition range hash row cache lookup index map dict group object storage s3 "
    "file public pub publishable site host idempotency routing message translation i18n config meta project issue "
    "cite citation inchi hot short ctrl shift page next prev previous continuation sync pagination cursor resume "
    "cancellation eos bos pad unk sep cls mask start end stop special max min num per first last current image new "
    "header gpg pgp websocket socket"
)
# The word before `pass` that makes it a password, unlike `first_pass`.
_ACCOUNT_QUALIFIERS = to_word_set(
    "db database user admin root smtp mail email ftp ssh sudo mysql pg postgres redis mongo proxy wifi"
)
# A word after the keyword that makes the value metadata: password_file, token_count.
METADATA_WORDS = to_word_set(
    "file files filename path dir name names id ids url uri endpoint type kind length len size count limit usage env "
    "var header field label prompt hint policy regex pattern format prefix suffix version index idx expiry expires "
    "ttl time timeout at date method mode algorithm algo alg arn ref error required enabled stdin fingerprint hash "
    "digest list info rate cost provider manager class reset min max code column"
)


def split_words(name: str) -> list[str]:
    return [word.lower() for word in compile_pattern(r"[A-Z]?[a-z\x80-\uffff]+|[A-Z]+(?![a-z])").findall(name)]


@lru_cache(maxsize=1 << 14)
def classify_name(name: str) -> SecretNameConfidence:
    """Classify `name`: an identifier in any style, a flag, or words such as "API key"."""
    parts = [word if word.endswith("ss") else word.removesuffix("s") for word in split_words(name)]
    if compile_pattern(f"(?i){TRANSLATED_KEYWORD}").search(name):
        return SecretNameConfidence.PASSWORD
    keyword_indexes = [
        index for index, word in enumerate(parts) if compile_pattern(f"{_PASSWORD}|{_SECRET}|{_OTHER}").fullmatch(word)
    ]
    if not keyword_indexes:
        return SecretNameConfidence.NONE
    index = keyword_indexes[-1]
    before, word = split_words(name)[:index], parts[index]
    after = [part for part in parts[index + 1 :] if part not in ("base", "value")]
    if (
        (word, after) == ("session", ["id"])
        or not METADATA_WORDS.isdisjoint(after)
        or before[:1] in (["is"], ["has"], ["use"], ["no"])
    ):
        return SecretNameConfidence.NONE
    confidence = _classify_keyword(word, before[-1] if before else "", name)
    if name.lower().endswith("tokens") and confidence < SecretNameConfidence.KEY:  # mostly a count
        return SecretNameConfidence.NONE
    # API_KEY_PROD and api_keys, but also password_strength and --secrets NAME
    return (
        min(confidence, SecretNameConfidence.LIKELY)
        if after or name.lower().endswith(("secrets", "keys"))
        else confidence
    )


def _classify_keyword(word: str, before: str, name: str) -> SecretNameConfidence:
    is_variable_or_flag = name.isupper() or name.startswith("-")
    if compile_pattern(_PASSWORD).fullmatch(word):
        return SecretNameConfidence.PASSWORD
    if compile_pattern(_SECRET).fullmatch(word):
        return SecretNameConfidence.KEY
    if word == "pass":
        return (
            SecretNameConfidence.PASSWORD
            if before in _ACCOUNT_QUALIFIERS or is_variable_or_flag
            else SecretNameConfidence.LIKELY
        )
    if word == "pin":
        return (
            SecretNameConfidence.PIN
            if before in ("", "card", "user", "atm", "sim", "account", "security")
            else SecretNameConfidence.NONE
        )
    if word in ("key", "token"):
        if before in _NON_SECRET_QUALIFIERS:
            return SecretNameConfidence.NONE
        if before in SECRET_QUALIFIERS or (word == "token" and name.startswith("-")):
            return SecretNameConfidence.KEY
        return SecretNameConfidence.LIKELY if word == "token" or is_variable_or_flag else SecretNameConfidence.POSSIBLE
    if word == "pat":  # a personal access token, or a pattern
        return SecretNameConfidence.LIKELY if before in SECRET_QUALIFIERS else SecretNameConfidence.NONE
    if word == "session":
        return SecretNameConfidence.POSSIBLE if before else SecretNameConfidence.NONE
    if word == "sessionid":  # logs use it for the id of a run
        return SecretNameConfidence.NONE
    return SecretNameConfidence.POSSIBLE if word in ("sig", "signature", "appid") else SecretNameConfidence.LIKELY
