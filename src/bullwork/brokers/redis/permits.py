"""Permits on Redis: a hash for each limit, changed by one script."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Sequence

import msgspec

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Permits
from bullwork.brokers.contracts.permits import RATE_STEPS, Answer, Change
from bullwork.brokers.redis.bull.layout import milliseconds
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.slicing import grouped, slices_by_size
from bullwork.support.bridge import on_some_loop

# A cluster's limits are spread over this many slots, which is also the most calls that a batch needs at a time.
# It is part of the stored format: workers that disagreed would count one limit in two places.
_SHARDS = 8

_read_answers = msgspec.msgpack.Decoder(list[Answer]).decode


class RedisPermits(Permits):
    def __init__(self, client: Client) -> None:
        self._client = client
        is_cluster = client.address.mode == "cluster"
        self._bases = [client.base(f"@bullwork:{shard}") for shard in range(_SHARDS)] if is_cluster else [client.shared]

    async def change(self, changes: Sequence[Change], lease: float) -> list[Answer]:
        if len(self._bases) == 1:
            return await self._change(self._bases[0], changes, lease)
        return await on_some_loop(self._change_in_shards(changes, lease))

    async def renew_all(self, holder: str, lease: float) -> None:
        for base in self._bases:
            key = f"{base}{holder}:extension"
            await self._client.run("renew_permits", base, key, milliseconds(lease), keys=[key])

    async def _change_in_shards(self, changes: Sequence[Change], lease: float) -> list[Answer]:
        shards = [zlib.crc32(_name(change).encode("utf-8", "surrogateescape")) % _SHARDS for change in changes]
        by_shard = grouped(zip(shards, changes, strict=True))
        calls = [self._change(self._bases[shard], own, lease) for shard, own in by_shard.items()]
        answers = dict(zip(by_shard, map(iter, await asyncio.gather(*calls)), strict=True))
        return [next(answers[shard]) for shard in shards]

    async def _change(self, base: str, changes: Sequence[Change], lease: float) -> list[Answer]:
        answers: list[Answer] = []
        for some in slices_by_size(changes, _cost):
            keys = [f"{base}{_name(change)}:permits".encode("utf-8", "surrogateescape") for change in some]
            packed = list(map(_packed, some))
            reply = await self._client.run("permits", base, base, milliseconds(lease), RATE_STEPS, packed, keys=keys)
            answers += _read_answers(reply)
        return answers


def _name(change: Change) -> str:
    """The length keeps the group "a:b" apart from a key "b:…" of the group "a"."""
    return f"{len(change.group)}:{change.group}:{change.key}"


def _cost(change: Change) -> int:
    """A size in bytes, chosen so that one call carries about a batch of jobs."""
    return (len(change.returns) + len(change.requests)) * (MAX_BATCH_BYTES // MAX_BATCH)


def _packed(change: Change) -> tuple[object, ...]:
    rule = change.rule
    return rule.concurrency, rule.starts, milliseconds(rule.period), change.returns, change.requests
