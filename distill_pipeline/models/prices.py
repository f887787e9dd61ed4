"""What a model's tokens cost: the configured prices, else those of the genai-prices list."""

import math
import time
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple

from distill_pipeline.core.records import TokenUsage
from distill_pipeline.core.settings.teachers import Endpoint

_STANDARD_TIERS = ("", "auto", "default", "standard")
# A lookup costs more CPU than the rest of a call. List prices change with the prompt's length and the time of day,
# so they are cached for steps of both.
_PROMPT_STEP_TOKENS = 1000
_TIME_STEP_SECONDS = 600


class TokenPrices(NamedTuple):
    """USD per million tokens."""

    input: float
    cache_read: float
    cache_write: float
    output: float


# The ratios for a model that is not listed: no discount for a cache read, and Anthropic's surcharge for a write.
_DEFAULT_RATIOS = TokenPrices(1, 1, 1.25, 1)


def compute_cost_usd(endpoint: Endpoint, usage: TokenUsage, service_tier: str = "") -> float | None:
    """Return the cost of one call, or None if the prices are unknown."""
    tier = "" if service_tier in _STANDARD_TIERS else service_tier
    uses_cache = bool(usage.cached_tokens or usage.cache_write_tokens)
    if (prices := _get_prices(endpoint, usage.input_tokens, tier, uses_cache)) is None:
        return None
    fresh_tokens = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
    return (
        math.sumprod((fresh_tokens, usage.cached_tokens, usage.cache_write_tokens, usage.output_tokens), prices) / 1e6
    )


def get_prices_per_million(endpoint: Endpoint) -> tuple[float, float] | None:
    """Return the USD prices of fresh input and of output, in a short call."""
    prices = _get_prices(endpoint, 1, "", uses_cache=False)
    return (prices.input, prices.output) if prices else None


def has_prices(endpoint: Endpoint) -> bool:
    return get_prices_per_million(endpoint) is not None


def _get_prices(endpoint: Endpoint, input_tokens: int, tier: str, uses_cache: bool) -> TokenPrices | None:
    """Configured prices are those of the standard tier. The list gives the ratios for the cache and for `tier`."""
    is_configured = endpoint.price_input is not None and endpoint.price_output is not None
    listed = standard = None
    if endpoint.is_local and not is_configured:
        listed = standard = TokenPrices(0, 0, 0, 0)
    elif tier or uses_cache or not is_configured:
        prompt_tokens = math.ceil(input_tokens / _PROMPT_STEP_TOKENS) * _PROMPT_STEP_TOKENS
        key = (endpoint.model_id, endpoint.api_base, prompt_tokens, time.time() // _TIME_STEP_SECONDS)
        listed, standard = _look_up_prices(tier, *key), _look_up_prices("", *key)
    if not (listed and standard):
        if not is_configured:
            return None
        listed = standard = _DEFAULT_RATIOS

    def scale(configured: float | None, price: float, standard_price: float) -> float:
        return price if configured is None else configured * (price / standard_price if standard_price else 1)

    cache_read = scale(endpoint.price_input, listed.cache_read, standard.input)
    if endpoint.price_cached_input is not None:
        cache_read = scale(endpoint.price_cached_input, listed.cache_read, standard.cache_read)
    return TokenPrices(
        scale(endpoint.price_input, listed.input, standard.input),
        cache_read,
        scale(endpoint.price_input, listed.cache_write, standard.input),
        scale(endpoint.price_output, listed.output, standard.output),
    )


@lru_cache(maxsize=1024)
def _look_up_prices(
    tier: str, model_id: str, api_base: str | None, prompt_tokens: int, time_step: float
) -> TokenPrices | None:
    """Return the list's prices at this moment. `time_step` only expires the cache."""
    if not (listing := _find_listing(model_id, api_base)):
        return None
    from genai_prices import Usage, calc_price

    count, context = prompt_tokens or 1, {"service_tier": tier} if tier else None
    fresh, read, written = (
        calc_price(Usage(input_tokens=count, **counts), listing[1], provider_id=listing[0], price_context=context)
        for counts in ({"output_tokens": count}, {"cache_read_tokens": count}, {"cache_write_tokens": count})
    )
    costs = (fresh.input_price, read.input_price, written.input_price, fresh.output_price)
    return TokenPrices(*(float(cost * 1_000_000 / count) for cost in costs))


@cache
def _find_listing(model_id: str, api_base: str | None) -> tuple[str, str] | None:
    """Return the list's provider and model. An unlisted `api_base` is taken for a proxy to the model's maker."""
    from genai_prices import Usage, calc_price  # slow to import, and needless with configured prices

    provider = None
    if model_id.startswith("litellm/"):
        provider, _, model_id = model_id.removeprefix("litellm/").partition("/")
        model_id = model_id.removeprefix("responses/")
    lookups = [
        lambda: calc_price(Usage(), model_id, provider_api_url=api_base or ""),
        lambda: calc_price(Usage(), model_id, provider_id=provider),
    ]
    for lookup in lookups[: 1 if ":" in model_id and not provider else 2]:  # name:tag is Ollama's own copy
        with suppress(LookupError):
            return lookup().provider.id, model_id
    return None
