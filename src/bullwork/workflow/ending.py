"""How a workflow ends, and how its entries go afterwards."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Mapping

from bullwork.brokers.contracts import Write
from bullwork.client.job import tell_of_revokes
from bullwork.model.message import Message
from bullwork.support.bridge import on_some_loop
from bullwork.workflow import status, store
from bullwork.workflow.nodes import Node
from bullwork.workflow.store import End, StoredWorkflow

# A batch shares a commit, and the batches of a slice share the wait for the network.
_REVOKE_BATCH = 25
# Redis frees an expired hash while every client waits, so a worker deletes larger workflows instead.
_LARGE = 5000
_TIME_TO_DELETE_LARGE = 3600.0


async def close(stored: StoredWorkflow, *, succeeded: bool) -> None:
    """Marks the end, and gives every entry its expiry. The index entries go last, as they ask for a repeat."""
    id, header = stored.id, stored.header
    is_first = stored.end is None
    end = stored.end = stored.end or End(stored.now, succeeded, stored.app.result_ttl)
    is_large = header.steps + header.joins > _LARGE
    ttl = max(stored.expires_at(end) - stored.now, 0.001) + (_TIME_TO_DELETE_LARGE if is_large else 0)
    writes = [
        Write(id, {store.ENDED: store.encode(end)}, expect={store.ENDED: None}, ttl=ttl + _TIME_TO_DELETE_LARGE),
        *(Write(group, ttl=ttl) for group in stored.groups()),
        Write(store.OPEN, {id: None}),
        Write(store.WATCHED, {id: b"1" if is_large else None}),
    ]
    for at in range(0, len(writes), store.SLICE):
        sizes = await stored.ledger.write(writes[at : at + store.SLICE])
        if is_first and at == 0 and sizes[0] is None and await stored.load():
            # Another process has just ended it, and may have promised a longer time than was written here.
            return await close(stored, succeeded=succeeded)
    await stored.wake_waiters()


async def review(stored: StoredWorkflow) -> bool:
    """Ends or deletes a watched workflow if its time has come. True if it did."""
    if not await stored.load():
        await delete(stored, [stored.done, stored.failures, stored.id])
    elif stored.end is not None:
        if stored.now >= stored.expires_at(stored.end):
            await delete(stored, stored.groups())
        elif stored.header.steps + stored.header.joins <= _LARGE:
            await close(stored, succeeded=stored.end.succeeded)
        else:
            return False
    elif stored.revoked_at is not None:
        if await revoke_all_jobs(stored):
            return False
        await close(stored, succeeded=False)
    else:
        return await _end_if_stuck(stored)
    return True


async def _end_if_stuck(stored: StoredWorkflow) -> bool:
    found: list[status.Blocker] = []
    async for page in status.blockers(stored):
        if any(blocker.failure.dead_letter for blocker in page):
            return False
        found += page
    if not found or await stored.count_done() + len(found) + status.count_skipped(found) < stored.header.steps:
        return False
    if any(blocker.deleted for blocker in found):
        await delete(stored, stored.groups())
    else:
        await close(stored, succeeded=False)
    return True


async def delete(stored: StoredWorkflow, groups: list[str]) -> None:
    for group in groups:
        await stored.ledger.drop(group)
    await stored.ledger.write([Write(index, {stored.id: None}) for index in (store.OPEN, store.WATCHED)])


async def revoke_all_jobs(stored: StoredWorkflow) -> int:
    """Returns how many were unfinished."""
    # Newest first: that is the end of the queue at which Redis starts its search.
    keys = [str(number) for number in reversed(range(stored.header.steps))]
    return sum([await revoke_jobs(stored, nodes) async for nodes in stored.nodes(keys)])


async def revoke_jobs(stored: StoredWorkflow, nodes: Mapping[str, Node]) -> int:
    jobs = await status.jobs_of(stored, status.queues_of(nodes))
    unfinished = [job.message for job in jobs.values() if not job.state.is_final]
    if unfinished:
        await on_some_loop(_revoke_together(stored, unfinished))
    return len(unfinished)


async def _revoke_together(stored: StoredWorkflow, messages: list[Message]) -> None:
    by_queue = defaultdict(list)
    for message in messages:
        by_queue[message.queue].append(message)
    batches = [
        alike[at : at + _REVOKE_BATCH] for alike in by_queue.values() for at in range(0, len(alike), _REVOKE_BATCH)
    ]

    async def revoke(batch: list[Message]) -> None:
        states = await stored.jobs.revoke_many(batch[0].queue, [message.id for message in batch])
        await tell_of_revokes(stored.app, zip(batch, states, strict=True))

    await asyncio.gather(*map(revoke, batches))
