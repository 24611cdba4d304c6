"""A worker's side of PostgreSQL: settling and claiming a batch is one transaction, and one round trip."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from operator import itemgetter

import msgspec

from bullwork.brokers.contracts import Broker, Consumer, Exchange, Renewal, Subscriber
from bullwork.brokers.postgres import keys
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.floors import Claim, Floors, Start
from bullwork.brokers.postgres.link import Link
from bullwork.brokers.postgres.settling import Settlement
from bullwork.brokers.postgres.statements import Rows, call_of, restored
from bullwork.brokers.postgres.waiting import IdleWaiter
from bullwork.brokers.slicing import grouped
from bullwork.brokers.sql import ranks
from bullwork.brokers.sql.rows import to_message
from bullwork.model.message import Message, Turn
from bullwork.model.transitions import Outcome

# A claimed row ends with its queue's number in the request, its rank, its position and its turn.
_rank, _place = itemgetter(-4, -3), itemgetter(-4, -3, -2)
_read_claim = msgspec.json.Decoder(Claim).decode


class _Request(msgspec.Struct):
    queues: list[int]
    want: int
    token: str
    lease: float
    floors: dict[int, list[tuple[int, float, float]]]
    due_from: float
    #: The settle in the same transaction has taken one.
    has_lines_lock: bool
    #: The tokens of earlier claims whose replies never came.
    unanswered: list[str]


class PostgresConsumer(Consumer):
    depth = 2

    def __init__(self, client: Client, broker: Broker, subscriber: Subscriber) -> None:
        self._client = client
        self._broker = broker
        self._subscriber = subscriber
        self._queues = {queue.number: queue for queue in map(client.queue, subscriber.queues)}
        self._names = {number: queue.name for number, queue in self._queues.items()}
        self._numbers = list(self._queues)
        self._claims = itertools.count()
        self._unanswered: set[str] = set()
        self._floors = Floors(self._numbers)
        self._waiter: IdleWaiter | None = None

    async def open(self) -> list[str]:
        await self._client.call("list_queues", self._client.namespace, self._subscriber.queues)
        self._idle_waiter()
        return await self._broker.warnings()

    async def exchange(self, outcomes: Sequence[Outcome], want: int) -> Exchange:
        kept = ranks.kept_for(self._broker.result_ttl)
        settlement = Settlement(self._client, outcomes, kept) if outcomes else None

        async def attempt(link: Link) -> Exchange:
            statements = [settlement.statement] if settlement else []
            if not want:
                if ordered := {each.message.queue for each in outcomes if each.message.options.order_key is not None}:
                    statements.append(call_of("unblock_queues", [self._client.queue(name).number for name in ordered]))
                return _settled(settlement, await link.ask(statements) if statements else [])
            if self._unanswered:
                self._floors.look_from_head()
            start = self._floors.start()
            request = self._request(want, start, has_lines_lock=bool(settlement and settlement.locks_lines))
            try:
                answers = await link.ask([*statements, call_of("claim", request)])
            except BaseException:
                self._unanswered.add(request.token)
                raise
            self._unanswered.difference_update(request.unanswered)
            return self._deliver(_settled(settlement, answers), answers[-1], start, request)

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
        return int(await self._client.value("recover", self._numbers, grace))

    async def close(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            await waiter.close()

    def _idle_waiter(self) -> IdleWaiter:
        if self._waiter is None:
            self._waiter = IdleWaiter(self._client, list(self._queues.values()), self._floors.look_from_head)
        return self._waiter

    def _request(self, want: int, start: Start, *, has_lines_lock: bool) -> _Request:
        if self._waiter is not None:
            self._waiter.claiming()
        token, lease = f"{self._subscriber.holder}:{next(self._claims):x}", self._subscriber.lease
        return _Request(
            self._numbers, want, token, lease, start.floors, start.due_from, has_lines_lock, list(self._unanswered)
        )

    def _deliver(self, result: Exchange, rows: Rows, start: Start, request: _Request) -> Exchange:
        claim, names = _read_claim(rows.pop()[-1]), self._names
        rows.sort(key=_place)  # It costs the server more.
        in_order = list(names.values())
        result.deliveries = deliveries = [to_message(in_order[row[-4]], row) for row in rows]
        for message, row in zip(deliveries, rows, strict=True):
            message.token = request.token
            if row[-1] is not None:
                place, _, line = row[-1].partition(" ")
                message.turn = Turn(keys.line_named(line), int(place), is_last=line not in claim.holding)
        result.rules = {
            (names[int(group.partition(":")[0], 16)], keys.group_named(group)): restored(rule)
            for group, rule in claim.rules.items()
        }
        # Only the ranks of priorities have the rising positions that floors rely on.
        taken = [(self._numbers[nth], rank) for nth, rank in set(map(_rank, rows)) if rank <= ranks.NO_PRIORITY]
        self._floors.note(start, claim, taken)
        if deliveries and self._waiter is not None:
            self._waiter.was_busy()
        if len(deliveries) < request.want:
            result.more = claim.stopped_at is not None
            if self._subscriber.burst and not start.is_from_head:
                self._floors.look_from_head()
                result.more = True
        return result


def _settled(settlement: Settlement | None, answers: Sequence[Rows]) -> Exchange:
    return settlement.exchange(answers[0][0][0]) if settlement else Exchange([])
