"""Listens for the messages that say that jobs have finished.

If a job is deleted as it finishes, that message is the only record of its outcome.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from bullwork.brokers.contracts import Watch
from bullwork.brokers.redis.bull import javascript
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.subscriptions import Subscriptions
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import ErrorInfo, Message, Record, State
from bullwork.support.bridge import PerLoop, is_blocking, on_io_loop

_CHANNELS = {"completed": State.SUCCESS, "failed": State.FAILURE}
# A message can arrive after the reply that shows its job to be gone, since they come on different connections.
_LATE_MESSAGE = 1.0
_KEPT_FOR, _MOST_KEPT, _MOST_KEPT_BYTES = 60.0, 10_000, 32 * 1024 * 1024


class _Announcement(msgspec.Struct):
    id: str | int = msgspec.field(name="jobId")
    val: msgspec.Raw = msgspec.Raw(b"null")


_read_announcement = msgspec.json.Decoder(_Announcement).decode


class _Watch(Watch):
    #: The job, once it is known to have existed.
    message: Message | None = None
    on_announced: Callable[[int], None] | None = None

    async def late_announcement(self) -> Record | None:
        if self.message is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LATE_MESSAGE):
                    while self.announced is None:
                        self.clear()
                        await self.wait()
        return self.announced


class _QueueWatches:
    """One loop's watches on one queue. Bull announces all of a queue's outcomes on two channels."""

    def __init__(self, queue: str, base: str) -> None:
        self.by_id: dict[str, list[_Watch]] = {}
        self.queue = queue
        self.listeners = [(base + channel, partial(self.hear, state)) for channel, state in _CHANNELS.items()]

    def hear(self, state: State, payload: bytes | None) -> None:
        if payload is None:
            for watches in self.by_id.values():
                for watch in watches:
                    watch.set()
            return
        with suppress(ValueError, RecursionError):
            announcement = _read_announcement(javascript.well_formed(payload))
            for watch in tuple(self.by_id.get(str(announcement.id), ())):
                watch.set()
                watch.announced = self._record(announcement, state, watch.message)
                if watch.on_announced is not None:
                    watch.on_announced(len(payload))

    def _record(self, announcement: _Announcement, state: State, message: Message | None) -> Record:
        val = msgspec.json.decode(announcement.val, type=str | None)
        message = message or Message(str(announcement.id), "", self.queue, b"{}", 0)
        if state is State.SUCCESS:
            return Record(message, state, javascript.well_formed((val or "null").encode()))
        return Record(message, state, error=ErrorInfo("Error", val or ""))


class _Kept:
    """Watches on jobs that this process has enqueued and that will be deleted as they finish, oldest first.

    They hold each outcome for a caller who asks later, and live on the background loop.
    """

    def __init__(self) -> None:
        self.watches: dict[tuple[str, str], tuple[_Watch, ExitStack]] = {}
        self._bytes = 0

    def add(self, message: Message, watch: _Watch, ending: ExitStack) -> None:
        key = (message.queue, message.id)
        self._drop(key)
        self.watches[key] = (watch, ending)
        watch.message, watch.on_announced = replace(message, data=b"{}"), partial(self._grew, ending)
        ending.callback(asyncio.get_running_loop().call_later(_KEPT_FOR, self._drop, key).cancel)
        self._trim()

    async def close(self) -> None:
        for key in list(self.watches):
            self._drop(key)

    def _grew(self, ending: ExitStack, size: int) -> None:
        self._bytes += size
        ending.callback(self._shrank, size)
        self._trim()

    def _shrank(self, size: int) -> None:
        self._bytes -= size

    def _trim(self) -> None:
        while self.watches and (len(self.watches) > _MOST_KEPT or self._bytes > _MOST_KEPT_BYTES):
            self._drop(next(iter(self.watches)))

    def _drop(self, key: tuple[str, str]) -> None:
        if key in self.watches:
            self.watches.pop(key)[1].close()


class Watches:
    def __init__(self, client: Client, subscriptions: PerLoop[Subscriptions]) -> None:
        self._client = client
        self._subscriptions = subscriptions
        self._queues: dict[tuple[Subscriptions, str], _QueueWatches] = {}
        self._kept = PerLoop(_Kept, _Kept.close)
        self.has_kept = False

    @contextmanager
    def watch(self, queue: str, id: str) -> Iterator[_Watch]:
        subscriptions, watch = self._subscriptions.get(), _Watch()
        key = (subscriptions, queue)
        if (watches := self._queues.get(key)) is None:
            watches = self._queues[key] = _QueueWatches(queue, self._client.base(queue))
            for channel, listener in watches.listeners:
                subscriptions.add(channel, listener)
        watches.by_id.setdefault(id, []).append(watch)
        try:
            yield watch
        finally:
            watches.by_id[id].remove(watch)
            if not watches.by_id[id]:
                del watches.by_id[id]
            if not watches.by_id:
                del self._queues[key]
                while watches.listeners:
                    subscriptions.remove(*watches.listeners.pop())

    async def keep(self, messages: Sequence[Message]) -> None:
        """Listens from before these jobs are added, as they may be gone by the time anyone asks."""
        self.has_kept = True
        await on_io_loop(self._keep(messages))

    async def was_read(self, queue: str, id: str, record: Record | None) -> None:
        """Tells this loop's watches what the store has. If the job is gone, gets them its announcement."""
        if not self._queues or is_blocking():
            return
        watches = self._queues.get((self._subscriptions.get(), queue))
        for watch in tuple(watches.by_id.get(id, ())) if watches else ():
            if record is not None:
                watch.message = record.message
            elif (await watch.late_announcement()) is None or watch.message is None:
                kept = await on_io_loop(self._kept_announcement(queue, id)) if self.has_kept else None
                watch.announced = kept or watch.announced

    async def close(self) -> None:
        await self._kept.close()

    async def _keep(self, messages: Sequence[Message]) -> None:
        for message in messages:
            ending = ExitStack()
            self._kept.get().add(message, ending.enter_context(self.watch(message.queue, message.id)), ending)
        # The enqueue matters more than the chance to hear of its outcome.
        with suppress(TimeoutError, BrokerUnavailable):
            async with asyncio.timeout(_LATE_MESSAGE):
                for channel in _CHANNELS:
                    await self._subscriptions.get().confirmed(self._client.base(messages[0].queue) + channel)

    async def _kept_announcement(self, queue: str, id: str) -> Record | None:
        kept = self._kept.get().watches.get((queue, id))
        return await kept[0].late_announcement() if kept else None
