"""Frees what an exception's traceback keeps alive."""

from __future__ import annotations

import gc

#: Hooks and signal receivers see a failed handler's local variables only while their backlog is shorter than this.
BACKLOG_WITH_LOCALS = 16


def clear_locals(*errors: BaseException | None) -> None:
    """Drops the variables of the calls that these errors, and those chained to them, have ended.

    A variable often refers to its own exception, as an awaited task does. Such a cycle would keep all of a
    handler's memory and files until the collector next ran. The tracebacks can still be printed afterwards.
    """
    pending, seen = list(errors), set()
    while pending:
        if (error := pending.pop()) is None or id(error) in seen:
            continue
        seen.add(id(error))
        pending += (error.__cause__, error.__context__)
        if isinstance(error, BaseExceptionGroup):
            pending += error.exceptions
        entry = error.__traceback__
        while entry is not None:
            frame, entry = entry.tb_frame, entry.tb_next
            # The collector tracks a frame only once its call has ended. `traceback.clear_frames` does not check that,
            # and before 3.13 it closes any suspended coroutine that the error has passed through.
            if gc.is_tracked(frame):
                frame.clear()
                frame.f_locals  # noqa: B018  Before 3.13 this empties the copy that an error reporter had made.
