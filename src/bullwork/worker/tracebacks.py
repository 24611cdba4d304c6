"""Gives the same text as `traceback.format_exception`, but caches the frames for the next job that fails there.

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
_MOST_CACHED = 256

#: The part of a traceback that comes before the message. The key is the exception's class and its frames' positions.
_prefixes: dict[tuple[object, ...], str] = {}


def format_traceback(exception: BaseException, frames: TracebackType | None) -> str:
    text = None
    # An exception's own methods, such as `__getattr__`, can raise anything. Python's formatter copes with that.
    with suppress(BaseException):
        text = _from_cache(exception, frames)
    return text or "".join(traceback.format_exception(type(exception), exception, frames))


def _from_cache(error: BaseException, frames: TracebackType | None) -> str | None:
    """Returns None if the chain of errors has anything unusual in it, such as a cycle."""
    later = ""
    for _ in range(_LONGEST_CHAIN):
        if isinstance(error, _SPECIAL) or hasattr(error, "__notes__") or not error:
            return None
        message = str(error)
        if (prefix := _prefix(error, frames, message)) is None:
            return None
        text = f"{prefix}{message}\n{later}"
        if error.__cause__ is not None:
            error, later = error.__cause__, _AFTER_CAUSE + text
        elif error.__context__ is not None and not error.__suppress_context__:
            error, later = error.__context__, _AFTER_CONTEXT + text
        else:
            return text
        frames = error.__traceback__
    return None


def _prefix(error: BaseException, frames: TracebackType | None, message: str) -> str | None:
    places: list[object] = [type(error), not message]
    entry = frames
    while entry is not None:
        # The same code in two files compares equal, so the key needs the file's name too.
        code = entry.tb_frame.f_code
        places += code, code.co_filename, entry.tb_lasti, entry.tb_lineno
        entry = entry.tb_next
    if (prefix := _prefixes.get(key := tuple(places))) is None:
        whole = "".join(traceback.format_exception(type(error), error, frames, chain=False))
        # Check the class's name too. Otherwise a part of one job's message could be cached, and appear in the
        # tracebacks of other jobs.
        name, ending = type(error).__qualname__, f"{message}\n"
        if not whole.endswith(f"{name}: {ending}" if message else f"{name}\n"):
            return None
        if len(_prefixes) >= _MOST_CACHED:
            _prefixes.clear()
        prefix = _prefixes[key] = whole.removesuffix(ending)
    return prefix
