"""Makes a process that a handler forks behave as it would in plain Python, without the worker's signal handlers."""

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
    """Like `signal.signal`, but a forked child gets back the handler that this one replaced."""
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
            # Otherwise the child's signals would be written to the event loop of its parent.
            signal.set_wakeup_fd(-1)
        for number, (ours, original) in _taken.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, original)
        _taken.clear()
    finally:
        _let_signals_in()


os.register_at_fork(before=_hold_signals, after_in_parent=_let_signals_in, after_in_child=_give_signals_back)


def end_forked_child(error: BaseException | None) -> NoReturn:
    """Exits a forked child that has left the handler which forked it, since it must not go on as a worker.

    `error` is what the handler raised, if anything, and decides the exit code.
    """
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
