"""The interface between the local provider and its engines."""

import asyncio
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from distill_pipeline.models.errors import ProviderError


@dataclass(eq=False)
class Generation:
    prompt: list[int]
    temperature: float  # 0 is greedy
    max_tokens: int
    has_ended: Callable[[list[int]], bool]  # given the tokens generated so far
    tokens: list[int] = field(default_factory=list)
    finished: Future[None] = field(default_factory=Future)

    def append(self, token: int) -> None:
        if self.finished.done():
            return
        self.tokens.append(token)
        if len(self.tokens) >= self.max_tokens or self.has_ended(self.tokens):
            self.finished.set_result(None)

    def fail(self, error: Exception) -> None:
        if not self.finished.done():
            self.finished.set_exception(ProviderError(f"{type(error).__name__}: {error}"))


class Engine(ABC):
    """Generates for `model` in a thread of its own."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._queue: queue.SimpleQueue[Generation | None] = queue.SimpleQueue()
        self._is_open = True
        self._thread = threading.Thread(target=torch.inference_mode()(self._serve), daemon=True)
        self._thread.start()

    async def run(self, generation: Generation) -> None:
        """Append tokens to `generation` until it is finished."""
        self._queue.put(generation)
        await asyncio.wrap_future(generation.finished)

    def close(self) -> None:
        self._is_open = False
        self._queue.put(None)
        self._thread.join()

    def _dequeue(self) -> Generation | None:
        """Wait for the next generation. Return None if it was cancelled, or if the engine closes."""
        generation = self._queue.get()
        return generation if generation and generation.finished.set_running_or_notify_cancel() else None

    @abstractmethod
    def _serve(self) -> None:
        """Run the queued generations until the engine closes."""
