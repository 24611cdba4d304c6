"""Changes jobs in the store, and then sends their messages through the transport.

The store is always written first. A job that needs a message is listed as unsent in the same step as its new state, and
is taken off that list once the transport has confirmed the message. A worker sends whatever a crash leaves on the list.
A job may therefore have several messages, which is harmless because only one of them can start it.
"""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from bullwork.brokers.contracts import EVEN_IF_FULL, Bus, Ledger, TooLarge, Transport, Write
from bullwork.brokers.contracts.batches import MAX_BATCH, MAX_BATCH_BYTES, next_count
from bullwork.brokers.slicing import slices
from bullwork.brokers.split import entries
from bullwork.brokers.split.change import Change
from bullwork.brokers.split.entries import (
    RECORD_PARTS,
    SHARDS,
    Entry,
    Groups,
    entries_in,
    read_counts,
    read_entry,
    to_record,
)
from bullwork.brokers.split.line_index import Hint
from bullwork.brokers.split.lines import keys_of
from bullwork.brokers.split.reading import read_each
from bullwork.brokers.split.transaction import encode
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import WAITING_STATES, Message, Record, State
from bullwork.support import bridge
from bullwork.support.stored import readable

T = TypeVar("T")

#: A worker sends jobs that have been listed as unsent for this long. A live sender has usually finished by then.
RESEND_AFTER = 3.0
LINES_CHANNEL = "lines-1"
MOST_TRIES = 200
# The same loop recovers dead workers' jobs, which a long backlog of lists must not hold up.
_LONGEST_RESEND = 1.0
# These take as much room in a message as any that `send` adds to it.
_WIDEST_ETA, _WIDEST_STAMP = 1_999_999_999.1234567, ("f" * 8, 999)


class _Unsent(msgspec.Struct, array_like=True):
    since: float
    #: None stands for all the waiting jobs.
    ids: list[str] | None


_decode_unsent = msgspec.json.Decoder(_Unsent).decode
read_lease = partial(readable, msgspec.json.Decoder(dict[str, float]).decode)


def _read_unsent(stored: bytes) -> _Unsent:
    return readable(_decode_unsent, stored) or _Unsent(0.0, None)


class Contended(BrokerUnavailable):
    """A change has conflicted with another writer at every try."""


def ended_channel(queue: str) -> str:
    return f"ended-1:{queue}"


class Outbox:
    def __init__(self, transport: Transport, ledger: Ledger, bus: Bus) -> None:
        self.transport = transport
        self.ledger = ledger
        self.bus = bus
        self.result_ttl: float | None = None

    async def change(
        self, queue: str, work: Callable[[Change], Awaitable[T]], tries: int = MOST_TRIES
    ) -> tuple[Change, T]:
        """Does the work and commits it, and starts again if that conflicts with another writer.

        After a lost reply, the work may find that its own earlier try was stored.
        """
        for attempt in range(tries):
            change = Change(self.ledger, queue, self.result_ttl)
            value = await work(change)
            if await change.commit():
                if change.ended:
                    with suppress(BrokerUnavailable):
                        await self.bus.publish(ended_channel(queue), encode(change.ended))
                if change.hint:
                    await self.hint(change.hint)
                if change.unblocked:
                    await self._send_unblocked(change)
                return change, value
            await bridge.sleep(random.uniform(0, min(0.001 * attempt, 0.05)))
        raise Contended(f"Other processes kept changing the same jobs of queue {queue!r} in the store.")

    async def _send_unblocked(self, change: Change) -> None:
        with suppress(BrokerUnavailable):
            await self.send_stored(change, change.unblocked, front=False)
            await self.ledger.write([Write(change.groups.unsent, {change.unblocked_key: None})])

    async def hint(self, hint: Hint) -> None:
        with suppress(BrokerUnavailable):
            await self.bus.publish(LINES_CHANNEL, encode(hint))

    async def records(self, queue: str, ids: Sequence[str]) -> list[Record | None]:
        found = await read_each(self.ledger, Groups(queue).jobs, ids, lambda id: [f"{p}:{id}" for p in RECORD_PARTS])
        states = [read_entry(parts[0]) for parts in found]
        if held := [(entry, entry.line) for entry in states if entry and entry.line and entry.is_held]:
            await (change := Change(self.ledger, queue)).fetch(keys_of([line for _, line in held]))
            for entry, line in held:
                entry.eta = change.line(line).eta(entry.place)
        return [to_record(queue, *each) for each in zip(ids, states, found, strict=True)]

    async def counts(self, queue: str) -> Counter[str]:
        counts = Counter[str]()
        for shard in filter(None, await self.ledger.get(Groups(queue).jobs, *SHARDS)):
            counts.update(read_counts(shard))
        return counts

    async def send(self, change: Change, messages: Sequence[Message], *, front: bool = False) -> None:
        """Sends these messages of the change's jobs. The caller must call `mark_sent` afterwards."""
        stamped = []
        for message in messages:
            entry = change.entries[message.id]
            eta = None if entry.state is State.PENDING else entry.eta
            if eta and entry.is_held:
                eta = min(eta, self.transport.clock.estimate() + entries.SPARE_DELAY, message.options.expires_at or eta)
            stamped.append(replace(message, eta=eta, stamp=(change.store, entry.generation)))
        while stamped:
            try:
                return await self.transport.send(stamped, front=front)
            except TooLarge as error:
                # A job that is being enqueued is refused. One that was accepted must reach a worker.
                largest = max(range(len(stamped)), key=lambda index: _size(stamped[index]))
                if change.needs_room or not stamped[largest].data:
                    raise
                stamped[largest] = _shrunk(stamped[largest], error)

    async def check_size(self, messages: Sequence[Message]) -> None:
        """Raises `TooLarge` now for a job that `send` would refuse later."""
        largest = max(messages, key=_size)
        await self.transport.check_size(replace(largest, eta=_WIDEST_ETA, stamp=_WIDEST_STAMP))

    async def mark_sent(self, change: Change) -> None:
        if change.unsent:
            # If this fails, they are sent once more.
            with suppress(BrokerUnavailable):
                await self.ledger.write([Write(change.groups.unsent, {change.unsent_key: None})])

    async def dispatch_messages(self, change: Change, messages: Sequence[Message], front: Container[str] = ()) -> None:
        """As `dispatch`, for a caller that has the messages already. Those whose ids are in `front` go first."""
        unsent = set(change.unsent)
        own = {message.id: message for message in messages if message.id in unsent}.values()
        with suppress(BrokerUnavailable):
            await self.send(change, [message for message in own if message.id in front], front=True)
            await self.send(change, [message for message in own if message.id not in front])
            await self.mark_sent(change)

    async def dispatch(self, change: Change, *, front: bool) -> None:
        """Sends the jobs that the change has listed as unsent. A failure only delays them, since they stay listed."""
        with suppress(BrokerUnavailable):
            await self.send_stored(change, change.unsent, front=front)
            await self.mark_sent(change)

    async def resend(self, queue: str) -> int:
        """Sends what has been left unsent. Returns how many lists it is leaving for later."""
        group, left = Groups(queue).unsent, 0
        if not (lists := await self.ledger.items(group)):
            return 0
        now, began = await self.ledger.now(), time.monotonic()
        for key, stored in sorted(lists.items(), key=lambda item: _read_unsent(item[1]).since):
            since, ids = msgspec.structs.astuple(_read_unsent(stored))
            spent = time.monotonic() - began
            # The list gets a new time, so that the other workers leave it alone.
            taken = encode((now + spent, ids))
            is_due = now >= since + RESEND_AFTER and spent < _LONGEST_RESEND
            if not is_due or None in await self.ledger.write([EVEN_IF_FULL, Write(group, {key: taken}, {key: stored})]):
                left += 1
                continue
            for some in slices(ids if ids is not None else await self.waiting_ids(queue)):
                await (change := Change(self.ledger, queue)).load(some)
                await self.send_stored(change, some, front=False)
            await self.ledger.write([Write(group, {key: None}, {key: taken})])
        return left

    async def waiting_ids(self, queue: str) -> list[str]:
        return await self._search(queue, lambda entry: entry.state in WAITING_STATES)

    async def lease(self, queue: str, token: str, stored: bytes) -> dict[str, float]:
        """Returns when the lease of each of the token's jobs ends. A lease that cannot be read counts as ended."""
        if (ends := read_lease(stored)) is not None:
            return ends
        owned = await self._search(queue, lambda entry: (entry.state, entry.token) == (State.STARTED, token))
        return dict.fromkeys(owned, 0.0)

    async def _search(self, queue: str, is_wanted: Callable[[Entry], bool]) -> list[str]:
        """Reads all of the queue's jobs, and returns the ids of those that are wanted, oldest first.

        Blocked jobs come before all others, so that a purge does not unblock a job that it has yet to delete.
        """
        found: dict[str, tuple[bool, float]] = {}
        async for page in self.ledger.pages(Groups(queue).jobs):
            for id, entry in entries_in(page).items():
                if is_wanted(entry):
                    found[id] = not entry.blocked, entry.enqueued_at
        return sorted(found, key=found.__getitem__)

    async def redeliver(self, queue: str, token: str, ids: Sequence[str], *, counted: bool = True) -> None:
        """Takes back those of the jobs that the token still owns."""

        async def work(change: Change) -> None:
            await change.load(ids)
            for id in ids:
                if (entry := change.entries.get(id)) and entry.state is State.STARTED and entry.token == token:
                    change.move_and_resend(id)
                    entry.token, entry.redeliveries = "", entry.redeliveries + counted

        change, _ = await self.change(queue, work)
        await self.dispatch(change, front=True)

    async def send_stored(self, change: Change, ids: Sequence[str], *, front: bool) -> None:
        """Reads from the store those of the jobs that should have a message, and sends them."""
        waiting = [id for id in ids if (entry := change.entries.get(id)) and entry.has_message]
        done, count, batch, size = 0, 1, list[Message](), 0
        while some := waiting[done : done + count]:
            messages = [record.message for record in await self.records(change.queue, some) if record]
            sizes = [len(message.data) for message in messages]
            done, count = done + count, next_count(count, max(sizes, default=0))
            batch, size = batch + messages, size + sum(sizes)
            # Each send waits for the broker's disk, so the first, small reads share one.
            if done >= len(waiting) or len(batch) >= MAX_BATCH // 4 or size >= MAX_BATCH_BYTES // 4:
                await self.send(change, batch, front=front)
                batch, size = [], 0


def _size(message: Message) -> int:
    return len(message.data) + len(encode((message.history, message.options)))


def _shrunk(message: Message, error: TooLarge) -> Message:
    """Leaves out the message's history, which a worker then reads from the store.

    If it has none, this leaves out its data instead, and adds a fault so that the worker fails the job.
    """
    if message.history:
        return replace(message, history=())
    return replace(message, data=b"", options=replace(message.options, headers=None, fault=str(error).rstrip(".")))
