"""Join a client's retry to the call that it already started, so that the call is paid for once."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiohttp import web
from cachetools import TTLCache

from distill_pipeline.core.records import INTERRUPTED
from distill_pipeline.models.exchange import EventBuffer, ModelResponse

# How many responses whose client disconnected are kept for its retry, and for how long.
MAX_UNDELIVERED_CALLS = 1024
UNDELIVERED_CALL_SECONDS = 900

CallKey = tuple[object, ...]  # equal for a request and its retry


@dataclass(eq=False)
class PendingCall:
    """It runs in a task of its own, so it is completed and recorded even if every client disconnects."""

    task: asyncio.Task[ModelResponse]
    events: EventBuffer | None
    clients: list[web.BaseRequest] = field(default_factory=list)

    @property
    def is_abandoned(self) -> bool:
        return all(client.transport is None or client.transport.is_closing() for client in self.clients)


class CallTable:
    def __init__(self) -> None:
        self._in_flight: dict[CallKey, dict[PendingCall, None]] = {}
        self._undelivered: TTLCache[CallKey, PendingCall] = TTLCache(MAX_UNDELIVERED_CALLS, UNDELIVERED_CALL_SECONDS)

    def find_original(self, key: CallKey, is_marked_retry: bool) -> PendingCall | None:
        """Return the call that a request with this `key` retries, or None.

        Equal requests whose clients all still wait are samples, and each gets its own reply.
        """
        calls = self._in_flight.get(key, {})
        if abandoned := next((call for call in calls if call.is_abandoned), None):
            return abandoned
        return self._undelivered.pop(key, None) or (next(iter(calls), None) if is_marked_retry else None)

    def start(self, key: CallKey, call: Coroutine[Any, Any, ModelResponse], events: EventBuffer | None) -> PendingCall:
        pending = PendingCall(asyncio.create_task(call), events)
        self._in_flight.setdefault(key, {})[pending] = None
        pending.task.add_done_callback(partial(self._finish, key, pending))
        return pending

    def get_tasks(self) -> list[asyncio.Task[ModelResponse]]:
        return [call.task for calls in self._in_flight.values() for call in calls]

    def _finish(self, key: CallKey, call: PendingCall, task: asyncio.Task[ModelResponse]) -> None:
        del self._in_flight[key][call]
        if not self._in_flight[key]:
            del self._in_flight[key]
        has_reply = not (task.cancelled() or task.exception() or task.result().finish_reason == INTERRUPTED)
        if has_reply and call.is_abandoned:
            call.clients.clear()
            self._undelivered[key] = call
        if call.events:
            call.events.notify()
