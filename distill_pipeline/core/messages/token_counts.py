"""The length of a conversation in tokens: exact with a tokenizer, otherwise estimated from above."""

import string
from functools import cache, lru_cache
from typing import Any

import stringzilla

from distill_pipeline.core.messages.rendering import Turn
from distill_pipeline.errors import ConfigurationError

# Prose has about 4 characters a token, so 2 is a safe guess. A digit, a sign or a byte of another script can take
# a token of its own.
_IS_NO_LETTER = bytes(chr(byte) not in f"{string.ascii_letters} " for byte in range(256))
_LETTERS_PER_TOKEN = 2
_TOKENS_PER_TURN = 8
# What a chat template may add to a conversation, such as a default system prompt.
_TEMPLATE_TOKENS = 256


def count_tokens(turns: list[Turn], tokenizer_name: str | None) -> tuple[int, int]:
    """Return the length of `turns`, and an upper bound for any tokenizer, which is one token a byte."""
    has_system = turns[0]["role"] == "system"
    estimate, size = _estimate_length(*[turn["content"] for turn in turns[has_system:]])
    system_estimate, system_size = _estimate_length_repeated(turns[0]["content"]) if has_system else (0, 0)
    bound = size + system_size + 2 * _TOKENS_PER_TURN * len(turns) + _TEMPLATE_TOKENS
    if tokenizer_name is None:
        return estimate + system_estimate + _TOKENS_PER_TURN * len(turns), bound
    return len(load_tokenizer(tokenizer_name).apply_chat_template(turns, return_dict=False, verbose=False)), bound


def _estimate_length(*texts: str) -> tuple[int, int]:
    data = b"".join(map(stringzilla.Str, texts))
    others = stringzilla.bytesum(stringzilla.translate(data, _IS_NO_LETTER))
    return others + (len(data) - others) // _LETTERS_PER_TOKEN, len(data)


_estimate_length_repeated = lru_cache(maxsize=16)(_estimate_length)


@cache
def load_tokenizer(name: str) -> Any:
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name)
    except ModuleNotFoundError:
        raise ConfigurationError("A tokenizer needs transformers: install the [tokenizer] extra.") from None
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"tokenizer: '{name}' cannot be loaded: {error}") from None
    if not tokenizer.chat_template:
        raise ConfigurationError(f"tokenizer: '{name}' has no chat template. Name the chat or instruct variant.")
    return tokenizer
