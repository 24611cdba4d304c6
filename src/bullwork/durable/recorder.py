"""One run's copy of its job's history: naming calls, storing entries, and deciding when the job is suspended."""

from __future__ import annotations

import asyncio
import hashlib
import math
import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple, NoReturn, TypeVar

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Append, Refusal
from bullwork.brokers.slicing import slices_by_size
from bullwork.client.history import read_stored
from bullwork.client.runtime import Runtime
from bullwork.errors import BrokerUnavailable, DurableError, TimeLimitExceeded, Unsupported
from bullwork.model.context import Current
from bullwork.model.history import (
    BACKOFF,
    FORMAT_VERSION,
    MAX_ENTRIES,
    STEP,
    Call,
    Entry,
    Event,
    History,
    Identity,
    Kind,
    encode,
)
from bullwork.model.journal import Suspended
from bullwork.model.retry import Retry
from bullwork.model.transitions import FOREVER
from bullwork.support import bridge, native
from bullwork.support.shared_calls import SharedCalls
from bullwork.worker.background import ERROR_PAUSE, RetryLoop
from bullwork.worker.executors.threads import ThreadInterrupted

T = TypeVar("T")
R = TypeVar("R")
E = TypeVar("E", bound=BaseException)

# How often a wait looks whether the steps that run beside it have ended. They may be on any thread or loop.
_LOOK_INTERVAL = 0.005


class HistoryStore:
    """Reads and appends to histories for all of an app's jobs, in shared batches."""

    def __init__(self, app: Runtime) -> None:
        self._app = app
        self.appends = self._shared(self._append)
        self.reads = self._shared(self._read)
        self.reaching = RetryLoop("reach the histories of jobs")

    def _shared(self, send: Callable[[str, Sequence[T]], Awaitable[Sequence[R]]]) -> SharedCalls[str, T, R]:
        # A coroutine never sends its own batch, so a finished step is stored even if its handler is then cancelled.
        return SharedCalls(
            send, MAX_BATCH, MAX_BATCH_BYTES, few_coroutines=0, few_threads=1, sends_abandoned=True, depth=self._depth
        )

    def _depth(self) -> int:
        return jobs.depth if (jobs := self._app.backend.jobs) else 1

    async def _append(self, queue: str, appends: Sequence[Append]) -> list[int]:
        jobs = self._app.backend.need_jobs("A step")
        return [each for some in slices_by_size(appends, _size) for each in await jobs.append(queue, some)]

    async def _read(self, queue: str, wanted: Sequence[tuple[str, int]]) -> list[list[bytes]]:
        # Histories use the store's clock, which a process of the pool has no other reason to measure.
        await self._app.backend.broker.clock.now()
        # Each of a job's concurrent steps asks for the same.
        each_once = list(dict.fromkeys(wanted))
        stored = await read_stored(self._app.backend.need_jobs("A step"), queue, each_once)
        found = dict(zip(each_once, stored, strict=True))
        return [found[each] for each in wanted]


def _size(append: Append) -> int:
    return len(append.value)


class _Pause(NamedTuple):
    wait: str
    until: float
    is_over: Callable[[], object]


class Recorder:
    """`history` is always a prefix of the stored history, in the same order. Any thread may call this class."""

    def __init__(self, app: Runtime, job: Current, store: HistoryStore) -> None:
        self.app, self.job = app, job
        self.clock = app.backend.broker.clock
        self.history = History()
        #: Once set, this is how the run ends, whatever the handler goes on to do. Every further call raises it.
        self.stop: BaseException | None = None
        self.is_loaded = False
        self._store = store
        self._lock = native.lock()
        self._counts: dict[tuple[Kind, str], int] = {}
        #: The calls in progress, other than waits. One that is backing off is also among the pauses.
        self._busy: set[Identity] = set()
        self._backing_off = 0
        self._pauses: list[_Pause] = []
        self._failures: list[Identity] = []
        self._cleanups: list[tuple[BaseException, Identity]] = []

    def fail(self, error: BaseException) -> NoReturn:
        self.stop = self.stop or error
        raise self.stop

    def check(self) -> None:
        if self.stop is not None:
            raise self.stop

    def next_of(self, kind: Kind, name: str) -> Identity:
        with self._lock:
            count = self._counts[kind, name] = self._counts.get((kind, name), 0) + 1
        return Identity(kind, name, count)

    def begin(self, kind: Kind, name: str, key: str | None = None) -> Identity:
        """Names a call during which the job must not be suspended. Call `end` when it is over."""
        if self.stop is not None:
            raise self.stop
        with self._lock:
            if key is None:
                count = self._counts[kind, name] = self._counts.get((kind, name), 0) + 1
            identity = Identity(kind, name, key or count)
            # Steps that overlap could come in another order in the next run, and get each other's values.
            if not self._busy or kind is not STEP or (kind, name, key or count - 1) not in self._busy:
                self._busy.add(identity)
                return identity
        fix = "Give each call a key of its own, as in step.using(key=item.id)(item)."
        self.fail(DurableError(f"Step {name} was called while another call of it was in progress. {fix}"))

    def end(self, identity: Identity) -> None:
        self._busy.discard(identity)

    def unique_id(self, identity: Identity, attempt: int = 0) -> str:
        """An id in the form that `new_id` gives, but the same in every run."""
        digest = hashlib.sha256(f"{self._seed}{identity.entry_key(attempt)}".encode(errors="replace")).hexdigest()
        return f"{int(self.job.message.enqueued_at * 1000):011x}{digest[:18]}"

    @cached_property
    def _seed(self) -> str:
        message = self.job.message
        return f"{self.app.namespace}\t{message.queue}\t{message.id}\t{int(message.enqueued_at * 1000)}\t"

    def find(self, called: Identity, digest: int = 0) -> tuple[Identity, Call | None]:
        """The identity that the call is stored under, and what it has there. The history must be loaded."""
        identity, number = called, 1
        while (call := self.history.calls.get(identity)) is not None:
            # Sleeps have no arguments to tell them apart, so an abandoned sleep never matches a later one.
            if call.first.digest == digest and not (call.is_abandoned and called.kind is Kind.SLEEP):
                break
            if not call.is_abandoned:
                self.fail_for_arguments(identity)
            identity = called._replace(key=f"{called.key} ({(number := number + 1)})")
        self.note_cleanup(identity)
        return identity, call

    def note_cleanup(self, identity: Identity) -> None:
        """A call in an `except` or `finally` block is abandoned if that block's error goes on to end the handler."""
        if (handled := sys.exception()) is not None:
            self._cleanups.append((handled, identity))

    def fail_for_arguments(self, identity: Identity) -> NoReturn:
        self.fail(
            DurableError(
                f"The {identity} has other arguments than when this job first made it, so what was stored then "
                "may be wrong for it. Get values that change, such as the time, from a step. A call that is "
                "new or changed needs a key that no other call has, as in step.using(key=...), or a new step."
            )
        )

    def check_may_start(self) -> None:
        """Call it before any work that the history does not have yet. It raises if the run must end instead."""
        job = self.job
        if self.stop is not None:
            raise self.stop
        # The job will go on in another worker, but the handler's `finally` blocks still run here. A step in one would
        # be stored, and then be skipped when the job really leaves that block.
        if job.is_given_up:
            self.fail(Suspended())
        # A revoke cannot cancel a `def` handler, so it stops here. A handler that is being cancelled may clean up.
        if job.revoked and job.definition.options.durable and sys.exception() is None:
            self.fail(Suspended())
        if self.history.length >= MAX_ENTRIES:
            fix = "Give each step more to do, or let the job enqueue another that carries on."
            self.fail(DurableError(f"The job's history has reached its limit of {MAX_ENTRIES:,} entries. {fix}"))

    async def load(self) -> None:
        """Reads the entries that this run does not have yet."""
        start = self.history.length
        try:
            stored = await self.retrying(partial(self._store.reads.call, self.job.queue, (self.job.id, start)))
            with self._lock:
                self.history.extend(start, stored)
        except (DurableError, Unsupported) as error:
            self.fail(DurableError(str(error)))
        self.is_loaded = True

    async def record(self, entry: Entry) -> Call:
        """Returns once the entry is stored."""
        history, message, identity = self.history, self.job.message, entry.identity
        count = call.entries if (call := history.calls.get(identity)) else 0
        append = Append(message.id, identity.entry_key(count), encode(entry), message.token)
        try:
            length = await self._store.appends.call(message.queue, append)
        except BrokerUnavailable:
            length = await self.retrying(partial(self._store.appends.call, message.queue, append))
        with self._lock:
            # After a lost reply this entry may have been loaded already, and the one new entry is then someone else's.
            if length == history.length + 1 and count == (call.entries if (call := history.calls.get(identity)) else 0):
                history.add(entry)
        if length > history.length:
            await self.load()
        if length >= 0 and (call := history.calls.get(identity)) is not None:
            return call
        if length == Refusal.MISSING and self.app.connection[0].startswith("memory:"):
            self.fail(DurableError('A job with executor="process" cannot reach a history in memory://. Use SQLite.'))
        # The job is another worker's now, or the store has lost it. Storing the outcome will tell which.
        self.fail(Suspended())

    async def retrying(self, action: Callable[[], Awaitable[T]]) -> T:
        """Retries through an outage, as the worker does for an outcome. Giving up would repeat finished work."""
        reaching = self._store.reaching
        while True:
            try:
                answer = await action()
            except BrokerUnavailable as error:
                reaching.failed(error)
            else:
                reaching.worked()
                return answer
            await bridge.sleep(ERROR_PAUSE)
            if self.job.revoked:
                self.fail(Suspended())

    async def pause(self, wait: str, until: float | None, is_over: Callable[[], object], *, is_step: bool) -> None:
        """Suspends the job once all its work in progress has ended or paused too. Returns if it `is_over` first."""
        own = _Pause(wait, math.inf if until is None else until, is_over)
        with self._lock:
            self._pauses.append(own)
            self._backing_off += is_step
        try:
            # Tasks that were started together with this one get their turn first.
            await bridge.sleep(0)
            while True:
                self.check()
                seen = self.history.length
                if is_over():
                    return
                # The pauses are checked after `seen` is read, so an entry that they miss resumes the job at once.
                pauses = self._pauses.copy()
                if not (self._is_working() or any(each.is_over() for each in pauses)) or _blocks_a_loop():
                    self.fail(self._suspension(pauses, seen))
                await bridge.sleep(min(_LOOK_INTERVAL * len(pauses), 1.0))
        finally:
            with self._lock:
                self._pauses.remove(own)
                self._backing_off -= is_step

    def _is_working(self) -> bool:
        return len(self._busy) > self._backing_off

    def _suspension(self, pauses: list[_Pause], seen: int) -> Suspended:
        # Only one wait can be woken by name, and a backoff needs no waking.
        first = min(pauses, key=lambda each: (bool(each.wait), each.wait.startswith(BACKOFF), each.until))
        delay = min(each.until for each in pauses) - self.clock.estimate()
        return Suspended(first.wait, min(max(delay, 0.001), FOREVER), seen)

    def failure(self, identity: Identity, error: E) -> E:
        """Notes that the handler is about to get this error from this call."""
        with self._lock:
            vars(error)["_failure"] = (id(self), len(self._failures))
            self._failures.append(identity)
        return error

    async def finish(self, raised: BaseException | None) -> None:
        """After the handler, waits for the steps that are still running, and records the failures that escaped."""
        # Keeps new steps from starting. Only a stop from before now decides how the handler ended.
        stop, self.stop = self.stop, self.stop or Suspended()
        is_interrupted = isinstance(raised, TimeLimitExceeded | asyncio.CancelledError | ThreadInterrupted)
        while self._is_working() and not (is_interrupted or self.job.revoked):
            await asyncio.sleep(_LOOK_INTERVAL)
        cleanups, self._cleanups = self._cleanups, []
        if stop is not None or raised is None:
            return
        causes, now = _causes(raised), self.clock.estimate()
        for identity in dict.fromkeys(identity for handled, identity in cleanups if id(handled) in causes):
            if (call := self.history.calls.get(identity)) is not None and not call.is_abandoned:
                await self.record(Entry(FORMAT_VERSION, identity, Event.ABANDONED, now))
        marks = [vars(error).get("_failure", (None, 0)) for error in causes.values()]
        if escaped := [place for owner, place in marks if owner == id(self)]:
            # Later failures count as escaped too, since they came beside the first or because of it, as in a `gather`.
            for identity in dict.fromkeys(self._failures[min(escaped) :]):
                await self.record(Entry(FORMAT_VERSION, identity, Event.ESCAPED, now))


def _causes(raised: BaseException) -> dict[int, BaseException]:
    """The error and its causes, by `id()`.

    It does not follow `__context__`, since other steps may have made up for a failure that the handler caught.
    """
    found: dict[int, BaseException] = {}
    left: list[BaseException | None] = [raised]
    while left:
        if (error := left.pop()) is not None and id(error) not in found:
            found[id(error)] = error
            left.append(error.__cause__ or (error.__context__ if isinstance(error, Retry) else None))
            left += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return found


def _blocks_a_loop() -> bool:
    """Whether this is a sync wait in an `async def` handler, whose other tasks cannot go on until it returns."""
    return bridge.is_on_a_loop() and bridge.is_blocking()
