"""The gateway's HTTP address for one attempt. It is served by a thread of the attempt's worker."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distill_pipeline.models.apis.base import Body
from distill_pipeline.models.errors import GatewayStoppedError, InvalidRequestError, ProviderError
from distill_pipeline.models.exchange import EventBuffer, ModelRequest, ModelResponse
from distill_pipeline.models.server.http_server import GatewayServer

MAX_PARALLEL_CALLS = 32


class AttemptEndpoint:
    """A `GatewayClient` that passes each request to `complete`. The worker never holds a teacher's key."""

    def __init__(self, model_id: str, complete: Callable[[ModelRequest], ModelResponse]) -> None:
        self.model_ids = [model_id]
        self.api_key = f"dp-{secrets.token_hex(16)}"
        self.call_count = 0  # in the current turn, with the calls in flight
        self.interruption: BaseException | None = None  # why the attempt gets no more calls
        self.on_interruption: Callable[[], None] = lambda: None
        self._complete = complete
        self._executor = ThreadPoolExecutor(MAX_PARALLEL_CALLS)
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        self._server = GatewayServer(remove_keys=str)
        self._server.clients[self.api_key] = self
        self._run(self._server.start())
        self.url = self._server.url

    async def complete(self, run_id: str, request: ModelRequest, events: EventBuffer | None) -> ModelResponse:
        """Relay no `events`: nobody watches a batch, and only a whole reply can be retried."""
        self.call_count += 1
        return await self._loop.run_in_executor(self._executor, self._complete_or_interrupt, request)

    def post_outcome(self, run_id: str, body: Body) -> None:
        raise InvalidRequestError("The outcome of an attempt comes from its grader.", 403)

    def finish_turn(self) -> None:
        """Wait until the calls in flight are recorded, and raise the exception that ended the attempt, if any."""
        self._run(self._server.wait_for_calls())
        self.call_count = 0
        if self.interruption:
            raise self.interruption

    def close(self) -> None:
        """Invalidate the key and the address."""
        if self._thread.is_alive():
            has_calls = self._server.has_calls  # only if the worker is being terminated
            self._run(self._server.close())
            self._executor.shutdown(wait=not has_calls)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def _serve(self) -> None:
        with self._runner:
            self._loop.run_forever()

    def _complete_or_interrupt(self, request: ModelRequest) -> ModelResponse:
        try:
            if not self.interruption:
                return self._complete(request)
        except InvalidRequestError, ProviderError:  # about this request only: the agent may send a better one
            raise
        except BaseException as error:
            self.interruption = self.interruption or error
            self.on_interruption()
        raise GatewayStoppedError(f"The attempt has ended. {self.interruption}")

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
