"""The text of `traceback.format_exception`, without working out the same frames again for each job that fails.

Formatting a frame reads and parses its source, which costs more than several plain jobs do.
"""

from __future__ import annotations

import traceback
from contextlib import suppress
from types import TracebackType

# Python's text for these depends on more than their class and their `str`.
_SPECIAL = (BaseExceptionGroup, SyntaxError, NameError, AttributeError, ImportError)
_AFTER_CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
_AFTER_CONTEXT = "\nDuring handling of the above exception, another exception occurred:\n\n"
_LONGEST_CHAIN = 20
_MOST_KEPT = 256

#: All of an exception's text that comes before its message, by its class and the places that it passed through.
_openings: dict[tuple[object, ...], str] = {}


def format_traceback(exception: BaseException, frames: TracebackType | None) -> str:
    text = None
    # An exception's own methods, such as `__getattr__`, can raise anything, and Python has its ways with that.
    with suppress(BaseException):
        text = _from_openings(exception, frames)
    return text or "".join(traceback.format_exception(type(exception), exception, frames))


def _from_openings(error: BaseException, frames: TracebackType | None) -> str | None:
    """None if the chain of errors has anything unusual in it, such as a circle."""
    later = ""
    for _ in range(_LONGEST_CHAIN):
        if isinstance(error, _SPECIAL) or hasattr(error, "__notes__") or not error:
            return None
        message = str(error)
        if (opening := _opening(error, frames, message)) is None:
            return None
        text = f"{opening}{message}\n{later}"
        if error.__cause__ is not None:
            error, later = error.__cause__, _AFTER_CAUSE + text
        elif error.__context__ is not None and not error.__suppress_context__:
            error, later = error.__context__, _AFTER_CONTEXT + text
        else:
            return text
        frames = error.__traceback__
    return None


def _opening(error: BaseException, frames: TracebackType | None, message: str) -> str | None:
    places: list[object] = [type(error), not message]
    entry = frames
    while entry is not None:
        # Equal code from two files compares equal.
        code = entry.tb_frame.f_code
        places += code, code.co_filename, entry.tb_lasti, entry.tb_lineno
        entry = entry.tb_next
    if (opening := _openings.get(key := tuple(places))) is None:
        whole = "".join(traceback.format_exception(type(error), error, frames, chain=False))
        # With the name, or a part of one job's message could be kept, and show up in the tracebacks of others.
        name, ending = type(error).__qualname__, f"{message}\n"
        if not whole.endswith(f"{name}: {ending}" if message else f"{name}\n"):
            return None
        if len(_openings) >= _MOST_KEPT:
            _openings.clear()
        opening = _openings[key] = whole.removesuffix(ending)
    return opening
