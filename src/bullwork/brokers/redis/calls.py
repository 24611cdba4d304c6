"""Running scripts on queues: with their keys declared, and a bounded amount at a time."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Sequence
from typing import Any

from bullwork.brokers.contracts import MAX_BATCH
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.scripts import script
from bullwork.brokers.slicing import grouped, slices

# Each declared key takes Redis some time, and a worker on very many queues would pay that with every claim.
_MOST_QUEUES_DECLARED = 10
_NAMES_PER_CALL = 100


def declared_keys(name: str, bases: Sequence[str]) -> tuple[bytes, ...]:
    """The keys with fixed names that the script uses. It finds the keys of jobs only as it runs."""
    if len(bases) == 1:
        return _keys_of(name, bases[0])
    return tuple(key for base in bases[:_MOST_QUEUES_DECLARED] for key in _keys_of(name, base))


@functools.lru_cache(maxsize=4096)
def _keys_of(name: str, base: str) -> tuple[bytes, ...]:
    return tuple((base + key).encode() for key in script(name).keys)


def run_on_queue(client: Client, name: str, base: str, *values: Any) -> Awaitable[Any]:
    """For a script whose input starts with the queue's base."""
    return client.run(name, base, base, *values, keys=_keys_of(name, base))


async def run_on_ids(client: Client, name: str, queue: str, ids: Sequence[str], *values: Any) -> int:
    """For a script that may stop before its last id. Calls it again with the rest, and adds up its counts."""
    base, total, done = client.base(queue), 0, 0
    while done < len(ids):
        count, taken = await run_on_queue(client, name, base, ids[done : done + MAX_BATCH], *values)
        total, done = total + count, done + taken
    return total


async def ask_queues(client: Client, name: str, queues: Sequence[str], names: Sequence[str] = ()) -> list[Any]:
    """Returns an answer for each queue. The script takes bases and names of keys, and may stop before its last base.

    One call reaches many queues, except in a cluster, where it reaches those of one slot.
    """
    bases = [client.base(queue) for queue in queues]
    by_slot = grouped((client.topology.slot(base), base) for base in bases)
    answers: dict[str, Any] = {}
    for left in by_slot.values():
        while some := left[:MAX_BATCH]:
            named = [base + key for base in some[:_MOST_QUEUES_DECLARED] for key in names]
            keys = [*declared_keys(name, some), *(key.encode("utf-8", "surrogateescape") for key in named)]
            replies = await client.run(name, some[0], some, names, keys=keys)
            answers.update(zip(some, replies, strict=False))
            del left[: len(replies)]
    return [answers[base] for base in bases]


async def queues_with_any(client: Client, queues: Sequence[str], names: Sequence[str]) -> list[str]:
    """Those of the queues that have a key, such as a job's, with one of these names."""
    found: set[str] = set()
    for some in slices(names, _NAMES_PER_CALL):
        answers = await ask_queues(client, "has_any", queues, some)
        found.update(queue for queue, has_any in zip(queues, answers, strict=True) if has_any)
    return [queue for queue in queues if queue in found]
