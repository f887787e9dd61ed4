"""Memoization that the server's request threads can share."""

import threading
from collections.abc import Callable

from cachetools import LRUCache, cached


def cache_last_result[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Cache the result for the latest arguments. Concurrent calls with equal arguments compute it once.

    A function that reads a file takes the file's signature as an argument, so that a change invalidates the result.
    """
    return cached(LRUCache(maxsize=1), condition=threading.Condition())(function)
