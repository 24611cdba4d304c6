"""The contract for fair keys and order keys on PostgreSQL. functions/keys.sql keeps their rules."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from bullwork.brokers.contracts import KeyBacklog, Keys
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.slicing import grouped
from bullwork.model.debounce import likeness
from bullwork.model.message import Message


class PostgresKeys(Keys):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def backlogs(self, queue: str, limit: int) -> list[KeyBacklog]:
        rows = await self._client.call("key_backlogs", self._client.queue(queue).number, limit)
        return [KeyBacklog(*row) for row in rows]

    async def rules(self, queues: Sequence[str]) -> list[list[str]]:
        numbers = [self._client.queue(queue).number for queue in queues]
        rules = grouped((number, rule) for number, rule in await self._client.call("listed_key_rules", numbers))
        return [rules.get(number, []) for number in numbers]

    async def forget_rule(self, queue: str, rule: str) -> None:
        await self._client.call("forget_key_rule", self._client.queue(queue).number, rule)

    async def rekey(self, messages: Sequence[Message]) -> None:
        queue = self._client.queue(messages[0].queue)
        changes = [
            (
                queue.own(each.id),
                msgspec.json.encode(new := each.options),
                *map(queue.own, (new.fair_key, new.order_key)),
                likeness(each.task, new) if new.debounce else None,
            )
            for each in messages
        ]
        await self._client.call("rekey", queue.number, changes, {each.options.key_rule for each in messages} - {None})
