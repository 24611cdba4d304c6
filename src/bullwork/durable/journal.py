"""What a durable handler can do: sleep, receive a signal, call a child, and enqueue once."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import msgspec

from bullwork.client.history import child_result
from bullwork.durable import children, digests
from bullwork.durable.recorder import Recorder
from bullwork.errors import DurableError, InvalidArguments, InvalidResult, SignalTimeout
from bullwork.model.context import running_step
from bullwork.model.history import (
    CHILD,
    FORMAT_VERSION,
    SIGNAL,
    SLEEP,
    Call,
    Entry,
    Event,
    History,
    Identity,
    Kind,
    wait_name,
)
from bullwork.model.journal import NO_RESULT, Child, Enqueue, Journal, Suspended
from bullwork.model.signals import Signal
from bullwork.serialization import codec
from bullwork.workflow import Flow

T = TypeVar("T")


class _Enqueuing(NamedTuple):
    """Takes the place of a running step during an enqueue, since a later run skips whatever its middleware does."""

    id: str


class RunJournal(Recorder, Journal):
    _is_in_handler = False
    _waiting: Identity | None = None
    _received: dict[str, int] | None = None
    #: The task or thread that runs the handler.
    _handler: object = None
    #: The enqueues of earlier runs that this run has not reached yet, by name and digest. Each list is in reverse
    #: order.
    _enqueues: defaultdict[str, dict[int, list[Call]]] | None = None

    @property
    def is_recording(self) -> bool:
        return self._is_in_handler and running_step.get() is None

    def guard(self, handler: Callable[[], Any]) -> Any:
        value, self._is_in_handler, self._handler = None, True, threading.get_ident()
        try:
            value = handler()
        except BaseException:
            if self.stop is None:
                raise
        finally:
            self._is_in_handler = False
        return self._guard_coroutine(value) if inspect.iscoroutine(value) else self._unless_stopped(value)

    async def _guard_coroutine(self, body: Awaitable[Any]) -> Any:
        value, self._is_in_handler, self._handler = None, True, asyncio.current_task()
        try:
            value = await body
        except BaseException:
            if self.stop is None:
                raise
        finally:
            self._is_in_handler = False
        return self._unless_stopped(value)

    def _unless_stopped(self, value: Any) -> Any:
        if isinstance(self.stop, Suspended):
            return NO_RESULT
        self.check()
        return value

    async def close(self, raised: BaseException | None) -> BaseException | None:
        # The guard swallows what a stopped handler raises, so an error here is a failure of the middleware.
        is_middlewares = raised is not None and self.job.definition.options.durable
        ending = raised if is_middlewares else self.stop or raised
        try:
            await self.finish(raised)
        except BaseException as error:
            ending = ending if isinstance(error, Suspended) else error
        # The job and its journal refer to each other, so what they hold would stay until the collector next ran.
        self.stop, self.history, self._enqueues, self._handler = Suspended(), History(), None, None
        return ending

    async def sleep(self, seconds: float, until: float | None) -> None:
        with self._one_wait(Kind.SLEEP, "") as called:
            await self._load_once()
            identity, call = self.find(called)
            call = call or await self._begin(identity, seconds, until)
            if not self._is_time_up(call):
                await self._pause(call, wait_name(SLEEP), partial(self._is_time_up, call))

    async def receive(self, signal: Signal[T], seconds: float | None, until: float | None) -> T:
        name = signal.name
        with self._one_wait(Kind.RECEIVE, name) as identity:
            received = self._received = self._received or {}
            await self._load_once()
            call = self.history.calls.get(identity)
            # Taking a signal needs no entry, since the stored signals determine which one each `receive` gets.
            look = partial(self.history.signal_for, identity, received.get(name, 0))
            if look() is None:
                if call is None or call.wait is None:
                    call = await self._begin(identity, seconds, until)
                waiting = call
                if not (look() or self._is_time_up(call)):
                    await self._pause(call, wait_name(SIGNAL, name), lambda: look() or self._is_time_up(waiting))
                if look() is None and call.time_up_at is None:
                    now = self.clock.estimate()
                    await self.record(Entry(FORMAT_VERSION, identity, Event.TIME_UP, now, until=call.until))
            if (sent := look()) is None:
                raise self.failure(identity, SignalTimeout(f"The signal {name!r} did not come in time."))
            received[name] = received.get(name, 0) + 1
        try:
            return signal.decode(sent.value)
        except InvalidArguments as error:
            self.fail(DurableError(f"{error} Let the signal's type take what was sent, and replay the job."))

    async def call(self, child: Child[T]) -> T:
        if isinstance(child, Flow) and child.app is None:
            empty: T = await (await child.adelay()).aget()
            return empty
        planned = children.plan(self.app, child)
        with self._one_wait(Kind.CHILD, planned.name) as called:
            await self._load_once()
            identity, call = self.find(self._as_stored(called), planned.digest)
            if call is None or call.outcome is None:
                call = await self._start(identity, planned, call)
                await self._pause(call, wait_name(CHILD, call.child or ""), lambda: call.outcome)
        assert call.outcome is not None
        if call.outcome.error is not None:
            raise self.failure(identity, children.error_of(call.outcome))
        try:
            value: T = child_result(self.app, call.outcome.value)
        except InvalidResult as error:
            self.fail(error)
        return value

    async def _start(self, identity: Identity, planned: children.Planned, call: Call | None) -> Call:
        """Makes sure that the child has ended or will report its ending.

        The child's id is stored before it starts, so that a revoke of the parent finds it.
        """
        parent, is_new = children.Parent(self.job.queue, self.job.id, identity), False
        if call is None or call.wait is None:
            self.check_may_start()
            await self._refuse_a_deadlock(planned)
            began = call.began if call else None
            if began is not None and await self.retrying(partial(children.resume, self.app, began)):
                id, queue = began.child, began.value
            else:
                id = planned.id_from(self.unique_id(identity, call.entries if call else 0))
                queue, is_new = planned.queue.encode(), True
            now = self.clock.estimate()
            call = await self.record(Entry(FORMAT_VERSION, identity, Event.BEGAN, now, planned.digest, queue, child=id))
        assert call.wait is not None
        if not is_new and call.outcome is None:
            ending = await self.retrying(partial(children.ending_of, self.app, call.wait))
            if isinstance(ending, Entry):
                return await self.record(ending)
            if is_new := ending is children.Absent.MISSING:
                # The run that stored its id died before starting it, unless it has reported and expired since.
                await self.load()
        if is_new and call.outcome is None:
            await self.retrying(partial(planned.start, call.child or "", parent))
        return call

    async def _refuse_a_deadlock(self, planned: children.Planned) -> None:
        if holder := await self.retrying(partial(children.holder_of, self.app, planned.order_keys, self.job.message)):
            self.fail(
                DurableError(
                    f"The child {planned.name} has the order key {holder.options.order_key!r} of {holder.task}, which "
                    "keeps its turn while it waits, so each would wait for the other. Give it another key or queue."
                )
            )

    async def enqueue_once(self, name: str, calls: Iterable[tuple[str, bytes]], enqueue: Enqueue) -> list[str]:
        """Enqueues unless an earlier run has. Returns the ids of the jobs.

        An enqueue is identified by its arguments, since it has no key and concurrent tasks may make theirs in any
        order.
        """
        digest = digests.of_calls(self.app.tasks, calls)
        alike = self.begin(Kind.ENQUEUE, f"{name} {digest}")
        try:
            await self._load_once()
            if (stored := self._earlier_enqueue(name, digest)) is not None:
                self.note_cleanup(stored.first.identity)
                return list(codec.decode(stored.first.value))
            self.check_may_start()
            # If this run dies before the entry is stored, the next enqueues the same ids, which changes nothing.
            token = running_step.set(enqueuing := _Enqueuing(self.unique_id(alike)))
            try:
                ids = await enqueue(enqueuing.id)
            finally:
                running_step.reset(token)
            while (identity := self.next_of(Kind.ENQUEUE, name)) in self.history.calls:
                pass
            self.note_cleanup(identity)
            now = self.clock.estimate()
            await self.record(Entry(FORMAT_VERSION, identity, Event.SUCCEEDED, now, digest, msgspec.json.encode(ids)))
            return ids
        finally:
            self.end(alike)

    def _earlier_enqueue(self, name: str, digest: int) -> Call | None:
        """The stored enqueue with this name and digest, if an earlier run made one. Each is matched only once."""
        with self._lock:
            if self._enqueues is None:
                self._enqueues = defaultdict(dict)
                for (kind, stored_name, _), call in reversed(self.history.calls.items()):
                    if kind is Kind.ENQUEUE:
                        by_digest = self._enqueues[self._present_name(stored_name)]
                        by_digest.setdefault(call.first.digest, []).append(call)
            left = self._enqueues[self._present_name(name)]
            if alike := left.get(digest):
                return alike.pop() if len(alike) > 1 else left.pop(digest)[0]
            # The handler enqueues in the same order in every run, so an unmatched one means changed arguments.
            if _caller() == self._handler:
                for call in chain.from_iterable(left.values()):
                    if not call.is_abandoned:
                        self.fail_for_arguments(call.first.identity)
        return None

    def _present_name(self, name: str) -> str:
        return task.name if (task := self.app.tasks.get(name)) else name

    @contextmanager
    def _one_wait(self, kind: Kind, name: str) -> Iterator[Identity]:
        self.check()
        identity = self.next_of(kind, name)
        if not self.is_recording:
            self.fail(DurableError(f"The {identity} must be in the handler itself, not in a step or a middleware."))
        with self._lock:
            other, self._waiting = self._waiting, self._waiting or identity
        if other is not None:
            fix = "Wait for one after the other, use a timeout, or call a group of children."
            self.fail(DurableError(f"A job has one wait at a time, but the {identity} began during the {other}. {fix}"))
        try:
            yield identity
        finally:
            self._waiting = None

    async def _load_once(self) -> None:
        if not self.is_loaded:
            await self.load()

    def _as_stored(self, identity: Identity) -> Identity:
        """An earlier run may have called this child under a name that is now one of its aliases."""
        task = self.app.tasks.get(identity.name)
        names = (identity.name, *task.options.aliases) if task else ()
        return next((each for name in names if (each := identity._replace(name=name)) in self.history.calls), identity)

    async def _begin(self, identity: Identity, seconds: float | None, until: float | None = None) -> Call:
        self.check_may_start()
        now = self.clock.estimate()
        if until is None and seconds is not None:
            until = now + seconds
        return await self.record(Entry(FORMAT_VERSION, identity, Event.BEGAN, now, until=until))

    def _is_time_up(self, call: Call) -> bool:
        return call.is_time_up(self.clock.estimate())

    async def _pause(self, call: Call, wait: str, is_over: Callable[[], object]) -> None:
        await self.pause(wait, call.until, is_over, is_step=False)


def _caller() -> object:
    """The asyncio task or the thread that is calling."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return threading.get_ident()
