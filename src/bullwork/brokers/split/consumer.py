"""A worker's side of a transport and a store.

The store decides who owns a job, so a job keeps running if the connection that brought it closes. Its message may then
come again, and is dropped.
"""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from bullwork.brokers.contracts import (
    EVEN_IF_FULL,
    MAX_BATCH_BYTES,
    Broker,
    Consumer,
    Exchange,
    Renewal,
    Subscriber,
    Write,
)
from bullwork.brokers.prefetch_growth import PrefetchGrowth
from bullwork.brokers.slicing import grouped
from bullwork.brokers.split.audit import Audit
from bullwork.brokers.split.change import Change
from bullwork.brokers.split.entries import LONGEST_TTLS, QUEUES, Groups
from bullwork.brokers.split.leases import Leases
from bullwork.brokers.split.line_index import Hint
from bullwork.brokers.split.line_release import LineRelease
from bullwork.brokers.split.outbox import Outbox
from bullwork.brokers.split.reading import read_time
from bullwork.brokers.split.settling import Unstored, discard, owed, store_outcomes
from bullwork.brokers.split.stamps import is_outdated
from bullwork.brokers.split.starting import deliveries_of, join_lines, start_jobs
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import Message, State
from bullwork.model.transitions import Finish, Hold, Outcome, Requeue
from bullwork.support.bridge import cancel_and_wait, wait_for_event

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
        #: The messages of unsettled jobs as they came, by token and id. A batch from one queue shares a token.
        self._held: dict[str, dict[str, Message]] = {}
        #: For each token, when its batch was claimed and all the ids that it had.
        self._batches: dict[str, tuple[float, list[str]]] = {}
        #: Messages that came while the store could not be reached, under the token that was tried.
        self._unclaimed: list[tuple[str, list[Message]]] = []
        self._leases = Leases(outbox, subscriber)
        self._audits = {queue: Audit(outbox, queue) for queue in subscriber.queues}
        self._positions = {queue: position for position, queue in enumerate(self._audits)}
        #: The position of the first queue in which the latest claim may have left ready jobs.
        self._backlog_from = len(self._audits)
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
        for queue, own in grouped((outcome.message.queue, outcome) for outcome in outcomes).items():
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
        if want and (more or len(deliveries) == want):
            # A claim reaches a queue only after it has emptied the earlier ones.
            self._backlog_from = self._positions[deliveries[-1].queue] if deliveries else 0
        elif want:
            self._backlog_from = len(self._audits)
        return Exchange(deliveries, refused, more or more_lines, revoked, owed(outcomes, refused), self._lines.rules)

    async def wait(self, timeout: float) -> None:
        if self._unclaimed:
            return
        deadline, changed = time.monotonic() + timeout, self._lines.changed
        # If a line ends this wait, the transport's wait is kept for the next call. Cancelling it could close a channel.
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
        return await self._leases.renew(deliveries)

    async def recover(self, grace: float) -> int:
        watched = await self._leases.recover(grace)
        await self._transport.recover(grace)
        failure = None
        for position, (queue, audit) in enumerate(self._audits.items()):
            try:
                watched += await self._outbox.resend(queue)
                watched += await audit.step(has_backlog=position >= self._backlog_from)
            except BrokerUnavailable as error:
                # One queue that takes no messages must not keep the others from being repaired.
                failure = error
        if failure is not None:
            raise failure
        return watched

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

    async def _claim(self, want: int, deliveries: list[Message]) -> bool:
        """Adds to `deliveries`. Returns True if it is worth asking for more."""
        # These are taken before any await, since another exchange may run while this one waits for the store.
        batches, self._unclaimed = self._unclaimed, []
        more, had = bool(batches), len(deliveries)
        dropped: list[Message] = []
        if not batches:
            brought = await self._transport.exchange((), self._prefetch.widened(want - had))
            arrived, more = brought.deliveries, brought.more
            if len(arrived) > want - had:
                arrived, dropped = await self._drop_outdated(arrived, want - had)
            for messages in grouped((message.queue, message) for message in arrived).values():
                batches.append((self._new_token(), messages))
        outdated: list[Message] = []
        try:
            while batches and (room := want - len(deliveries)):
                token, messages = batches[0]
                if len(messages) > room:
                    # If the first try was stored after all, its lease runs out and those jobs are recovered.
                    batches[:1] = [(self._new_token(), messages[:room]), (self._new_token(), messages[room:])]
                    continue
                change, started = await self._outbox.change(
                    messages[0].queue, partial(start_jobs, token, self._subscriber.lease, messages)
                )
                del batches[0]
                if started:
                    self._held[token], self._batches[token] = started, (time.monotonic(), list(started))
                    deliveries += deliveries_of(change, token, started.values())
                if len(started) < len(messages):
                    await self._send_spares(change, messages)
                    outdated += [message for message in messages if started.get(message.id) is not message]
        finally:
            self._unclaimed += batches
            if outdated:
                await self._transport.exchange([Finish(message, State.SUCCESS) for message in outdated], 0)
        self._prefetch.note(dropped + outdated, found_job=len(deliveries) > had)
        return more or bool(dropped or outdated)

    async def _drop_outdated(self, arrived: list[Message], room: int) -> tuple[list[Message], list[Message]]:
        """Drops the messages that start no job, and gives back those without room. Returns the kept and the dropped."""
        kept: list[Message] = []
        dropped: list[Message] = []
        try:
            for queue, messages in grouped((message.queue, message) for message in arrived).items():
                change, _ = await self._outbox.change(queue, partial(join_lines, messages))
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
            await self._outbox.dispatch_messages(change, own)

    def _new_token(self) -> str:
        return f"{self._subscriber.holder}:{next(self._claims):x}"

    async def _settle(self, queue: str, outcomes: list[Outcome]) -> Unstored:
        change, unstored = await self._outbox.change(queue, partial(store_outcomes, outcomes))
        if any(isinstance(outcome, Hold) for outcome in outcomes):
            # The next claim reads the rules anew, and does not depend on the bus.
            self._lines.expect(Hint(queue, True, change.hint.due_at if change.hint else None))
        if change.unsent:
            front = {each.message.id for each in outcomes if isinstance(each, Requeue) and each.front}
            await self._outbox.dispatch_messages(change, [outcome.message for outcome in outcomes], front)
        return unstored

    async def _acknowledge(self, outcomes: Sequence[Outcome]) -> None:
        """Acknowledges the messages of stored outcomes, and deletes the leases and jobs that are no longer needed.

        A failure here does no harm. The messages come again and are dropped, and the leases and jobs expire.
        """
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
            # If the store went back to a snapshot while a batch ran, it may show settled jobs of that batch as started.
            # Nobody would recover them once the batch's lease is deleted.
            for queue, token, ids in earlier:
                await self._outbox.redeliver(queue, token, ids, counted=False)
            if leases:
                await self._ledger.write(leases)
            for queue, ids in grouped((message.queue, message.id) for message in discarded).items():
                await self._outbox.change(queue, partial(discard, ids))
