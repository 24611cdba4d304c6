"""The operating system's own threads, locks and sleep, whether or not gevent has replaced Python's.

gevent may patch before bullwork is imported, after it, or in a forked child, so each call looks afresh.
It is never imported here unless the program has imported it.
"""

from __future__ import annotations

import _thread
import sys
import threading
import time
from collections.abc import Callable
from typing import Any


def gevent() -> Any:
    """The package `gevent` if it has patched the standard library, and otherwise None."""
    monkey = sys.modules.get("gevent.monkey")
    # Another thread may be halfway through importing it.
    is_patched = getattr(monkey, "is_anything_patched", None)
    return sys.modules["gevent"] if is_patched and is_patched() else None


def _original(module: Any, name: str) -> Any:
    patcher = gevent()
    return patcher.monkey.get_original(module.__name__, name) if patcher else getattr(module, name)


def lock() -> _thread.LockType:
    """A real lock. Waiting for it stops all the greenlets of a thread, so its holder must not let another one run."""
    made: _thread.LockType = _original(_thread, "allocate_lock")()
    return made


def reentrant_lock() -> _thread.RLock:
    """As `lock`, for code that a signal handler may interrupt and then run again. gevent leaves this class alone."""
    return _thread.RLock()


def sleep(seconds: float) -> None:
    _original(time, "sleep")(seconds)


def start_thread(target: Callable[[], object], name: str) -> None:
    """Starts a real thread. The process does not wait for it to end."""
    if gevent():
        _original(_thread, "start_new_thread")(target, ())
    else:
        threading.Thread(target=target, name=name, daemon=True).start()
