"""Jobs' histories, on PostgreSQL."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from bullwork.brokers.contracts import MAX_BATCH_BYTES, Append
from bullwork.brokers.postgres.client import Client

_read_lengths = msgspec.json.Decoder(dict[str, int]).decode


async def append(client: Client, queue: str, appends: Sequence[Append]) -> list[int]:
    """Does `Jobs.append`.

    A batch of plain steps takes a quicker function, and whatever that leaves out takes the general one.
    """
    key = client.queue(queue)
    keys = [key.prefix + each.id for each in appends]
    steps = {
        job: (each.key, each.value, each.token)
        for job, each in zip(keys, appends, strict=True)
        if each.token and not each.wakes and each.limit is None
    }
    lengths = _read_lengths(await client.value("append_steps", steps)) if len(steps) == len(appends) else {}
    others = [
        (job, each.key, each.value, each.token, each.wakes, each.limit)
        for job, each in zip(keys, appends, strict=True)
        if job not in lengths
    ]
    answers = iter(await client.column("append", key.number, others) if others else ())
    return [lengths[job] if job in lengths else next(answers) for job in keys]


async def read(client: Client, queue: str, wanted: Sequence[tuple[str, int]]) -> list[list[bytes]]:
    """Does `Jobs.histories`."""
    prefix = client.queue(queue).prefix
    found: list[list[bytes]] = [[] for _ in wanted]
    for index, value in await client.call("read_histories", [(prefix + id, n) for id, n in wanted], MAX_BATCH_BYTES):
        found[index].append(value)
    return found
