"""Attention over sequences that are packed end to end, each with its own cache.

A padded batch copies its whole cache for each token, which on a CPU costs more than the model does. Here the linear
layers see one batch, and no cache is copied. A prefix that several sequences share is stored and read once.
"""

import threading
from collections import defaultdict
from typing import Any

import torch
from transformers import AttentionInterface

IMPLEMENTATION_NAME = "distill_packed"
SPARE_TOKENS = 64
# A shared prefix ends at a multiple of this, so that prompts which diverge a few tokens apart have the same one.
PREFIX_STEP = 16

_scratch = threading.local()
LayerCaches = dict[int, torch.Tensor]  # by layer: [keys and values, heads, token capacity, head size]


class SharedPrefix:
    """The keys and values of the first `length` tokens of several sequences."""

    def __init__(self, layers: LayerCaches, length: int) -> None:
        self.layers = {layer: stored[:, :, :length].float().contiguous() for layer, stored in layers.items()}
        self.length = length


class SequenceCache:
    def __init__(self, prefix: SharedPrefix | None = None) -> None:
        self.tokens: list[int] = []
        self.prefix = prefix
        self._layers: LayerCaches = {}  # of the tokens after `prefix`

    @property
    def prefix_length(self) -> int:
        return self.prefix.length if self.prefix else 0

    def fork(self, length: int, may_share: bool) -> SequenceCache:
        """Return a cache of the first `length` tokens. Its views have no spare capacity, so a write copies them."""
        prefix, layers, start = self.prefix, self._layers, self.prefix_length
        if self.prefix and length < start:
            prefix, layers, start = None, self.prefix.layers, 0
        if not prefix and may_share and length >= PREFIX_STEP:
            prefix = SharedPrefix(layers, length - length % PREFIX_STEP)
            if not self.prefix:  # so that the next fork of this cache finds the same prefix
                self.prefix = prefix
                self._layers = {layer: stored[:, :, prefix.length :] for layer, stored in layers.items()}
        forked = SequenceCache(prefix)
        forked.tokens = self.tokens[:length]
        unshared = slice(forked.prefix_length - start, length - start)
        forked._layers = {layer: stored[:, :, unshared] for layer, stored in layers.items()}
        return forked

    def extend(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Append `keys` and `values` to `layer`, and return all that it holds after the shared prefix."""
        start = len(self.tokens) - self.prefix_length
        end = start + keys.shape[1]
        stored = self._layers.get(layer)
        if stored is None or stored.shape[2] < end:
            grown = keys.new_empty(2, keys.shape[0], end + SPARE_TOKENS, keys.shape[2])
            if stored is not None:
                grown[:, :, :start] = stored[:, :, :start]
            stored = self._layers[layer] = grown
        stored[0, :, start:end], stored[1, :, start:end] = keys, values
        return stored[:, :, :end]


def _attend_packed(
    module: Any,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attention_mask: None,
    *,
    packed: list[tuple[SequenceCache, int]],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """`packed` has each sequence's cache and its number of new tokens, in the order of `queries`."""
    float_queries, parts, start = queries.float(), [], 0
    rows_by_prefix: dict[SharedPrefix, list[int]] = defaultdict(list)
    for cache, token_count in packed:
        rows = slice(start, start := start + token_count)
        cached = _to_float32(cache.extend(module.layer_idx, keys[0, :, rows], values[0, :, rows]))
        mask = None
        if token_count > 1 or sliding_window:
            positions = torch.arange(cached.shape[2])
            distance = positions[-token_count:, None] - positions
            mask = torch.where((distance >= 0) & (distance < (sliding_window or len(positions))), 0.0, -torch.inf)
        parts.append(_compute_attention(cached, float_queries[:, :, rows], scaling, mask))
        if cache.prefix:
            rows_by_prefix[cache.prefix] += range(rows.start, rows.stop)
    outputs, log_sums = (torch.cat(pieces, dim=2) for pieces in zip(*parts, strict=True))
    for prefix, row_indexes in rows_by_prefix.items():
        index = torch.tensor(row_indexes)
        output, log_sum = _compute_attention(prefix.layers[module.layer_idx], float_queries[:, :, index], scaling)
        prefix_weight = torch.sigmoid(log_sum - log_sums[:, :, index]).unsqueeze(-1)
        outputs[:, :, index] = outputs[:, :, index].lerp(output, prefix_weight)
    return outputs.transpose(1, 2).to(queries.dtype).contiguous(), None


def _compute_attention(
    cached: torch.Tensor, queries: torch.Tensor, scale: float | None, mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output and its log-sum-exp, by which the outputs for two parts of a cache are merged exactly."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return attention(queries, cached[:1], cached[1:], attn_mask=mask, scale=scale)


def _to_float32(cached: torch.Tensor) -> torch.Tensor:
    """A CPU's 16-bit attention is three times slower than its 32-bit one. Reusing one buffer avoids page faults."""
    if cached.dtype == torch.float32:
        return cached
    if getattr(_scratch, "buffer", torch.empty(0)).numel() < cached.numel():
        _scratch.buffer = torch.empty(2 * cached.numel())
    return _scratch.buffer[: cached.numel()].view(cached.shape).copy_(cached)


AttentionInterface.register(IMPLEMENTATION_NAME, _attend_packed)
