"""The broker contract on a transport and a store."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial

from bullwork.brokers.contracts import (
    EVEN_IF_FULL,
    Broker,
    Consumer,
    Page,
    QueueStatus,
    Subscriber,
    TooLarge,
    Wake,
    Write,
)
from bullwork.brokers.contracts.endings import Endings, is_as_seen
from bullwork.brokers.listing import Dated, Listing
from bullwork.brokers.slicing import grouped, slices
from bullwork.brokers.split import debounce
from bullwork.brokers.split.change import Change
from bullwork.brokers.split.consumer import SplitConsumer
from bullwork.brokers.split.entries import DEAD, QUEUES, Ending, Groups
from bullwork.brokers.split.jobs import SplitJobs
from bullwork.brokers.split.line_index import Hint, LineIndex
from bullwork.brokers.split.lines import keys_of
from bullwork.brokers.split.outbox import MOST_TRIES, Contended, Outbox
from bullwork.brokers.split.reading import read_time
from bullwork.brokers.split.transaction import encode
from bullwork.model.history import waits_for_child
from bullwork.model.message import PURGED_ERROR, WAITING_STATES, Line, Message, Options, Reason, Record, State

# A purge that has not ended by then is taken to have crashed.
_PURGE_TIME = 60.0
_TRIES_BEFORE_HALVING = 2


class SplitBroker(Broker):
    def __init__(self, outbox: Outbox, jobs: SplitJobs, store: Broker) -> None:
        self._outbox = outbox
        self._ledger = outbox.ledger
        self._transport = outbox.transport
        self._jobs = jobs
        self._store = store
        self._dead_letters = Listing[tuple[str, bytes]]()

    @property
    def result_ttl(self) -> float | None:
        return self._outbox.result_ttl

    @result_ttl.setter
    def result_ttl(self, seconds: float | None) -> None:
        self._outbox.result_ttl = seconds

    def check(self, options: Options) -> None:
        self._transport.check(options)

    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        # This comes first, so that an enqueue that fails in an outage of the transport leaves no job in the store.
        await self._transport.prepare(queue := messages[0].queue)
        if ordered := [message for message in messages if message.options.order_key is not None]:
            # A job that is blocked is not sent until its turn, when it would be too late to refuse it.
            await self._outbox.check_size(ordered)
        # While others use the same order keys, a large change keeps conflicting with theirs, so it is split.
        can_halve = len(messages) > 1 and bool(ordered)
        try:
            tries = _TRIES_BEFORE_HALVING if can_halve else MOST_TRIES
            change, (new, merged, existing) = await self._outbox.change(queue, partial(_add, messages), tries)
        except Contended:
            if not can_halve:
                raise
            half = len(messages) // 2
            return {**await self.enqueue(messages[:half]), **await self.enqueue(messages[half:])}
        try:
            await self._outbox.send(change, [message for message in new if not change.entries[message.id].blocked])
        except TooLarge:
            await self._outbox.change(queue, partial(_withdraw, [message.id for message in new]))
            raise
        if merged:
            # These were accepted earlier, so they must reach a worker at any size.
            change.needs_room = False
            await self._outbox.dispatch_messages(change, merged)
        else:
            await self._outbox.mark_sent(change)
        return existing

    async def take_numbers(self, queue: str, count: int) -> int:
        while True:
            [stored] = await self._ledger.get(QUEUES, queue)
            last = int(stored or 0) + count
            if await self._ledger.write([Write(QUEUES, {queue: b"%d" % last}, {queue: stored})]) != [None]:
                return last

    def consumer(self, subscriber: Subscriber) -> Consumer:
        return SplitConsumer(self._outbox, subscriber, self._store)

    async def reset_leases(self, queues: Sequence[str], holder: str, lease: float, *, planned: bool = False) -> None:
        for queue in queues:
            group = Groups(queue).leases
            leases = await self._ledger.items(group)
            if not (own := {token: value for token, value in leases.items() if token.startswith(f"{holder}:")}):
                continue
            until, writes = await self._ledger.now() + lease, [EVEN_IF_FULL]
            for token, stored in own.items():
                ids = list(await self._outbox.lease(queue, token, stored))
                if not lease:
                    await self._outbox.redeliver(queue, token, ids, counted=not planned)
                renewed = encode(dict.fromkeys(ids, until)) if lease else None
                writes.append(Write(group, {token: renewed}, {token: stored}))
            await self._ledger.write(writes)

    async def wake(self, wakes: Sequence[Wake]) -> None:
        async def work(some: Sequence[Wake], change: Change) -> None:
            await change.load((), keys_of([wake.line for wake in some]))
            for wake in some:
                change.line(wake.line).give_credit(wake.count)
                change.line(wake.line).set_deadline(wake.delay)

        for queue, own in grouped((wake.queue, wake) for wake in wakes).items():
            for some in slices(own):
                await self._outbox.change(queue, partial(work, some))

    async def reopen_lines(self, queue: str, group: str, rule: str) -> None:
        async def work(lines: Sequence[Line], change: Change) -> None:
            await change.load((), keys_of(lines))
            for stored in map(change.line, lines):
                if not stored.has_lapsed:
                    stored.set_deadline(0)

        index, cursor = LineIndex(self._ledger, queue), None
        while True:
            page = await index.members(group, cursor, 500)
            await self._outbox.change(queue, partial(work, page.items))
            if (cursor := page.cursor) is None:
                break
        await self._ledger.write([EVEN_IF_FULL, *await index.rule_change(group, rule)])
        await self._outbox.hint(Hint(queue, has_credit=True))

    async def queues(self, *, discover: bool = False) -> list[str]:
        return list(await self._ledger.items(QUEUES))

    async def status(self, queue: str) -> QueueStatus:
        [known], counts = await self._ledger.get(QUEUES, queue), await self._outbox.counts(queue)
        paused = known is not None and await self._transport.is_paused(queue)
        return QueueStatus(queue, {state: counts[state] for state in State}, counts[DEAD], paused)

    async def set_paused(self, queue: str, paused: bool) -> None:
        await self._ledger.write([EVEN_IF_FULL, Write(QUEUES, {queue: b"0"}, keep_existing=True)])
        await self._transport.set_paused(queue, paused)
        if not paused:
            await self._outbox.hint(Hint(queue, has_credit=True, due_at=self._store.clock.estimate()))

    async def purge(self, queue: str, enqueued_by: float | None = None) -> int:
        async def work(ids: Sequence[str], change: Change) -> int:
            await change.load(ids)
            waiting = [
                id
                for id, entry in change.entries.items()
                if entry.state in WAITING_STATES and (enqueued_by is None or entry.enqueued_at <= enqueued_by)
            ]
            for id in waiting:
                change.entries[id].has_follow_up |= waits_for_child(change.entries[id].wait)
            plain = [id for id in waiting if not change.entries[id].has_follow_up]
            for id in set(waiting).difference(plain):
                change.finish(id, State.REVOKED, encode(Ending(PURGED_ERROR, Reason.PURGED)))
            await change.delete(plain, mark="gone")
            change.ended += plain
            return len(waiting)

        async def purge_store() -> int:
            ids = await self._outbox.waiting_ids(queue)
            return sum([(await self._outbox.change(queue, partial(work, some)))[1] for some in slices(ids, 500)])

        if enqueued_by is not None:
            # The broker cannot drop only some messages. Workers drop those whose jobs are gone.
            return await purge_store()
        # The transport is purged first, because a job whose message it drops is already in the store, where the scan
        # finds it. If this process dies in between, this outbox entry makes a worker send all waiting jobs again.
        unsent, key = Groups(queue).unsent, os.urandom(8).hex()
        everything = encode((await self._ledger.now() + _PURGE_TIME, None))
        await self._ledger.write([EVEN_IF_FULL, Write(unsent, {key: everything})])
        await self._transport.purge(queue)
        total = await purge_store()
        await self._ledger.write([Write(unsent, {key: None})])
        return total

    async def dead_letters(self, queue: str, cursor: str | None, limit: int) -> Page[Record]:
        group = Groups(queue).dead

        async def read() -> list[Dated[tuple[str, bytes]]]:
            return [(read_time(at), id, (id, at)) for id, at in (await self._ledger.items(group)).items()]

        page = await self._dead_letters.page(queue, read, cursor, limit)
        records = await self._outbox.records(queue, [id for id, _ in page.items])
        dead = [record for record in records if record and record.dead_letter is not None]
        await self._unlist(group, dict(page.items), keep={record.message.id for record in dead})
        return Page(dead, page.cursor)

    async def replay(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        async def work(some: Sequence[str], change: Change) -> int:
            dead = await _dead_among(some, seen, change)
            keys = {id: f"d:{key}" for id in dead if (key := change.entries[id].dedupe_key) is not None}
            await _load_key_holders(change, list(keys.values()))
            for id in dead:
                if id in keys and _key_holder(change, keys[id]) is None:
                    change.changes[keys[id]] = id.encode()
                entry = change.move_and_resend(id)
                change.set_dead(entry, False)
                entry.token, entry.eta, entry.started_at, entry.finished_at = "", change.now, None, None
                entry.retries = entry.redeliveries = entry.requeues = 0
                entry.owes_follow_up, entry.wait = False, entry.wait and ""
                change.changes.update({f"{part}:{id}": None for part in "hrp"})
            await change.join_orders(dead)
            return len(dead)

        total = 0
        for some in slices(ids):
            await self._transport.prepare(queue)
            listed = await self._listed(queue, some, seen)
            change, count = await self._outbox.change(queue, partial(work, some))
            await self._outbox.dispatch(change, front=False)
            await self._unlist(Groups(queue).dead, listed)
            total += count
        return total

    async def delete(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        async def work(some: Sequence[str], change: Change) -> int:
            await change.delete(dead := await _dead_among(some, seen, change))
            return len(dead)

        total = 0
        for some in slices(ids):
            listed = await self._listed(queue, some, seen)
            total += (await self._outbox.change(queue, partial(work, some)))[1]
            await self._unlist(Groups(queue).dead, listed)
        return total

    async def close(self) -> None:
        await self._jobs.close()
        await self._transport.close()
        await self._store.close()

    async def _listed(self, queue: str, ids: Sequence[str], seen: Endings | None) -> dict[str, bytes]:
        times = await self._ledger.get(Groups(queue).dead, *ids)
        return {
            id: at for id, at in zip(ids, times, strict=True) if at is not None and is_as_seen(seen, id, read_time(at))
        }

    async def _unlist(self, group: str, listed: Mapping[str, bytes], keep: set[str] | None = None) -> None:
        """Takes jobs off the list of dead letters. One that has failed again meanwhile has a new time, and stays."""
        if writes := [Write(group, {id: None}, {id: at}) for id, at in listed.items() if id not in (keep or ())]:
            await self._ledger.write(writes)


async def _add(messages: Sequence[Message], change: Change) -> tuple[list[Message], list[Message], dict[str, str]]:
    """Returns the new jobs, the earlier ones that calls were merged into, and the result of `enqueue`."""
    change.needs_room = True
    keys = list({f"d:{key}" for message in messages if (key := message.options.dedupe_key) is not None})
    await change.load([message.id for message in messages], keys)
    await _load_key_holders(change, keys)
    new: dict[str, Message] = {}
    merged: dict[str, Message] = {}
    existing: dict[str, str] = {}
    added: list[str] = []
    for message in messages:
        id, key = message.id, message.options.dedupe_key
        holder = None if key is None else _key_holder(change, f"d:{key}")
        if (entry := change.entries.get(id)) is not None:
            # This is the same enqueue again. Its first try was stored, but the reply was lost.
            if (entry.enqueued_at, entry.generation, entry.token) == (message.enqueued_at, 1, ""):
                new.setdefault(id, message)
        elif holder is not None and not message.options.debounce:
            existing[id] = holder
        elif holder is not None and (job := await debounce.merge(change, message, holder)):
            existing[id], (new if holder in new else merged)[holder] = holder, job
        else:
            change.add(message, State.PENDING if message.eta is None else State.SCHEDULED)
            change.unsent.append(id)
            added.append(id)
            new[id] = message
            if key is not None:
                change.changes[f"d:{key}"] = id.encode()
    await change.join_orders(added)
    return list(new.values()), list(merged.values()), existing


async def _withdraw(ids: Sequence[str], change: Change) -> None:
    await change.load(ids)
    await change.delete([id for id, entry in change.entries.items() if entry.started_at is None])


async def _load_key_holders(change: Change, keys: Sequence[str]) -> None:
    await change.load((), keys)
    await change.load({holder.decode(errors="replace") for key in keys if (holder := change.value(key))})


def _key_holder(change: Change, key: str) -> str | None:
    id = (change.value(key) or b"").decode(errors="replace")
    if (entry := change.entries.get(id)) is None:
        return None
    if entry.holds_key(change.now):
        return id
    change.depend_on(id)
    return None


async def _dead_among(ids: Sequence[str], seen: Endings | None, change: Change) -> list[str]:
    await change.load(ids)
    return [
        id
        for id in dict.fromkeys(ids)
        if (entry := change.entries.get(id)) and entry.dead and is_as_seen(seen, id, entry.finished_at)
    ]
