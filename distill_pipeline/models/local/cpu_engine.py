"""The engine for a CPU, where reading prompts is most of the cost.

An agent's prompt extends its last one, so recent caches are kept and only the new tokens are read. Requests join and
leave the batch between tokens. transformers' continuous batching is several times slower when many attempts start
together with one system prompt.
"""

from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any

import torch

from distill_pipeline.models.local.attention import IMPLEMENTATION_NAME, SequenceCache
from distill_pipeline.models.local.engine import Engine, Generation

# These bound memory: the tokens of the running sequences, of those and the finished ones, and of one forward pass.
MAX_RUNNING_TOKENS = 16_000
MAX_CACHED_TOKENS = 20_000
MAX_TOKENS_PER_PASS = 512


@dataclass(eq=False)
class _Sequence:
    generation: Generation
    cache: SequenceCache

    @property
    def tokens(self) -> list[int]:
        return self.generation.prompt + self.generation.tokens


class CpuEngine(Engine):
    def __init__(self, model: Any) -> None:
        model.set_attn_implementation(IMPLEMENTATION_NAME)
        # A sliding window would hide part of a prefix from some of the sequences that share it.
        self._shares_prefixes = not getattr(model.config, "sliding_window", None)
        self._running: list[_Sequence] = []
        self._finished: list[_Sequence] = []
        super().__init__(model)

    @staticmethod
    def supports(model: Any) -> bool:
        """Return False for a model with recurrent layers, whose state cannot be truncated to a shared prefix."""
        layers = set(getattr(model.config, "layer_types", None) or [])
        return model.is_backend_compatible() and layers <= {"full_attention", "sliding_attention"}

    def _serve(self) -> None:
        while self._is_open:
            if not self._running or (not self._queue.empty() and self._has_capacity()):
                if generation := self._dequeue():
                    self._admit(generation)
                continue
            try:
                self._run_forward_pass()
            except Exception as error:  # such as out of memory: these calls fail, and the next batch has no cache
                for sequence in self._running:
                    sequence.generation.fail(error)
                self._running, self._finished = [], []

    def _has_capacity(self) -> bool:
        # While a long prompt is being read the next one waits, and can then share its prefix.
        unread_count = sum(len(sequence.tokens) - len(sequence.cache.tokens) for sequence in self._running)
        return unread_count < MAX_TOKENS_PER_PASS // 2 and _count_tokens(self._running) < MAX_RUNNING_TOKENS

    def _admit(self, generation: Generation) -> None:
        def count_shared_tokens(sequence: _Sequence) -> int:
            return sum(takewhile(bool, map(eq, sequence.cache.tokens, generation.prompt[:-1], strict=False)))

        nearest = max(self._finished + self._running, key=count_shared_tokens, default=None)
        cache = nearest.cache.fork(count_shared_tokens(nearest), self._shares_prefixes) if nearest else SequenceCache()
        if nearest in self._finished and len(cache.tokens) >= len(nearest.generation.prompt):
            self._finished.remove(nearest)  # this generation continues its conversation
        self._running.append(_Sequence(generation, cache))
        while self._finished and _count_tokens(self._finished + self._running) > MAX_CACHED_TOKENS:
            del self._finished[0]

    def _run_forward_pass(self) -> None:
        """Read the next chunk of each prompt, and generate one token of each reply."""
        chunks, last_indexes = [], []
        positions: list[int] = []
        for sequence in self._running:
            start = len(sequence.cache.tokens)
            chunks.append(sequence.tokens[start : start + MAX_TOKENS_PER_PASS])
            positions += range(start, start + len(chunks[-1]))
            last_indexes.append(len(positions) - 1)
        logits = self._model(
            torch.tensor([[token for chunk in chunks for token in chunk]]),
            position_ids=torch.tensor([positions]),
            logits_to_keep=torch.tensor(last_indexes),
            use_cache=False,
            packed=[(sequence.cache, len(chunk)) for sequence, chunk in zip(self._running, chunks, strict=True)],
        ).logits[0]
        for sequence, chunk, scores in list(zip(self._running, chunks, logits.float(), strict=True)):
            sequence.cache.tokens += chunk
            if len(sequence.cache.tokens) == len(sequence.tokens):
                sequence.generation.append(sample_token(scores, sequence.generation.temperature))
                if sequence.generation.finished.done():
                    self._running.remove(sequence)
                    self._finished.append(sequence)


def sample_token(scores: torch.Tensor, temperature: float) -> int:
    """Sample with one random number. torch.multinomial draws one for each token of the vocabulary, which is slow."""
    if not temperature:
        return int(scores.argmax())
    bounds = (scores / temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
    return int(torch.searchsorted(bounds, torch.rand(1, dtype=torch.float64) * bounds[-1], right=True))


def _count_tokens(sequences: list[_Sequence]) -> int:
    prefixes = {sequence.cache.prefix: sequence.cache.prefix_length for sequence in sequences}
    return sum(prefixes.values()) + sum(len(sequence.tokens) - sequence.cache.prefix_length for sequence in sequences)
