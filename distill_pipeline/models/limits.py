"""How long a call may take, and how many may run."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiolimiter import AsyncLimiter


class AttemptTimeout:
    """The time an attempt has left. It runs while its code or its request does, not while it waits its turn."""

    def __init__(self, seconds_left: float) -> None:
        self.seconds_left = seconds_left
        self._running_count = 0  # parallel calls spend the time once
        self._updated_at = 0.0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._update(1)
        try:
            async with asyncio.timeout(self.seconds_left):
                yield
        finally:
            self._update(-1)

    def _update(self, change: int) -> None:
        now = time.monotonic()
        if self._running_count:
            self.seconds_left -= now - self._updated_at
        self._running_count, self._updated_at = self._running_count + change, now


class AdaptiveThrottle:
    """Limits the calls in flight. A 429 pauses all calls and halves the limit; each success lets it grow back."""

    def __init__(self, max_in_flight: int) -> None:
        self._max_in_flight = max_in_flight
        self._window = float(max_in_flight)
        self._in_flight = 0
        self._paused_until = 0.0
        self._changed = asyncio.Condition()

    async def __aenter__(self) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: self._in_flight < int(self._window))
            self._in_flight += 1
        try:
            while (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
        except asyncio.CancelledError:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        async with self._changed:
            self._in_flight -= 1
            self._changed.notify(2)

    def slow_down(self, seconds: float) -> None:
        if time.monotonic() >= self._paused_until:  # one burst of 429s halves it once
            self._window = max(1, self._window / 2)
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def speed_up(self) -> None:
        self._window = min(self._max_in_flight, self._window + 0.5)


class RateLimit:
    """One shard's share of a limit per minute."""

    def __init__(self, per_minute: float | None, shard_count: int) -> None:
        self._limiter = None
        if per_minute is not None:
            # A second's worth at a time: a bucket that holds a minute's worth lets twice the limit through at first.
            per_second = per_minute / shard_count / 60
            burst = max(1, per_second)
            self._limiter = AsyncLimiter(burst, burst / per_second)

    async def acquire(self, amount: float) -> None:
        while self._limiter and amount > 0:
            await self._limiter.acquire(min(amount, self._limiter.max_rate))
            amount -= self._limiter.max_rate
