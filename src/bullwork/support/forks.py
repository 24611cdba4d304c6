"""Gives a process that a handler forks what it would have in plain Python, and not what the worker set up."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any, NoReturn

#: By signal: the handler that bullwork installed, and the one that it replaced.
_taken: dict[int, tuple[Any, Any]] = {}
_forking = threading.local()


def take_signal(number: int, handler: Any) -> None:
    """Like `signal.signal`, for this process only."""
    replaced = signal.signal(number, handler)
    ours, original = _taken.get(number, (None, signal.SIG_DFL))
    _taken[number] = (handler, original if replaced in (ours, None) else replaced)


def _hold_signals() -> None:
    # Python forgets a signal that a new child catches before it has begun to run, such as a prompt terminate().
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _taken) if _taken else None


def _let_signals_in() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _give_signals_back() -> None:
    try:
        if _taken:
            # Or the child's signals would reach the event loop of its parent.
            signal.set_wakeup_fd(-1)
        for number, (ours, original) in _taken.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, original)
        _taken.clear()
    finally:
        _let_signals_in()


os.register_at_fork(before=_hold_signals, after_in_parent=_let_signals_in, after_in_child=_give_signals_back)


def end_forked_child(error: BaseException | None) -> NoReturn:
    """For a child that has left the handler that forked it, as by `sys.exit()`. It must not go on as a worker."""
    code = 0 if error is None else 1
    with suppress(Exception):
        if not isinstance(error, SystemExit):
            if error is not None:
                traceback.print_exception(error)
        elif isinstance(error.code, int | None):
            code = error.code or 0
        else:
            print(error.code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code & 0xFF)
