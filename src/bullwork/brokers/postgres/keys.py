"""Fair keys and order keys on PostgreSQL. The SQL in functions/ applies their rules."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from bullwork.brokers.contracts import KeyBacklog, Keys
from bullwork.brokers.contracts.keys import with_keys_of
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.slicing import grouped
from bullwork.brokers.sql.rows import read_options
from bullwork.model.debounce import likeness
from bullwork.model.message import Message, Options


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
        latest = await self._stop_merging([queue.prefix + each.id for each in messages if each.options.debounce])
        changes = [
            (
                queue.prefixed(each.id),
                msgspec.json.encode(
                    new := with_keys_of(each.options, latest.get(queue.prefix + each.id, each.options))
                ),
                *map(queue.prefixed, (new.fair_key, new.order_key)),
                likeness(each.task, new) if new.debounce else None,
            )
            for each in messages
        ]
        await self._client.call("rekey", queue.number, changes, {each.options.key_rule for each in messages} - {None})

    async def _stop_merging(self, keys: Sequence[str]) -> dict[str, Options]:
        """Returns the jobs' options. SQL cannot edit these, so no call may be merged until they are rewritten."""
        rows = await self._client.call("stop_merging", keys) if keys else []
        return {key: read_options(options) for key, options in rows}
