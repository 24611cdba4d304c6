"""Notices that the web server which hosts the dashboard has been told to stop.

An ASGI server waits for its open responses before it tells the application anything, so an endless response has no
other way to learn of it. The server's own signal handlers still run.
"""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

# For how many seconds a signal counts. This is long enough for a server to close its sockets. It is not for ever, since
# the process may carry on after a signal.
_COUNTS_FOR = 3.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Chained:
    """A signal handler that notes the time, and then calls the handler that it replaced."""

    signalled_at = -math.inf
    watchers = 0

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _Chained.signalled_at = time.monotonic()
        self.handler(number, frame)


def came_since(moment: float) -> bool:
    """Whether a signal came after this moment on the monotonic clock, or just before it. From any thread."""
    return _Chained.signalled_at > moment - _COUNTS_FOR


@contextmanager
def watching() -> Iterator[None]:
    """Notes stop signals inside this block. It does nothing outside the main thread, where no handler can be set."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    for number in _SIGNALS:
        if callable(handler := signal.getsignal(number)) and not isinstance(handler, _Chained):
            signal.signal(number, _Chained(handler))
    _Chained.watchers += 1
    try:
        yield
    finally:
        _Chained.watchers -= 1
        # An abandoned generator can be closed by any thread.
        if not _Chained.watchers and threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if isinstance(chained := signal.getsignal(number), _Chained):
                    signal.signal(number, chained.handler)
