"""The contract for keys on Redis. ready.lua, rounds.lua and orders.lua keep their rules."""

from __future__ import annotations

from collections.abc import Sequence

from bullwork.brokers.contracts import MAX_BATCH, KeyBacklog, Keys
from bullwork.brokers.contracts.keys import with_keys_of
from bullwork.brokers.redis.bull import layout
from bullwork.brokers.redis.calls import ask_queues, run_on_queue
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.scripts import text
from bullwork.brokers.slicing import slices
from bullwork.model.debounce import likeness
from bullwork.model.message import Message, Options

# The most jobs that are counted in each of the keys in which jobs wait.
_MOST_COUNTED = 1_000_000


class RedisKeys(Keys):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def backlogs(self, queue: str, limit: int) -> list[KeyBacklog]:
        found: dict[tuple[bytes, bytes], KeyBacklog] = {}
        base = self._client.base(queue)
        for source in ("bw:fair", "delayed", "wait"):
            for offset in range(0, _MOST_COUNTED, MAX_BATCH):
                read, tallies = await run_on_queue(self._client, "key_backlogs", base, source, offset, MAX_BATCH)
                for kind, key, count, since in tallies:
                    backlog = found.setdefault((kind, key), KeyBacklog(kind.decode(), text(key), 0, since / 1000))
                    backlog.waiting += count
                    backlog.waiting_since = min(backlog.waiting_since, since / 1000)
                if read < MAX_BATCH:
                    break
        return list(found.values())

    async def rules(self, queues: Sequence[str]) -> list[list[str]]:
        return [[*map(text, rules)] for rules in await ask_queues(self._client, "key_rules", queues)]

    async def forget_rule(self, queue: str, rule: str) -> None:
        await run_on_queue(self._client, "forget_rule", self._client.base(queue), rule)

    async def rekey(self, messages: Sequence[Message]) -> None:
        for some in slices(messages, 250):
            base = self._client.base(some[0].queue)
            latest = await self._stop_merging(base, [each.id for each in some if each.options.debounce])
            changes = [_change_of(each, latest.get(each.id, each.options)) for each in some]
            await run_on_queue(self._client, "rekey", base, changes)

    async def _stop_merging(self, base: str, ids: Sequence[str]) -> dict[str, Options]:
        """Returns the jobs' options. A script cannot edit these, so no call may be merged until they are rewritten."""
        stored = await run_on_queue(self._client, "stop_merging", base, ids) if ids else []
        return {id: layout.read_options(*fields)[0] for id, fields in zip(ids, stored, strict=True)}


def _change_of(message: Message, stored: Options) -> list[object]:
    options = with_keys_of(message.options, stored)
    like = likeness(message.task, options) if options.debounce else None
    keys = (options.fair_key, options.order_key, options.key_rule, like)
    return [message.id, layout.marker(options), *(False if each is None else each for each in keys)]
