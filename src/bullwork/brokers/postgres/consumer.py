"""A worker's side of PostgreSQL: settling and claiming a batch is one transaction, and one round trip."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Sequence
from contextlib import nullcontext
from operator import itemgetter
from typing import Any

import msgspec

from bullwork.brokers.contracts import Broker, Consumer, Exchange, Renewal, Subscriber
from bullwork.brokers.postgres import names
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.connection import Connection
from bullwork.brokers.postgres.floors import MANY_ENTRIES, Claim, Floors, Start
from bullwork.brokers.postgres.queue_list import QueueList
from bullwork.brokers.postgres.settling import Settlement
from bullwork.brokers.postgres.statements import Rows, Statement, call_of, unescaped
from bullwork.brokers.postgres.waiting import IdleWaiter
from bullwork.brokers.slicing import grouped
from bullwork.brokers.sql import ranks
from bullwork.brokers.sql.rows import read_options, to_message
from bullwork.model.message import Message, Turn
from bullwork.model.transitions import Outcome

# A claimed row starts with its `Place`.
_rank, _place = itemgetter(0, 1), itemgetter(0, 1, 2)
#: What only some claimed jobs have: retries, redeliveries, requeues, failed attempts in hex, whether it is revoked,
#: what it waited for, and the line and place of its turn.
_Extras = tuple[int, int, int, str | None, bool, str | None, str | None, int | None]
_read_extras = msgspec.json.Decoder(_Extras).decode
_read_claim = msgspec.json.Decoder(Claim).decode


class PostgresConsumer(Consumer):
    depth = 2

    def __init__(self, client: Client, broker: Broker, subscriber: Subscriber) -> None:
        self._client = client
        self._broker = broker
        self._subscriber = subscriber
        self._queues = {queue.number: queue for queue in map(client.queue, subscriber.queues)}
        self._names = [queue.name for queue in self._queues.values()]
        self._numbers = list(self._queues)
        self._queue_list = QueueList(self._numbers)
        self._claims = itertools.count()
        #: The tokens of the claims whose replies never came.
        self._unanswered: set[str] = set()
        self._floors = Floors(self._numbers)
        self._waiter: IdleWaiter | None = None
        self._recover_at = 0.0
        #: Whether the latest claim saw lines of held jobs.
        self._has_lines = False
        self._one_claim = asyncio.Lock()

    async def open(self) -> list[str]:
        await self._client.call("list_queues", self._client.namespace, self._subscriber.queues)
        self._idle_waiter()
        return await self._broker.warnings()

    async def exchange(self, outcomes: Sequence[Outcome], want: int) -> Exchange:
        kept = ranks.kept_for(self._broker.result_ttl)
        settlement = Settlement(self._client, outcomes, kept) if outcomes else None

        async def attempt(connection: Connection) -> Exchange:
            statements = [settlement.statement] if settlement else []
            if not want:
                if ordered := {each.message.queue for each in outcomes if each.message.options.order_key is not None}:
                    statements.append(call_of("unblock_queues", [self._client.queue(name).number for name in ordered]))
                return _settled(settlement, await connection.execute(statements) if statements else [])
            if self._unanswered:
                self._floors.look_from_head()
            start, unanswered = self._floors.start(), list(self._unanswered)
            token = f"{self._subscriber.holder}:{next(self._claims):x}"
            claim = self._claim_statement(want, token, start, unanswered, bool(settlement and settlement.locks_lines))
            try:
                answers = await connection.execute([*statements, claim])
            except BaseException:
                self._unanswered.add(token)
                raise
            self._unanswered.difference_update(unanswered)
            return self._deliver(_settled(settlement, answers), answers[-1], start, want, token)

        # The replies of two connections can pass each other, and the jobs of a line must start in order.
        in_turn = want and (self._has_lines or (settlement and settlement.locks_lines))
        async with self._one_claim if in_turn else nullcontext():
            return await self._client.run(attempt)

    async def wait(self, timeout: float) -> None:
        await self._idle_waiter().wait(timeout)

    async def renew(self, deliveries: Sequence[Message]) -> Renewal:
        held = [(self._client.queue(message.queue).prefix + message.id, message) for message in deliveries]
        tokens = grouped((key, message.token) for key, message in held)
        rows = await self._client.call("renew", dict(tokens), self._subscriber.lease)
        owned = {(key, token): is_revoked for key, token, is_revoked in rows}
        return Renewal(
            [message for key, message in held if (key, message.token) not in owned],
            [message for key, message in held if owned.get((key, message.token))],
        )

    async def recover(self, grace: float) -> int:
        if (began := time.monotonic()) < self._recover_at:
            return 0
        [(watched, next_end, entries_read)] = await self._client.call("recover", self._numbers, grace)
        if entries_read > MANY_ENTRIES:
            # Recovery is slow now, so it rests until a lease can have ended. That is either one that it saw, or a later
            # one of the same length as ours.
            self._recover_at = began + min(next_end, self._subscriber.lease)
        return int(watched)

    async def close(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            await waiter.close()

    def _idle_waiter(self) -> IdleWaiter:
        if self._waiter is None:
            self._waiter = IdleWaiter(self._client, list(self._queues.values()), self._queue_list, self._floors)
        return self._waiter

    def _claim_statement(self, want: int, token: str, start: Start, unanswered: list[str], has_lock: bool) -> Statement:
        """functions/claiming.sql describes the request."""
        if self._waiter is not None:
            self._waiter.claiming()
        return self._queue_list.claim(
            {
                "want": want,
                "token": token,
                "lease": self._subscriber.lease,
                "floors": start.floors,
                "due_from": start.due_from,
                "has_lines_lock": has_lock,
                "unanswered": unanswered,
            }
        )

    def _deliver(self, result: Exchange, rows: Rows, start: Start, want: int, token: str) -> Exchange:
        claim, queues = _read_claim(rows.pop()[-1]), self._names
        if claim.narrowed_in is not None:
            self._queue_list.record_narrowing(claim.narrowed_in)
        rows.sort(key=_place)  # Sorting costs less here than in the server.
        result.deliveries = deliveries = [
            Message(id, task, queues[nth], data, enqueued_at, read_options(options), token, eta)
            if extras is None
            else _with_extras(queues[nth], (id, task, data, enqueued_at, options, token, eta), extras, claim)
            for nth, _, _, id, task, data, enqueued_at, options, eta, extras in rows
        ]
        result.rules = {
            (self._queues[int(group.partition(":")[0], 16)].name, names.group_named(group)): unescaped(rule)
            for group, rule in claim.rules.items()
        }
        self._has_lines = bool(result.rules)
        # Only the ranks of priorities have the rising positions that floors rely on.
        taken = [(self._numbers[nth], rank) for nth, rank in set(map(_rank, rows)) if rank <= ranks.NO_PRIORITY]
        self._floors.record(start, claim, taken, _place(rows[-1]) if rows else None)
        if deliveries and self._waiter is not None:
            self._waiter.was_busy()
        if len(deliveries) < want:
            result.more = claim.stopped_in is not None
            if self._subscriber.burst and not start.is_from_head:
                self._floors.look_from_head()
                result.more = True
        return result


def _with_extras(queue: str, cells: tuple[Any, ...], extras: str, claim: Claim) -> Message:
    *counters, history, is_revoked, wait, line, place = _read_extras(extras)
    message = to_message(queue, (*cells, *counters, history and bytes.fromhex(history), is_revoked, wait))
    if line is not None and place is not None:
        message.turn = Turn(names.line_named(line), place, is_last=line not in claim.holding)
    return message


def _settled(settlement: Settlement | None, answers: Sequence[Rows]) -> Exchange:
    return settlement.exchange(answers[0][0][0]) if settlement else Exchange([])
