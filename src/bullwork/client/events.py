"""Events and commands: lossy broadcasts between processes."""

from __future__ import annotations

import asyncio
import fnmatch
import logging
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from typing import Any, Literal, Self

import msgspec

from bullwork.brokers.contracts import Backend, Inbox
from bullwork.errors import BrokerUnavailable, InvalidOption, did_you_mean
from bullwork.support import checks
from bullwork.support.bridge import on_io_loop, run_blocking
from bullwork.support.stored import readable

# The number in a channel's name is the version of what is sent on it.
EVENTS = "events-1"
CONTROL = "control-1"

TYPES = (
    "task_received", "task_started", "task_progress", "task_succeeded", "task_failed", "task_retried",
    "task_scheduled", "task_requeued", "task_revoked", "queue_paused", "queue_resumed",
    "worker_online", "worker_heartbeat", "worker_offline",
)  # fmt: skip

log = logging.getLogger("bullwork")


class Event(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something that happened to a job, a worker or a queue, as `app.events()` reports it."""

    #: What happened, such as `task_failed` or `worker_online`.
    type: str
    #: Seconds since the epoch.
    time: float
    #: The id of the worker that reported it, if one did.
    worker: str | None = None
    #: The job's id, if the event is about a job.
    id: str | None = None
    task: str | None = None
    queue: str | None = None
    #: Further details, which depend on the type.
    data: dict[str, Any] = {}


class Command(msgspec.Struct, frozen=True):
    """A request to all workers.

    `revoke` names a job by its queue and id, `drain` names a worker by its id or holder, and `ping` asks for
    heartbeats.
    """

    action: Literal["revoke", "drain", "ping"]
    queue: str | None = None
    id: str | None = None


_decode_batch = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_event = msgspec.json.Decoder(Event).decode


async def announce(backend: Backend, events: Sequence[Event]) -> None:
    await _broadcast(backend, EVENTS, events)


async def command(backend: Backend, order: Command) -> None:
    await _broadcast(backend, CONTROL, order)


async def _broadcast(backend: Backend, channel: str, content: object) -> None:
    try:
        await backend.bus.publish(channel, msgspec.json.encode(content))
    except BrokerUnavailable as error:
        log.debug("A broadcast on %s was lost: %s", channel, error)


def _types_named(given: str | Iterable[str]) -> set[str]:
    """The types that match. Several names may be given in one string, with commas, and `*` is a wildcard."""
    text = ",".join(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else str(given)
    types = set[str]()
    for pattern in filter(None, map(str.strip, text.split(","))):
        if not (matching := fnmatch.filter(TYPES, pattern.lower().replace("-", "_"))):
            hint = did_you_mean(pattern[:200], TYPES) or f" The types are: {', '.join(TYPES)}."
            raise InvalidOption(f"{pattern[:200]!r} is not a type of event.{hint}")
        types.update(matching)
    return types


class EventStream:
    """Events from every process, from the moment it is entered or first read. Use `async for` or `for`."""

    def __init__(
        self,
        backend: Backend,
        *,
        type: str | Iterable[str] | None = None,
        queue: str | None = None,
        tasks: tuple[str, ...] = (),
    ) -> None:
        self._backend = backend
        self._types = _types_named(type or ())
        self._queue = None if queue is None else checks.queue_name(queue)
        self._tasks = tasks
        self._stack = AsyncExitStack()
        self._inbox: Inbox | None = None
        self._unread: deque[Event] = deque()

    async def __aenter__(self) -> Self:
        await self._listen()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return run_blocking(on_io_loop(self.__aenter__()))

    def __exit__(self, *_: object) -> None:
        run_blocking(on_io_loop(self.aclose()))

    async def __aiter__(self) -> AsyncIterator[Event]:
        entered = self._inbox is not None
        try:
            while True:
                yield await self.__anext__()
        finally:
            if not entered:
                await self.aclose()

    def __iter__(self) -> Iterator[Event]:
        entered = self._inbox is not None
        try:
            while True:
                yield next(self)
        finally:
            if not entered:
                self.__exit__()

    def __next__(self) -> Event:
        return self._unread.popleft() if self._unread else run_blocking(on_io_loop(self.__anext__()))

    async def __anext__(self) -> Event:
        inbox = await self._listen()
        while not self._unread:
            batch = readable(_decode_batch, await inbox.get()) or ()
            decoded = (readable(_decode_event, each) for each in batch)
            self._unread.extend(event for event in decoded if event and self._is_wanted(event))
            if not self._unread:
                await asyncio.sleep(0)  # A backlog of unwanted events must not hold up the loop.
        return self._unread.popleft()

    async def aclose(self) -> None:
        self._inbox = None
        await self._stack.aclose()

    def _is_wanted(self, event: Event) -> bool:
        is_of_type = not self._types or event.type in self._types
        return is_of_type and self._queue in (None, event.queue) and (not self._tasks or event.task in self._tasks)

    async def _listen(self) -> Inbox:
        if self._inbox is None:
            self._inbox = await self._stack.enter_async_context(self._backend.bus.subscribe(EVENTS))
        return self._inbox
