"""The entries of a job's history as they are stored, and the state that follows from them.

Each entry is an event in the life of one *call*, which is a step, a wait or an enqueue. What a handler gets from a call
depends only on the entries and their order. So every run of the job gets the same, whichever process wrote them.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import msgspec

from bullwork.errors import DurableError
from bullwork.model.message import ErrorInfo, Record, State
from bullwork.model.plain import as_datetime
from bullwork.model.transitions import FOREVER

FORMAT_VERSION = 1
MAX_ENTRIES = 10_000
#: The kinds of wait.
SLEEP, BACKOFF, SIGNAL, CHILD = "sleep", "backoff", "signal", "child"


class Kind(enum.StrEnum):
    STEP = "step"
    SLEEP = "sleep"
    RECEIVE = "receive"
    SIGNAL = "signal"
    CHILD = "child"
    ENQUEUE = "enqueue"


class Event(enum.IntEnum):
    #: A wait began, or a signal was sent.
    BEGAN = 0
    SUCCEEDED = 1
    FAILED = 2
    #: A step's attempt failed, and another follows at `until`.
    BACKED_OFF = 3
    #: The wait that was to last `until` is over. For a `receive`, this is its timeout.
    TIME_UP = 4
    #: The call's error was not caught and ended the handler, so the job's next attempt makes the call afresh.
    ESCAPED = 5
    #: The call was made while an error was on its way out of the handler, so a later attempt may take another path.
    ABANDONED = 6


# Short names for the members that every step uses, since looking one up on its enum costs as much as a call.
STEP, SUCCEEDED, _SIGNAL = Kind.STEP, Event.SUCCEEDED, Kind.SIGNAL


class Identity(NamedTuple):
    """Names one call, in the same way in every run of the job."""

    kind: Kind
    name: str
    #: Which call of this name it is in a run, from 1, or the key that it was given.
    key: int | str

    def __str__(self) -> str:
        which = f"call {self.key}" if isinstance(self.key, int) else f"key {self.key!r}"
        return f"{self.kind} {self.name} ({which})" if self.name else f"{self.kind} ({which})"

    def entry_key(self, suffix: object) -> str:
        """The key of one of this call's entries. Tabs can separate its parts, as no name has a control character."""
        kind, name, key = self
        return f"{kind}\t{name}\t{'#' if isinstance(key, int) else '='}{key}\t{suffix}"


class Entry(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    format: int
    identity: Identity
    event: Event
    at: float
    #: A checksum of the call's arguments.
    digest: int = 0
    #: A result or a signal's value. For a child, it is the queue when the child begins, and the job's id when it fails.
    value: bytes = b""
    #: When a step's attempt began. For a child's failure, it is when the wait for that child began.
    started_at: float | None = None
    until: float | None = None
    error: ErrorInfo | None = None
    #: The id of the child job or workflow.
    child: str | None = None


encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Entry).decode


def decode(stored: bytes) -> Entry:
    try:
        if (entry := _decode(stored)).format <= FORMAT_VERSION:
            return entry
    except msgspec.DecodeError:
        pass
    raise DurableError("The job's history is damaged, or is from a newer bullwork. Upgrade, then replay the job.")


class Call:
    """The state of one call, built up from its entries. The defaults are on the class, so a usual step sets few."""

    #: The success or failure that the handler gets. The first one counts, unless it escapes from the handler.
    outcome: Entry | None = None
    success: Entry | None = None
    #: The entry that began the latest wait.
    wait: Entry | None = None
    #: The position in the history at which that wait's time was up.
    time_up_at: int | None = None
    #: Failed attempts since the call was last made afresh.
    failures = 0
    attempts = 0
    #: The failure that has ended the handler, until the call is made afresh.
    escaped: Entry | None = None
    #: Like `wait`, but it is kept after an escape, since it has the child's id.
    began: Entry | None = None
    is_abandoned = False
    entries = 0

    def __init__(self, first: Entry) -> None:
        self.first = self.last = first

    @property
    def child(self) -> str | None:
        return None if self.began is None else self.began.child

    @property
    def until(self) -> float | None:
        return None if self.wait is None else self.wait.until

    def apply(self, entry: Entry, place: int) -> None:
        self.entries += 1
        self.attempts += entry.started_at is not None
        before, self.last, event = self.last, entry, entry.event
        if event is SUCCEEDED:
            # Another process reports a child's ending, and its report on an earlier child may come late.
            if entry.child is None or entry.child == self.child:
                self.success, self.outcome, self.escaped = entry, self.outcome or entry, None
        elif event is Event.FAILED:
            is_current = entry.child is None or (self.wait is not None and self.wait.at == entry.started_at)
            if self.outcome is None and is_current:
                self.outcome, self.failures, self.escaped = entry, self.failures + 1, None
        elif event is Event.TIME_UP:
            if self.wait is not None and self.wait.until == entry.until and self.time_up_at is None:
                self.time_up_at = place
        elif event is Event.ESCAPED:
            self.outcome, self.escaped = self.success, None if self.success else self.outcome or entry
            self.wait, self.time_up_at, self.failures = None, None, 0
        elif event is Event.ABANDONED:
            self.is_abandoned, self.last = True, before
        else:
            self.wait, self.began, self.time_up_at, self.escaped = entry, entry, None, None
            self.failures += event is Event.BACKED_OFF

    def is_time_up(self, now: float) -> bool:
        return self.time_up_at is not None or (self.until is not None and self.until <= now)

    def accepts(self, place: int, signal: Entry) -> bool:
        """For a `receive`: whether this signal came before the timeout."""
        if self.time_up_at is not None and place > self.time_up_at:
            return False
        return self.until is None or signal.at <= self.until


class History:
    """The first `length` entries of a job's history."""

    def __init__(self) -> None:
        self.length = 0
        self.calls: dict[Identity, Call] = {}
        #: By name and in order: each signal's place, and the signal.
        self.signals: dict[str, list[tuple[int, Entry]]] = {}

    def extend(self, start: int, stored: Sequence[bytes]) -> None:
        """Adds the entries from position `start` on, and skips those that it has already."""
        for value in stored[self.length - start :]:
            self.add(decode(value))

    def add(self, entry: Entry) -> None:
        identity = entry.identity
        if identity.kind is _SIGNAL:
            self.signals.setdefault(identity.name, []).append((self.length, entry))
        elif (call := self.calls.get(identity)) is not None:
            call.apply(entry, self.length)
        elif entry.child is None or entry.event is Event.BEGAN:
            call = self.calls[identity] = Call(entry)
            call.apply(entry, self.length)
        self.length += 1

    def signal_for(self, receive: Identity, received: int) -> Entry | None:
        """The signal that a `receive` gets, if earlier calls have already taken `received` signals of that name."""
        signals = self.signals.get(receive.name, ())
        if len(signals) <= received:
            return None
        call, (place, signal) = self.calls.get(receive), signals[received]
        return signal if call is None or call.accepts(place, signal) else None


class WaitingFor(msgspec.Struct, frozen=True):
    """What a durable job is waiting for, as `JobInfo.waiting_for` shows it."""

    #: `sleep`, `backoff`, `signal` or `child`.
    kind: str
    #: The step's or signal's name, or the id of the child job or workflow. A sleep has none.
    name: str = ""
    #: When the wait ends at the latest.
    until: datetime | None = None


def wait_name(kind: str, name: str = "") -> str:
    """The text that `Message.wait` holds for this wait."""
    return f"{kind}:{name}"


def waits_for_child(wait: str | None) -> bool:
    return wait is not None and wait.startswith(wait_name(CHILD))


def waiting_for(record: Record) -> WaitingFor | None:
    message = record.message
    if record.state is not State.SCHEDULED or not message.wait:
        return None
    kind, _, name = message.wait.partition(":")
    is_endless = message.eta is None or message.eta >= message.enqueued_at + FOREVER - 1
    return WaitingFor(kind, name, None if is_endless else as_datetime(message.eta))
