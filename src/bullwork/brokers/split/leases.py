"""Renews one worker's leases in the store, and takes back the jobs of workers whose leases have ended."""

from __future__ import annotations

import time
from collections.abc import Sequence

from bullwork.brokers.contracts import EVEN_IF_FULL, Renewal, Subscriber, Write
from bullwork.brokers.slicing import grouped
from bullwork.brokers.split.change import Change
from bullwork.brokers.split.entries import Groups
from bullwork.brokers.split.outbox import Outbox, read_lease
from bullwork.brokers.split.settling import is_claim_lost
from bullwork.brokers.split.stamps import load_jobs_of
from bullwork.brokers.split.transaction import encode
from bullwork.model.message import Message, State


class Leases:
    def __init__(self, outbox: Outbox, subscriber: Subscriber) -> None:
        self._outbox = outbox
        self._ledger = outbox.ledger
        self._subscriber = subscriber
        #: When this worker first saw that each lease had expired, by its token and the time at which it ended.
        self._expired_since: dict[tuple[str, float], float] = {}

    async def renew(self, deliveries: Sequence[Message]) -> Renewal:
        renewal, writes = Renewal(), []
        for queue, messages in grouped((message.queue, message) for message in deliveries).items():
            await load_jobs_of(change := Change(self._ledger, queue), messages)
            tokens = list({message.token for message in messages})
            stored = dict(zip(tokens, await self._ledger.get(change.groups.leases, *tokens), strict=True))
            leases: dict[str, dict[str, float]] = {}
            for message in messages:
                entry, token = change.entries.get(message.id), message.token
                if is_claim_lost(change, message):
                    continue  # The store will accept its outcome all the same.
                if entry is None or entry.token != token or entry.state is not State.STARTED:
                    renewal.lost.append(message)
                    continue
                if entry.revoked:
                    renewal.revoked.append(message)
                if token not in leases:
                    # Settled jobs stay in the lease and expire, since a restored snapshot may show them as started.
                    leases[token] = read_lease(stored[token]) or {}
                leases[token][message.id] = change.now + self._subscriber.lease
            # Each write is conditional, so that a lease that has just been given up is not written back.
            writes += [Write(change.groups.leases, {t: encode(ends)}, {t: stored[t]}) for t, ends in leases.items()]
        if writes:
            await self._ledger.write([EVEN_IF_FULL, *writes])
        return renewal

    async def recover(self, grace: float) -> int:
        expired_since: dict[tuple[str, float], float] = {}
        watched = 0
        for queue in self._subscriber.queues:
            watched += await self._recover(queue, grace, expired_since)
        self._expired_since = expired_since
        return watched

    async def _recover(self, queue: str, grace: float, expired_since: dict[tuple[str, float], float]) -> int:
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
            since = expired_since[key] = self._expired_since.get(key, time.monotonic())
            if owned and (key not in self._expired_since or time.monotonic() < since + grace):
                watched += len(owned)
                continue
            await self._outbox.redeliver(queue, token, owned)
            rest = {id: end for id, end in ends.items() if end >= now}
            lease = Write(group, {token: encode(rest) if rest else None}, {token: stored})
            await self._ledger.write([EVEN_IF_FULL, lease])
        return watched
