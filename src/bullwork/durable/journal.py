"""What a durable handler can do: sleep, receive a signal, call a child, and enqueue once."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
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
    """Counts as a step, since a later run skips whatever the enqueue's middleware does."""

    id: str


class RunJournal(Recorder, Journal):
    _is_in_handler = False
    _waiting: Identity | None = None
    _received: dict[str, int] | None = None

    @property
    def is_recording(self) -> bool:
        return self._is_in_handler and running_step.get() is None

    def guard(self, handler: Callable[[], Any]) -> Any:
        value, self._is_in_handler = None, True
        try:
            value = handler()
        except BaseException:
            if self.stop is None:
                raise
        finally:
            self._is_in_handler = False
        return self._guard_coroutine(value) if inspect.iscoroutine(value) else self._unless_stopped(value)

    async def _guard_coroutine(self, body: Awaitable[Any]) -> Any:
        value, self._is_in_handler = None, True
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
        # Whatever leaves a guarded handler after a stop comes from its middleware, and is a failure of its own.
        is_middlewares = raised is not None and self.job.definition.options.durable
        ending = raised if is_middlewares else self.stop or raised
        try:
            await self.finish(raised)
        except BaseException as error:
            ending = ending if isinstance(error, Suspended) else error
        # The job and its journal refer to each other, so what they hold would stay until the collector next ran.
        self.stop, self.history = Suspended(), History()
        return ending

    async def sleep(self, seconds: float, until: float | None) -> None:
        with self._one_wait(Kind.SLEEP, "") as identity:
            call = await self._find_loaded(identity) or await self._begin(identity, seconds, until)
            if not self._is_time_up(call):
                await self._pause(call, wait_name(SLEEP), partial(self._is_time_up, call))

    async def receive(self, signal: Signal[T], seconds: float | None, until: float | None) -> T:
        name = signal.name
        with self._one_wait(Kind.RECEIVE, name) as identity:
            received = self._received = self._received or {}
            call = await self._find_loaded(identity)
            # Taking a signal needs no entry: which one a `receive` gets follows from those that are stored.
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
        with self._one_wait(Kind.CHILD, planned.name) as current:
            identity = await self._as_stored(current)
            call = self.find(identity, planned.digest)
            if call is None or call.outcome is None:
                own_key = self.job.message.options.order_key
                if own_key is not None and (self.job.queue, own_key) in planned.order_keys:
                    problem = f"The child {planned.name} has its parent's order key, {own_key!r}"
                    self.fail(
                        DurableError(f"{problem}, so each would wait for the other. Give it another key or queue.")
                    )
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
        """Sees to it that the child has ended or will report. Its id is stored first, so that a revoke finds it."""
        parent, is_new = children.Parent(self.job.queue, self.job.id, identity), False
        if call is None or call.wait is None:
            self.check_room()
            began = call.began if call else None
            if began is not None and await self.persist(partial(children.resume, self.app, began)):
                id, queue = began.child, began.value
            else:
                id = planned.id_from(self.unique_id(identity, call.entries if call else 0))
                queue, is_new = planned.queue.encode(), True
            now = self.clock.estimate()
            call = await self.record(Entry(FORMAT_VERSION, identity, Event.BEGAN, now, planned.digest, queue, child=id))
        assert call.wait is not None
        if not is_new and call.outcome is None:
            ending = await self.persist(partial(children.ending_of, self.app, call.wait))
            if isinstance(ending, Entry):
                return await self.record(ending)
            if is_new := ending is children.Absent.MISSING:
                # The run that stored its id died before starting it, unless it has reported and expired since.
                await self.load()
        if is_new and call.outcome is None:
            await self.persist(partial(planned.start, call.child or "", parent))
        return call

    async def enqueue_once(self, name: str, calls: Iterable[tuple[str, bytes]], enqueue: Enqueue) -> list[str]:
        current, digest = self.begin(Kind.ENQUEUE, name), digests.of_calls(self.app.tasks, calls)
        try:
            identity = await self._as_stored(current)
            call = self.find(identity, digest)
            if call is None or call.outcome is None:
                self.check_room()
                # If this run dies before the entry is stored, the next enqueues the same ids, which changes nothing.
                token = running_step.set(enqueuing := _Enqueuing(self.unique_id(identity)))
                try:
                    ids = await enqueue(enqueuing.id)
                finally:
                    running_step.reset(token)
                entry = Entry(FORMAT_VERSION, identity, Event.SUCCEEDED, self.clock.estimate(), digest)
                entry.value = msgspec.json.encode(ids)
                await self.record(entry)
                return ids
        finally:
            self.end(current)
        return list(codec.decode(call.outcome.value))

    @contextmanager
    def _one_wait(self, kind: Kind, name: str) -> Iterator[Identity]:
        identity = self.identify(kind, name)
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

    async def _find_loaded(self, identity: Identity) -> Call | None:
        if not self.is_loaded:
            await self.load()
        return self.find(identity)

    async def _as_stored(self, identity: Identity) -> Identity:
        """An earlier run may have made this call of a task under a name that is now one of its aliases."""
        if not self.is_loaded:
            await self.load()
        task = self.app.tasks.get(identity.name)
        names = (identity.name, *task.options.aliases) if task else ()
        return next((each for name in names if (each := identity._replace(name=name)) in self.history.calls), identity)

    async def _begin(self, identity: Identity, seconds: float | None, until: float | None = None) -> Call:
        self.check_room()
        now = self.clock.estimate()
        if until is None and seconds is not None:
            until = now + seconds
        return await self.record(Entry(FORMAT_VERSION, identity, Event.BEGAN, now, until=until))

    def _is_time_up(self, call: Call) -> bool:
        return call.is_time_up(self.clock.estimate())

    async def _pause(self, call: Call, wait: str, is_over: Callable[[], object]) -> None:
        await self.pause(wait, call.until, is_over, is_step=False)
