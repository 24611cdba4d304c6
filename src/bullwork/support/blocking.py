"""Runs a coroutine for a sync caller, in the caller's own thread and with no event loop.

This is the part of `bridge` that needs no asyncio, so that declaring tasks does not have to import that.
"""

from __future__ import annotations

from collections.abc import Coroutine
from contextvars import ContextVar
from threading import get_ident
from typing import Any, TypeVar

T = TypeVar("T")

# Not a thread-local, which greenlets would share. Tasks and other threads may get a copy of a context, so the
# list names the thread that is in `run_blocking`, and is emptied when that call ends.
_blocking: ContextVar[list[int] | None] = ContextVar("bullwork_blocking", default=None)


def is_blocking() -> bool:
    """Whether the caller is under `run_blocking`, and must therefore block where it would otherwise suspend."""
    caller = _blocking.get()
    return caller is not None and get_ident() in caller


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs the coroutine to its end and returns its value. Raises RuntimeError if it suspends."""
    caller = [get_ident()]
    token = _blocking.set(caller)
    try:
        coroutine.send(None)
    except StopIteration as done:
        value: T = done.value
        return value
    finally:
        caller.clear()
        _blocking.reset(token)
    coroutine.close()
    raise RuntimeError(f"{coroutine!r} suspended in a sync call; it must go through on_some_loop()")
