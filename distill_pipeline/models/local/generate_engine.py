"""The engine for a GPU, and for models with recurrent layers: transformers' `generate` on all queued prompts."""

import time
from typing import Any

import torch
from transformers import GenerationConfig

from distill_pipeline.models.local.engine import Engine, Generation

# So low that the likeliest token always wins, for a greedy request in a batch of sampled ones.
GREEDY_TEMPERATURE = 1e-6
# With padding and replies. It is halved whenever the device runs out of memory.
MAX_BATCH_TOKENS = 200_000
MAX_CPU_BATCH_TOKENS = 16_000
# The agents of one batch come back within moments of each other, and should share the next.
GATHER_SECONDS = 0.05


class GenerateEngine(Engine):
    def __init__(self, model: Any) -> None:
        # cuDNN's attention plans anew for every length, so for every token.
        torch.backends.cuda.enable_cudnn_sdp(False)
        # The model's own defaults, such as top_k, would make it sample differently here than on a CPU.
        model.generation_config = GenerationConfig(pad_token_id=0)
        self._max_batch_tokens = MAX_CPU_BATCH_TOKENS if model.device.type == "cpu" else MAX_BATCH_TOKENS
        super().__init__(model)

    def _serve(self) -> None:
        pending: list[Generation] = []
        while self._is_open:
            pending += filter(None, [] if pending else [self._dequeue()])
            time.sleep(GATHER_SECONDS)
            while not self._queue.empty():
                pending += filter(None, [self._dequeue()])
            size = len(pending)
            while size > 1 and _count_padded_tokens(pending[:size]) > self._max_batch_tokens:
                size -= 1
            if size and self._is_open:
                self._run_batch(pending[:size])
            pending = [generation for generation in pending if not generation.finished.done()]

    def _run_batch(self, batch: list[Generation]) -> None:
        try:
            self._generate(batch)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and len(batch) > 1:
                self._max_batch_tokens = _count_padded_tokens(batch) // 2  # they go on from where they are
            else:
                for generation in batch:
                    generation.fail(error)

    def _generate(self, batch: list[Generation]) -> None:
        device, rows = self._model.device, [generation.prompt + generation.tokens for generation in batch]
        width = max(map(len, rows))
        temperatures = torch.tensor(
            [[generation.temperature or GREEDY_TEMPERATURE] for generation in batch], device=device
        )

        def deliver_tokens(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            """Return which rows are finished. A reply reaches its agent at once, while longer ones continue."""
            for generation, token in zip(batch, tokens[:, -1].tolist(), strict=True):
                generation.append(token)
            return torch.tensor([item.finished.done() or not self._is_open for item in batch], device=device)

        self._model.generate(
            torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device),
            attention_mask=torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device),
            max_new_tokens=max(generation.max_tokens for generation in batch),
            logits_processor=[lambda _, scores: scores / temperatures],
            stopping_criteria=[deliver_tokens],
            **{"do_sample": True, "top_k": 0} if any(generation.temperature for generation in batch) else {},
        )


def _count_padded_tokens(batch: list[Generation]) -> int:
    return len(batch) * (max(len(item.prompt) for item in batch) + max(item.max_tokens for item in batch))
