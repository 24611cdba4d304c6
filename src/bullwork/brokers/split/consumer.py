"""A worker's side of a transport and a store. The store decides who owns a job, so a job outlives the connection
that brought it: its message may come again, and is then dropped."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from bullwork.brokers.contracts import MAX_BATCH_BYTES, Broker, Consumer, Exchange, Renewal, Subscriber, Write
from bullwork.brokers.prefetch_growth import PrefetchGrowth
from bullwork.brokers.split.audit import Audit
from bullwork.brokers.split.entries import LONGEST_TTLS, QUEUES, Change, Groups, read_history
from bullwork.brokers.split.line_index import Hint
from bullwork.brokers.split.line_release import LineRelease
from bullwork.brokers.split.lines import keys_of
from bullwork.brokers.split.outbox import PARKED, Outbox, read_lease
from bullwork.brokers.split.reading import read_time
from bullwork.brokers.split.settling import Unstored, discard, is_claim_lost, owed, store_outcomes
from bullwork.brokers.split.stamps import is_outdated, load_jobs_of, stamp_of
from bullwork.brokers.split.transaction import EVEN_IF_FULL, encode
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import FINAL_STATES, WAITING_STATES, Message, State, Turn
from bullwork.model.transitions import Finish, Hold, Outcome, Requeue
from bullwork.support.bridge import cancel_and_wait, wait_for_event

T = TypeVar("T")
V = TypeVar("V")

# One exchange drops at most this many batches of outdated messages.
_MOST_ROUNDS = 10
# No store fails over or restarts in less time than this.
_SHORTEST_OUTAGE = 0.1


class SplitConsumer(Consumer):
    def __init__(self, outbox: Outbox, subscriber: Subscriber, store: Broker) -> None:
        self._outbox = outbox
        self._store = store
        self._ledger = outbox.ledger
        self._subscriber = subscriber
        self._transport = outbox.transport.consumer(replace(subscriber, has_store=True))
        self.depth = self._transport.depth
        self._claims = itertools.count()
        self._prefetch = PrefetchGrowth()
        #: By token, which one batch of one queue shares: each unsettled job's message as it came, by id.
        self._held: dict[str, dict[str, Message]] = {}
        #: By token: when the batch was claimed, and all its ids.
        self._batches: dict[str, tuple[float, list[str]]] = {}
        #: Messages that came while the store could not be reached, under the token that was tried.
        self._unclaimed: list[tuple[str, list[Message]]] = []
        #: Since when each lease has been seen expired, by token and end.
        self._suspects: dict[tuple[str, float], float] = {}
        self._audits = [Audit(outbox, queue) for queue in subscriber.queues]
        self._has_backlog = False
        self._lines = LineRelease(outbox, subscriber, store.clock)
        self._waiting: asyncio.Task[None] | None = None

    async def open(self) -> list[str]:
        known = Write(QUEUES, dict.fromkeys(self._subscriber.queues, b"0"), keep_existing=True)
        await self._ledger.write([EVEN_IF_FULL, known])
        await self._announce_ttl()
        warnings = [*await self._transport.open(), *await self._store.warnings()]
        self._lines.open()
        return warnings

    async def exchange(self, outcomes: Sequence[Outcome], want: int) -> Exchange:
        refused: list[Outcome] = []
        revoked: list[Outcome] = []
        for queue, own in _grouped((outcome.message.queue, outcome) for outcome in outcomes).items():
            unstored = await self._settle(queue, own)
            refused += unstored.refused
            revoked += unstored.revoked
        still_held = {id(outcome) for outcome in revoked}
        await self._acknowledge([each for each in outcomes if id(each) not in still_held] if revoked else outcomes)
        deliveries: list[Message] = []
        more = more_lines = False
        try:
            more_lines = want > 0 and await self._lines.let_out(want)
            for _ in range(_MOST_ROUNDS):
                if not (more := len(deliveries) < want and await self._claim(want, deliveries)):
                    break
                # Another round could bring a whole batch of bytes on top of these.
                if sum([len(message.data) for message in deliveries]) >= MAX_BATCH_BYTES // 4:
                    break
        except BrokerUnavailable:
            # An outage of the broker must not make stored outcomes look unsaved. The next wait reports it.
            if not (outcomes or deliveries):
                raise
        if want:
            self._has_backlog = more or len(deliveries) == want
        return Exchange(deliveries, refused, more or more_lines, revoked, owed(outcomes, refused), self._lines.rules)

    async def wait(self, timeout: float) -> None:
        if self._unclaimed:
            return
        deadline, changed = time.monotonic() + timeout, self._lines.changed
        # When a line ends this wait, the transport's goes on for the next: cancelling it could cost a channel.
        if self._waiting is None or self._waiting.done():
            self._waiting = asyncio.create_task(self._transport.wait(timeout))
            self._waiting.add_done_callback(self._on_wait_over)
        waiting = self._waiting
        try:
            while not waiting.done() and (left := min(self._lines.idle_time(), deadline - time.monotonic())) > 0:
                changed.clear()
                await wait_for_event(changed, left)
        except asyncio.CancelledError:
            self._waiting = None
            waiting.cancel()
            raise
        if waiting.done() and not waiting.cancelled():
            waiting.result()

    async def renew(self, deliveries: Sequence[Message]) -> Renewal:
        renewal, writes = Renewal(), []
        for queue, messages in _grouped((message.queue, message) for message in deliveries).items():
            await load_jobs_of(change := Change(self._ledger, queue), messages)
            tokens = list({message.token for message in messages})
            stored = dict(zip(tokens, await self._ledger.get(change.groups.leases, *tokens), strict=True))
            leases: dict[str, dict[str, float]] = {}
            for message in messages:
                entry, token = change.entries.get(message.id), message.token
                if is_claim_lost(change, message):
                    continue  # Its outcome will be taken all the same.
                if entry is None or entry.token != token or entry.state is not State.STARTED:
                    renewal.lost.append(message)
                    continue
                if entry.revoked:
                    renewal.revoked.append(message)
                if token not in leases:
                    # Settled jobs stay and run out, since a store that has gone back may have them as started.
                    leases[token] = read_lease(stored[token]) or {}
                leases[token][message.id] = change.now + self._subscriber.lease
            # Compared, so that a lease that has just been given up is not written back.
            writes += [Write(change.groups.leases, {t: encode(ends)}, {t: stored[t]}) for t, ends in leases.items()]
        if writes:
            await self._ledger.write([EVEN_IF_FULL, *writes])
        return renewal

    async def recover(self, grace: float) -> int:
        suspects: dict[tuple[str, float], float] = {}
        watched = 0
        for queue in self._subscriber.queues:
            watched += await self._recover(queue, grace, suspects)
        self._suspects = suspects
        await self._transport.recover(grace)
        watched += sum([await self._outbox.resend(queue) for queue in self._subscriber.queues])
        return watched + sum([await audit.step(has_backlog=self._has_backlog) for audit in self._audits])

    async def close(self) -> None:
        await self._lines.close()
        if self._waiting is not None:
            await cancel_and_wait(self._waiting)
        await self._transport.close()

    def _on_wait_over(self, waiting: asyncio.Task[None]) -> None:
        if not waiting.cancelled():
            waiting.exception()  # Otherwise asyncio logs it, if nobody is waiting any more.
        self._lines.changed.set()

    async def _announce_ttl(self) -> None:
        ttl, queues = self._outbox.result_ttl or 0.0, self._subscriber.queues
        while shorter := [
            Write(LONGEST_TTLS, {queue: b"%r" % ttl}, {queue: stored})
            for queue, stored in zip(queues, await self._ledger.get(LONGEST_TTLS, *queues), strict=True)
            if read_time(stored) < ttl
        ]:
            await self._ledger.write([EVEN_IF_FULL, *shorter])

    async def _recover(self, queue: str, grace: float, suspects: dict[tuple[str, float], float]) -> int:
        group, watched = Groups(queue).leases, 0
        if not (leases := await self._ledger.items(group)):
            return 0
        now = await self._ledger.now()
        for token, stored in leases.items():
            ends = await self._outbox.lease(queue, token, stored)
            if ends and min(ends.values()) >= now:
                continue
            expired = [id for id, end in ends.items() if end < now]
            await (change := Change(self._ledger, queue)).load(expired)
            owned = [id for id, each in change.entries.items() if (each.state, each.token) == (State.STARTED, token)]
            key = (token, max([ends[id] for id in expired], default=0.0))
            since = suspects[key] = self._suspects.get(key, time.monotonic())
            if owned and (key not in self._suspects or time.monotonic() < since + grace):
                watched += len(owned)
                continue
            await self._outbox.redeliver(queue, token, owned)
            rest = {id: end for id, end in ends.items() if end >= now}
            lease = Write(group, {token: encode(rest) if rest else None}, {token: stored})
            await self._ledger.write([EVEN_IF_FULL, lease])
        return watched

    async def _claim(self, want: int, deliveries: list[Message]) -> bool:
        """Adds to `deliveries`. True if it is worth asking for more."""
        # Taken at once, since another exchange may run while this one waits for the store.
        batches, self._unclaimed = self._unclaimed, []
        more, had = bool(batches), len(deliveries)
        dropped: list[Message] = []
        if not batches:
            brought = await self._transport.exchange((), self._prefetch.widened(want - had))
            arrived, more = brought.deliveries, brought.more
            if len(arrived) > want - had:
                arrived, dropped = await self._thin_out(arrived, want - had)
            for messages in _grouped((message.queue, message) for message in arrived).values():
                batches.append((self._new_token(), messages))
        outdated: list[Message] = []
        try:
            while batches and (room := want - len(deliveries)):
                token, messages = batches[0]
                if len(messages) > room:
                    # If the first try was stored after all, its lease runs out and those jobs are recovered.
                    batches[:1] = [(self._new_token(), messages[:room]), (self._new_token(), messages[room:])]
                    continue
                change, started = await self._outbox.change(messages[0].queue, partial(self._start, token, messages))
                del batches[0]
                if started:
                    self._held[token], self._batches[token] = started, (time.monotonic(), list(started))
                    deliveries += _deliveries(change, token, started.values())
                if len(started) < len(messages):
                    await self._send_spares(change, messages)
                    outdated += [message for message in messages if started.get(message.id) is not message]
        finally:
            self._unclaimed += batches
            if outdated:
                await self._transport.exchange([Finish(message, State.SUCCESS) for message in outdated], 0)
        self._prefetch.note(dropped + outdated, found_job=len(deliveries) > had)
        return more or bool(dropped or outdated)

    async def _thin_out(self, arrived: list[Message], room: int) -> tuple[list[Message], list[Message]]:
        """Drops the messages that start no job, and gives back those without room. Returns the kept and the dropped."""
        kept: list[Message] = []
        dropped: list[Message] = []
        try:
            for queue, messages in _grouped((message.queue, message) for message in arrived).items():
                change, _ = await self._outbox.change(queue, partial(_join_lines, messages))
                await self._send_spares(change, messages)
                dropped += [message for message in messages if is_outdated(change, message)]
            gone = {message.token for message in dropped}
            kept = [message for message in arrived if message.token not in gone][:room]
        finally:
            dealt_with = {message.token for message in kept + dropped}
            back = [Requeue(each, front=True) for each in arrived if each.token not in dealt_with]
            await self._transport.exchange([*(Finish(message, State.SUCCESS) for message in dropped), *back], 0)
        return kept, dropped

    async def _send_spares(self, change: Change, messages: Sequence[Message]) -> None:
        if change.unsent:
            # A batch may also have a message of an earlier job with the same id.
            own = [
                each
                for each in messages
                if (entry := change.entries.get(each.id)) and entry.enqueued_at == each.enqueued_at
            ]
            await self._outbox.dispatch_at_hand(change, own)

    def _new_token(self) -> str:
        return f"{self._subscriber.holder}:{next(self._claims):x}"

    async def _start(self, token: str, messages: Sequence[Message], change: Change) -> dict[str, Message]:
        await _join_lines(messages, change)
        # A message leaves out its history if it would be too large with it.
        histories = [f"h:{message.id}" for message in messages if message.retries and not message.history]
        await change.fetch([*histories, *keys_of([entry.line for entry in change.entries.values()])])
        started: dict[str, Message] = {}
        for message in messages:
            id, entry, (store, generation) = message.id, change.entries.get(message.id), stamp_of(message)
            if entry is not None and entry.enqueued_at < message.enqueued_at and id not in started:
                # The id has passed to a newer job. If this store let that happen, the older one had ended.
                await change.load_tombstones([message])
                if entry.state in FINAL_STATES or (store == change.store and not change.has_deleted(message)):
                    await change.forget([id])
                    entry = None
            if is_outdated(change, message):
                continue
            if store == change.store and (entry is None or generation > entry.generation):
                change.resend_all(message)
            if entry is None:
                # Its producer has no store or another one, or this one has lost it. It is a job all the same.
                entry = change.add(message, State.PENDING, generation)
            if entry.enqueued_at != message.enqueued_at or id in started:
                continue
            if entry.state in WAITING_STATES:
                change.move(id, State.STARTED)
                entry.token, entry.started_at, entry.generation = token, change.now, generation
            if entry.token == token:
                started[id] = message
        if started:
            ends = dict.fromkeys(started, change.now + self._subscriber.lease)
            change.indexes.append(Write(change.groups.leases, {token: encode(ends)}))
        return started

    async def _settle(self, queue: str, outcomes: list[Outcome]) -> Unstored:
        async def work(change: Change) -> Unstored:
            unstored = await store_outcomes(outcomes, change)
            # More jobs put off than there are slots: the worker is skipping a throttled backlog to reach what is
            # behind it. Those jobs are woken by id, so nobody is waiting for their messages.
            if len(change.unsent) > self._subscriber.concurrency and all(
                outcome.state is State.SCHEDULED and not isinstance(outcome, Hold)
                for outcome in outcomes
                if not outcome.state.is_final
            ):
                change.unsent_key += PARKED
            return unstored

        change, unstored = await self._outbox.change(queue, work)
        if any(isinstance(outcome, Hold) for outcome in outcomes):
            # The next claim reads the rules anew, and does not depend on the bus.
            self._lines.expect(Hint(queue, True, change.hint.due_at if change.hint else None))
        if change.unsent and not change.unsent_key.endswith(PARKED):
            front = {each.message.id for each in outcomes if isinstance(each, Requeue) and each.front}
            await self._outbox.dispatch_at_hand(change, [outcome.message for outcome in outcomes], front)
        return unstored

    async def _acknowledge(self, outcomes: Sequence[Outcome]) -> None:
        """Only after the store has the outcomes. Whatever fails here, a later look mends."""
        messages: list[Outcome] = []
        leases: list[Write] = []
        discarded: list[Message] = []
        earlier: list[tuple[str, str, list[str]]] = []
        for outcome in outcomes:
            message = outcome.message
            if (held := self._held.get(message.token)) and (original := held.pop(message.id, None)):
                messages.append(Finish(original, State.SUCCESS))
                if not held:
                    del self._held[message.token]
                    claimed_at, ids = self._batches.pop(message.token)
                    if len(ids) > 1 and time.monotonic() > claimed_at + _SHORTEST_OUTAGE:
                        earlier.append((message.queue, message.token, ids))
                    leases.append(Write(Groups(message.queue).leases, {message.token: None}))
            if message.options.discard and outcome.state is State.SUCCESS:
                discarded.append(message)
        with suppress(BrokerUnavailable):
            if messages:
                await self._transport.exchange(messages, 0)
            # If the store went back while a batch ran, some of its jobs are started again, and are losing their lease.
            for queue, token, ids in earlier:
                await self._outbox.redeliver(queue, token, ids, counted=False)
            if leases:
                await self._ledger.write(leases)
            for queue, ids in _grouped((message.queue, message.id) for message in discarded).items():
                await self._outbox.change(queue, partial(discard, ids))


async def _join_lines(messages: Sequence[Message], change: Change) -> None:
    """Loads the messages' jobs. It holds the new ones whose line has jobs, and renews the spare messages of those
    that are still held. Both outdate the message at hand."""
    await load_jobs_of(change, messages, keys_of([message.options.line for message in messages]))
    for message in messages:
        entry, line = change.entries.get(message.id), message.options.line
        if entry is None or not (line or entry.line) or entry.state not in WAITING_STATES or message.options.fault:
            continue
        if (entry.enqueued_at, entry.generation) != (message.enqueued_at, stamp_of(message)[1]):
            continue
        if entry.is_held:
            change.renew_spare(message.id)
        elif line and entry.line is None and entry.started_at is None and change.line(line).size:
            change.hold(message.id, line)


def _deliveries(change: Change, token: str, messages: Iterable[Message]) -> list[Message]:
    deliveries = []
    for message in messages:
        entry = change.entries[message.id]
        turn = None if entry.line is None else Turn(entry.line, entry.place, not change.line(entry.line).size)
        history = message.history or (read_history(change.read.get(f"h:{message.id}")) if entry.retries else ())
        deliveries.append(
            Message(
                message.id, message.task, message.queue, message.data, message.enqueued_at, message.options, token,
                entry.eta, entry.retries, entry.redeliveries, entry.requeues, history, entry.revoked, turn,
            )
        )  # fmt: skip
    return deliveries


def _grouped(pairs: Iterable[tuple[T, V]]) -> dict[T, list[V]]:
    groups = defaultdict[T, list[V]](list)
    for key, item in pairs:
        groups[key].append(item)
    return groups
