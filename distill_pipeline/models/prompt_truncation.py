"""Detect that a server dropped part of a prompt to fit its context window, as Ollama does silently."""

import re
from typing import Any

from cachetools import FIFOCache

from distill_pipeline.core.messages.parsing import get_content_text

MIN_CONTEXT_WINDOW = 2048
# Some servers report a placeholder, or leave out what they had cached.
MIN_TRUSTED_COUNT = 512
MAX_CACHED_PROMPTS = 8192
# Tokenizers split text about like this before they split further, so each piece is a token or more.
_PIECE = re.compile(r"[^\w\s]?[^\W\d]+|\d{1,3}|[^\w\s]+")
_MIN_TOKENS_PER_PIECE = 0.9
# Below this many characters a token, counting the pieces would not find more than the server did.
_SUSPECT_CHARS_PER_TOKEN = 4


class TruncationDetector:
    def __init__(self) -> None:
        # The server's token count for each recent prompt, by the prompt's hash.
        self._counts: FIFOCache[int, int] = FIFOCache(MAX_CACHED_PROMPTS)

    def is_truncated(self, messages: list[dict[str, Any]], token_count: int) -> bool:
        if token_count < MIN_TRUSTED_COUNT:
            return False
        texts = tuple(get_content_text(message.get("content")) for message in messages)
        previous_count = self._counts.get(hash(texts[:-2]))
        self._counts[hash(texts)] = token_count
        may_fill_window = token_count > MIN_CONTEXT_WINDOW - 8
        if previous_count and (may_fill_window or token_count != previous_count):
            # A step adds two turns to a prompt whose true count is known, so a far smaller loss shows.
            window = max(MIN_CONTEXT_WINDOW, 1 << (token_count - 1).bit_length())  # they are powers of two
            return window < previous_count + _count_min_tokens(texts[-2:])
        is_suspect = may_fill_window and sum(map(len, texts)) > token_count * _SUSPECT_CHARS_PER_TOKEN
        return is_suspect and token_count < _count_min_tokens(texts)


def _count_min_tokens(texts: tuple[str, ...]) -> float:
    return _MIN_TOKENS_PER_PIECE * sum(len(_PIECE.findall(text)) for text in texts)
