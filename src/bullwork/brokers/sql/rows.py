"""Rows as messages and records."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from bullwork.model.message import ErrorInfo, FailedAttempt, Message, Options, Reason, Record, State

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Cells(msgspec.Struct, array_like=True, gc=False):
    """The columns that a row starts with."""

    id: str
    task: str
    data: bytes
    enqueued_at: float
    options: Any
    token: str
    eta: float | None
    retries: _Count
    redeliveries: _Count
    requeues: _Count
    history: bytes | None
    revoked: Any
    wait: str | None


class Ending(msgspec.Struct, omit_defaults=True):
    error: ErrorInfo | None = None
    reason: Reason | None = None
    dead_letter: str | None = None


@functools.lru_cache(maxsize=256)
def read_options(stored: bytes) -> Options:
    try:
        return msgspec.json.decode(stored, type=Options)
    except (ValueError, TypeError, RecursionError) as error:
        return Options(fault=f"its stored options cannot be read: {error}")


def stored_history(message: Message) -> bytes | None:
    return msgspec.json.encode(message.history) if message.history else None


def to_message(queue: str, row: Sequence[Any]) -> Message:
    """Never raises. A row may have been edited by hand, and one damaged row must not stall its queue."""
    try:
        cells = msgspec.convert(row, _Cells, builtin_types=(bytes,))
        history = msgspec.json.decode(cells.history, type=tuple[FailedAttempt, ...]) if cells.history else ()
    except (ValueError, RecursionError) as error:
        options = msgspec.structs.replace(read_options(row[4]), fault=f"its row cannot be read: {error}")
        return Message(row[0], str(row[1]), queue, row[2], 0.0, options, str(row[5]))
    return Message(
        row[0], row[1], queue, row[2], row[3], read_options(row[4]), row[5], row[6], row[7], row[8], row[9],
        history, row[11] == 1, wait=row[12],
    )  # fmt: skip


def to_record(queue: str, row: Sequence[Any]) -> Record:
    """The row has these columns after those of a message. `position` is when the job ended, if it has."""
    stored_state, value, stored_ending, progress, started_at, position, *_ = row[len(_Cells.__struct_fields__) :]
    try:
        ending = msgspec.json.decode(stored_ending, type=Ending) if stored_ending else Ending()
    except (ValueError, RecursionError):
        ending = Ending()
    state = State(stored_state)
    return Record(
        to_message(queue, row), state, value, ending.error, ending.reason, ending.dead_letter, progress, started_at,
        position if state.is_final else None,
    )  # fmt: skip
