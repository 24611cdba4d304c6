"""Rows as messages and records."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from bullwork.model.message import ErrorInfo, FailedAttempt, Message, Options, Reason, Record, State
from bullwork.support.stored import readable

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


_read_ending = msgspec.json.Decoder(Ending).decode
_read_history = msgspec.json.Decoder(tuple[FailedAttempt, ...]).decode


@functools.lru_cache(maxsize=256)
def read_options(stored: bytes) -> Options:
    try:
        return msgspec.json.decode(stored, type=Options)
    except (ValueError, TypeError, RecursionError) as error:
        return Options(fault=f"its stored options cannot be read: {error}")


def stored_history(message: Message) -> bytes | None:
    return msgspec.json.encode(message.history) if message.history else None


def error_text(stored_ending: bytes | None, history: bytes | None) -> str:
    """A job's final error, or else that of its latest attempt."""
    if stored_ending:
        ending = readable(_read_ending, stored_ending)
        return str(ending.error or "") if ending else ""
    attempts = readable(_read_history, history)
    return str(attempts[-1].error) if attempts else ""


def to_message(queue: str, row: Sequence[Any]) -> Message:
    """Never raises. A row may have been edited by hand, and one damaged row must not stall its queue."""
    try:
        cells = msgspec.convert(row, _Cells, builtin_types=(bytes,))
        history = _read_history(cells.history) if cells.history else ()
    except (ValueError, RecursionError) as error:
        options = msgspec.structs.replace(read_options(row[4]), fault=f"its row cannot be read: {error}")
        return Message(row[0], str(row[1]), queue, row[2], 0.0, options, str(row[5]))
    return Message(
        row[0], row[1], queue, row[2], row[3], read_options(row[4]), row[5], row[6], row[7], row[8], row[9],
        history, row[11] == 1, wait=row[12],
    )  # fmt: skip


def to_record(queue: str, row: Sequence[Any]) -> Record:
    """The row has a message's columns, and then those named below. A finished job's `position` is when it ended."""
    stored_state, value, stored_ending, progress, started_at, position, *_ = row[len(_Cells.__struct_fields__) :]
    ending = readable(_read_ending, stored_ending) or Ending()
    state = State(stored_state)
    return Record(
        to_message(queue, row), state, value, ending.error, ending.reason, ending.dead_letter, progress, started_at,
        position if state.is_final else None,
    )  # fmt: skip
