"""Tell English words from passwords and people's names, with zxcvbn's frequency lists.

zxcvbn lists each word once, where its rank is best. So "sensitive" is English, "dragon" a password and "mark" a name.
"""

from functools import cache

COMMON_WORD_COUNT = 5000  # of each English list


def to_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Programs whose name is also their default account or password.
SERVICE_NAMES = to_word_set(
    "postgres postgresql mysql mariadb mongodb redis rabbitmq grafana airflow jenkins hadoop spark oracle django "
    "docker nginx tomcat python conda gradle circleci travis raspberry minioadmin claude codex"
)
# Frequent in code, but listed as names or passwords.
_PROGRAMMING_WORDS = to_word_set("max min len val del dev lib src tmp ray pat mark bill test data code main admin")


def is_english_word(word: str) -> bool:
    """Return whether `word` is more likely to be English than a password or a name."""
    return word.lower() in _load_english_words()


def is_common_word(word: str) -> bool:
    """Return whether `word` is so frequent that an occurrence of it reveals nothing."""
    return word.lower() in _load_common_words()


@cache
def _load_english_words(max_rank: int | None = None) -> frozenset[str]:
    from zxcvbn.frequency_lists import FREQUENCY_LISTS  # slow to import, and most processes look no word up

    lists = FREQUENCY_LISTS["english_wikipedia"][:max_rank], FREQUENCY_LISTS["us_tv_and_film"][:max_rank]
    return _PROGRAMMING_WORDS.union(*lists)


@cache
def _load_common_words() -> frozenset[str]:
    return _load_english_words(COMMON_WORD_COUNT) | SERVICE_NAMES
