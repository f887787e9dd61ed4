"""Observe the error flag of MCP results. The adapter that smolagents uses returns only their text."""

import functools
import sys
import threading
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any

_flags_by_thread: dict[int, list[bool]] = {}


@contextmanager
def observe_mcp_errors() -> Iterator[list[bool]]:
    """Yield a list that receives the error flag of each MCP tool call that this thread starts."""
    if module := sys.modules.get("mcp.client.session"):
        _patch_session_class(module.ClientSession)
    flags = _flags_by_thread[threading.get_ident()] = []
    try:
        yield flags
    finally:
        del _flags_by_thread[threading.get_ident()]


@functools.cache
def _patch_session_class(session_class: Any) -> None:
    call_tool = session_class.call_tool

    async def note_flag(call: Awaitable[Any], flags: list[bool]) -> Any:
        result = await call
        flags.append(any(getattr(result, name, False) for name in ("is_error", "isError")))  # mcp 2 and mcp 1
        return result

    @functools.wraps(call_tool)
    def observed_call_tool(*arguments: Any, **options: Any) -> Awaitable[Any]:
        # The coroutine is created in the tool's thread, and may be awaited in another.
        return note_flag(call_tool(*arguments, **options), _flags_by_thread.get(threading.get_ident(), []))

    session_class.call_tool = observed_call_tool
