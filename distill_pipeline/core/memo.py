"""A cache for arguments that are not hashable."""

import threading
from collections.abc import Callable
from functools import wraps

from cachetools import FIFOCache, cached


def cache_last_call[Value, Result](function: Callable[[Value], Result]) -> Callable[[Value], Result]:
    """Cache the result by the identity of the argument, which must not be modified. Runs share one list of tools."""

    @cached(FIFOCache(1), key=id, lock=threading.Lock())
    def compute(value: Value) -> tuple[Value, Result]:
        return value, function(value)  # the reference to `value` keeps its id() from being reused

    return wraps(function)(lambda value: compute(value)[1])
