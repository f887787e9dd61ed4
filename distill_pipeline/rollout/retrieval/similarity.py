"""A BM25 index of short texts that grows between queries."""

import math
import re
import unicodedata
from array import array
from collections import defaultdict
from functools import partial
from itertools import pairwise

import numpy as np

# A longer text is indexed by its start and its end, since tasks may share either one.
MAX_INDEXED_CHARS = 2000
# A query adds its terms from the rarest on, until it has read this many postings. The rest have the least weight.
MAX_QUERY_POSTINGS = 200_000
_K1, _B = 1.2, 0.75
# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so each character is a token.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# `\w` lacks the combining marks of Hebrew, Arabic and the Indic scripts.
_MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_TOKEN = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[{_MARKS}])+")


def extract_terms(text: str) -> list[str]:
    """Return the distinct tokens of `text`, and its pairs of adjacent tokens, which match the phrasing."""
    if len(text) > MAX_INDEXED_CHARS:
        text = f"{text[: MAX_INDEXED_CHARS // 2]} {text[-MAX_INDEXED_CHARS // 2 :]}"
    tokens = _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold())
    return list(dict.fromkeys([*tokens, *map(" ".join, pairwise(tokens))]))


class SimilarityIndex:
    """A term counts once per text. Texts are numbered from 0, in the order in which they are added."""

    def __init__(self) -> None:
        self._postings: dict[str, array[int]] = defaultdict(partial(array, "i"))
        self._term_counts = array("f")
        self._total_term_count = 0
        self._is_enabled = bytearray()

    def add_text(self, text: str) -> int:
        """Return the number of `text`."""
        number, terms = len(self._term_counts), extract_terms(text)
        for term in terms:
            self._postings[term].append(number)
        self._term_counts.append(len(terms))
        self._total_term_count += len(terms)
        self._is_enabled.append(True)
        return number

    def set_enabled(self, number: int, is_enabled: bool) -> None:
        self._is_enabled[number] = is_enabled

    def find_similar(self, text: str, limit: int) -> list[int]:
        """Return the numbers of at most `limit` enabled texts that share a term with `text`, the most similar first."""
        text_count, posting_count = len(self._term_counts), 0
        scores = np.zeros(text_count, np.float32)
        for numbers in sorted(filter(None, map(self._postings.get, extract_terms(text))), key=len):
            idf = math.log(1 + (text_count - len(numbers) + 0.5) / (len(numbers) + 0.5))
            scores[np.frombuffer(numbers, np.intc)] += idf
            if (posting_count := posting_count + len(numbers)) >= MAX_QUERY_POSTINGS:
                break
        if not posting_count:
            return []
        lengths = np.frombuffer(self._term_counts, np.float32) * (text_count / self._total_term_count)
        scores *= np.frombuffer(self._is_enabled, np.bool_) / (1 + _K1 * (1 - _B + _B * lengths))
        matches = np.flatnonzero(scores)
        if len(matches) > limit:
            matches = matches[scores[matches] >= np.partition(scores[matches], -limit)[-limit]]
        return list(map(int, matches[np.argsort(-scores[matches], kind="stable")[:limit]]))
