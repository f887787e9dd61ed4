"""Parse the token counts of any supported model API."""

from typing import Any, NamedTuple

from distill_pipeline.core.messages.apis.json_fields import get_first_nonempty

_INPUT_KEYS = (
    "input_tokens",
    "prompt_tokens",
    "inputTokens",
    "promptTokens",
    "promptTokenCount",
    "prompt_token_count",
    "input",
)
_OUTPUT_KEYS = (
    "output_tokens",
    "completion_tokens",
    "outputTokens",
    "completionTokens",
    "candidatesTokenCount",
    "candidates_token_count",
    "output",
)
# Anthropic, Bedrock, Inspect and pi exclude these from their input count.
_CACHE_READ_KEYS = ("cache_read_input_tokens", "cacheReadInputTokens", "input_tokens_cache_read", "cacheRead")
_CACHE_WRITE_KEYS = ("cache_creation_input_tokens", "cacheWriteInputTokens", "input_tokens_cache_write", "cacheWrite")


class TokenUsage(NamedTuple):
    input_tokens: int = 0  # including `cached_tokens` and `cache_write_tokens`
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0


def parse_usage(usage: Any) -> TokenUsage:
    """Parse the `usage` object of any supported API."""
    if not isinstance(usage, dict):
        return TokenUsage()

    def get_count(fields: Any, *keys: str) -> int:
        return sum_token_counts(get_first_nonempty(fields, *keys))

    details = get_first_nonempty(usage, "prompt_tokens_details", "input_tokens_details")
    input_tokens, separate_reads = get_count(usage, *_INPUT_KEYS), get_count(usage, *_CACHE_READ_KEYS)
    reads = get_count(details, "cached_tokens") or get_count(
        usage, "prompt_cache_hit_tokens", "cachedContentTokenCount"
    )
    reads = reads or separate_reads
    writes = get_count(details, "cache_write_tokens") or get_count(usage, *_CACHE_WRITE_KEYS)
    is_cache_separate = not details and "prompt_tokens" not in usage and (separate_reads or writes)
    if is_cache_separate or reads + writes > input_tokens:
        input_tokens += reads + writes
    # Gemini counts reasoning tokens in the total only.
    remainder = (
        get_count(usage, "total_tokens", "totalTokenCount", "total_token_count") - input_tokens if input_tokens else 0
    )
    return TokenUsage(input_tokens, max(get_count(usage, *_OUTPUT_KEYS), remainder), reads, writes)


def sum_token_counts(*values: Any) -> int:
    """Sum those `values` that are plausible token counts."""
    return int(sum([value for value in values if type(value) in (int, float) and 0 < value < 1 << 40]))
