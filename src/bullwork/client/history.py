"""A job's history as seen from outside the job: reading and describing it, sending a signal, and ending a wait."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import Any

import msgspec

from bullwork.brokers.contracts import MAX_BATCH_BYTES, Append, Jobs, Refusal
from bullwork.client.info import result_value
from bullwork.client.runtime import Runtime
from bullwork.errors import BullworkError, DurableError, JobFinished
from bullwork.model import signals
from bullwork.model.failure import Failure
from bullwork.model.history import (
    FORMAT_VERSION,
    MAX_ENTRIES,
    SIGNAL,
    SLEEP,
    Call,
    Entry,
    Event,
    History,
    Identity,
    Kind,
    encode,
    wait_name,
    waiting_for,
)
from bullwork.model.message import ErrorInfo, Record
from bullwork.model.plain import as_datetime, plain
from bullwork.serialization import codec

_TIMED_OUT = ErrorInfo("SignalTimeout", "no signal came in time")
_FAILURE = msgspec.json.Decoder(Failure)
_WAITS = {SLEEP: Kind.SLEEP, SIGNAL: Kind.RECEIVE}


class HistoryEntry(msgspec.Struct, frozen=True, kw_only=True):
    """One item of `job.history()`: a step, a sleep, a wait for a signal, a signal, a child or an enqueue."""

    #: `step`, `sleep`, `receive`, `signal`, `child` or `enqueue`.
    kind: str
    #: The name of the step, signal or task.
    name: str
    #: The step's key or the signal's id, if it was given one.
    key: str | None = None
    #: `waiting`, `success` or `failure`.
    state: str
    #: The result, or the signal's value. It has its declared type if this process knows that type, and is otherwise
    #: plain JSON values. For an enqueue, it is the ids of the jobs.
    value: Any = None
    #: Why it failed. For a step that is waiting to be tried again, this is the error of its latest attempt.
    error: ErrorInfo | None = None
    #: How often a step has run.
    attempts: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None
    #: When a wait ends at the latest.
    until: datetime | None = None
    #: The id of the child job or workflow.
    child_id: str | None = None


async def read_stored(jobs: Jobs, queue: str, wanted: Sequence[tuple[str, int]]) -> list[list[bytes]]:
    """Like `Jobs.histories`, but keeps reading until it has reached the end of each history."""
    found = more = await jobs.histories(queue, wanted)
    while sum([len(value) for values in more for value in values]) >= MAX_BATCH_BYTES:
        rest = [(id, start + len(values)) for (id, start), values in zip(wanted, found, strict=True)]
        more = await jobs.histories(queue, rest)
        found = [values + further for values, further in zip(found, more, strict=True)]
    return found


async def read(app: Runtime, queue: str, ids: Sequence[str], *, is_lenient: bool = False) -> list[History]:
    """Raises DurableError for an entry that cannot be read. With `is_lenient`, that history ends there instead."""
    histories = [History() for _ in ids]
    stored = await read_stored(app.backend.need_jobs("A job's history"), queue, [(id, 0) for id in ids])
    for history, values in zip(histories, stored, strict=True):
        with suppress(DurableError) if is_lenient else nullcontext():
            history.extend(0, values)
    return histories


async def send_signal(app: Runtime, queue: str, job: str, name: str, value: bytes, id: str | None) -> bool:
    """Returns False if there is no such job. Raises JobFinished, or DurableError if the job's history is full."""
    # A signal with no id gets a random number, which users never see. It makes this call safe to repeat after a lost
    # reply.
    identity = Identity(Kind.SIGNAL, name, int.from_bytes(os.urandom(7)) if id is None else id)
    entry = Entry(FORMAT_VERSION, identity, Event.BEGAN, await app.backend.broker.clock.now(), value=value)
    # It ends the wait for a signal of any name, since a deploy may have changed which one the handler wants.
    append = Append(job, identity.entry_key(0), encode(entry), wakes=wait_name(SIGNAL), limit=MAX_ENTRIES)
    [answer] = await app.backend.need_jobs("A signal").append(queue, [append])
    if answer == Refusal.FINISHED:
        raise JobFinished(f"Job {job!r} has finished, so it cannot receive the signal {name!r}.")
    if answer == Refusal.FULL:
        raise DurableError(f"Job {job!r} cannot take the signal {name!r}: its history has {MAX_ENTRIES:,} entries.")
    return answer != Refusal.MISSING


async def timed_waits(app: Runtime, record: Record) -> list[Call]:
    """The calls for which the job is waiting until some time, soonest first.

    The handler itself has one wait at a time, but any number of steps may be backing off beside it.
    """
    if (waiting := waiting_for(record)) is None or waiting.until is None:
        return []
    [history] = await read(app, record.message.queue, [record.message.id])
    now = await app.backend.broker.clock.now()
    waits = [
        (call, call.wait) for call in history.calls.values() if call.wait and not (call.outcome or call.is_time_up(now))
    ]
    own = [(call, wait) for call, wait in waits if wait.identity[:2] == (_WAITS.get(waiting.kind), waiting.name)][-1:]
    backoffs = [(call, wait) for call, wait in waits if wait.event is Event.BACKED_OFF]
    return [call for call, wait in sorted((*own, *backoffs), key=lambda each: each[1].until or 0) if wait.until]


async def end_wait(app: Runtime, record: Record, call: Call | None = None) -> bool:
    """Ends one of a job's `timed_waits` as if its time had come, by default the first. Returns False if it has none."""
    message, waiting = record.message, waiting_for(record)
    if waiting is None or waiting.until is None:
        return False
    jobs, call = app.backend.need_jobs("Ending a wait"), call or next(iter(await timed_waits(app, record)), None)
    if call is None or (wait := call.wait) is None:
        return bool(await jobs.run_now(message.queue, [message.id]))
    entry = Entry(FORMAT_VERSION, wait.identity, Event.TIME_UP, await app.backend.broker.clock.now(), until=wait.until)
    # The key is made unique by a count and not by the time, which a test may have frozen.
    key = wait.identity.entry_key(f"ended {call.entries}")
    return (await jobs.append(message.queue, [Append(message.id, key, encode(entry), wakes=message.wait or "")]))[0] > 0


def describe(app: Runtime, history: History, now: float) -> list[HistoryEntry]:
    """The history as users see it, oldest entry first."""
    entries = [*_calls(app, history, now), *_signals(history)]
    return [entry for _, entry in sorted(entries, key=lambda each: each[0])]


def _calls(app: Runtime, history: History, now: float) -> Iterator[tuple[float, HistoryEntry]]:
    timeouts: dict[str, int] = {}
    for identity, call in history.calls.items():
        kind, name, key = identity
        ending = call.outcome or call.escaped
        error = (ending or call.wait or call.first).error
        finished_at, value = ending.at if ending else None, None
        if kind is Kind.RECEIVE and isinstance(key, int):
            if signal := history.signal_for(identity, key - 1 - timeouts.get(name, 0)):
                finished_at, value = signal.at, _typed(partial(signals.decode_by_name, name), signal.value)
            elif call.time_up_at is not None or call.escaped:
                finished_at, error, timeouts[name] = call.last.at, _TIMED_OUT, timeouts.get(name, 0) + 1
        elif kind is Kind.SLEEP and call.is_time_up(now):
            finished_at = call.first.until if call.time_up_at is None else call.last.at
        elif ending is not None and error is None:
            value = _value(app, identity, ending.value)
        started_at = call.first.started_at or call.first.at
        yield started_at, HistoryEntry(
            kind=kind.value,
            name=name,
            key=key if isinstance(key, str) else None,
            state="waiting" if finished_at is None else "failure" if error else "success",
            value=value,
            error=error,
            attempts=call.attempts if kind is Kind.STEP else 0,
            started_at=as_datetime(started_at),
            finished_at=as_datetime(finished_at),
            until=_until(call),
            child_id=call.child,
        )  # fmt: skip


def _signals(history: History) -> Iterator[tuple[float, HistoryEntry]]:
    for name, sent in history.signals.items():
        for _, signal in sent:
            key, at = signal.identity.key, as_datetime(signal.at)
            yield signal.at, HistoryEntry(
                kind=Kind.SIGNAL.value,
                name=name,
                key=key if isinstance(key, str) else None,
                state="success",
                value=_typed(partial(signals.decode_by_name, name), signal.value),
                started_at=at,
                finished_at=at,
            )  # fmt: skip


def _until(call: Call) -> datetime | None:
    is_over = call.outcome is not None and call.first.identity.kind is Kind.STEP
    return None if call.wait is None or is_over else as_datetime(call.wait.until)


def _value(app: Runtime, identity: Identity, stored: bytes) -> Any:
    if identity.kind is Kind.CHILD:
        with suppress(BullworkError):
            return child_result(app, stored)
        return child_result(None, stored)
    step = app.steps.get(identity.name) if identity.kind is Kind.STEP else None
    return plain(stored) if step is None else _typed(step.parameters.decode_result, stored)


def _typed(decode: Callable[[bytes], Any], stored: bytes) -> Any:
    try:
        return decode(stored)
    except BullworkError:
        return plain(stored)


def child_result(app: Runtime | None, stored: bytes) -> Any:
    """Decodes a child's stored result. Without `app`, it gives plain JSON values.

    A job's value is stored as `{task name: value}`, a `Failure` under an empty name, and a group's results as a list.
    """

    def decode(part: list[Any] | dict[str, bytes]) -> Any:
        if isinstance(part, list):
            return list(map(decode, part))
        [(name, value)] = part.items()
        if app is None:
            return plain(value)
        return result_value(app, name, value) if name else codec.decode(value, _FAILURE)

    return decode(msgspec.msgpack.decode(stored))
