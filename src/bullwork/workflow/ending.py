"""Ends workflows, and deletes their entries afterwards.

The success of its last node ends most workflows. Any other gets a *review*, which works out from the ledger and the
jobs whether it is over.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate

from bullwork.brokers.contracts import Write
from bullwork.brokers.slicing import slices
from bullwork.client.job import announce_revokes
from bullwork.model.message import Message
from bullwork.support.bridge import on_some_loop
from bullwork.workflow import on_error, status, store, timers
from bullwork.workflow.nodes import Node
from bullwork.workflow.store import End, Header, StoredWorkflow
from bullwork.workflow.timers import Work

# The jobs of a batch are revoked in one commit, and the batches of a slice are sent together.
_REVOKE_BATCH = 25
# Redis frees an expired hash while every client waits, so a worker deletes larger workflows instead.
_LARGE = 5000
_TIME_TO_DELETE_LARGE = 3600.0
# Up to this size, reviewing after each step costs little. A larger workflow's reviews are merged by a timer.
_REVIEW_AT_ONCE = 100


def is_large(header: Header) -> bool:
    """A large workflow has groups that a worker must delete, or too many groups to give an expiry in one write."""
    return header.steps + header.joins > _LARGE or header.joins > store.SLICE


def end_writes(stored: StoredWorkflow, end: End, expect: Mapping[str, bytes | None] | None) -> list[Write]:
    """The writes that mark the end and give the results their expiry. Without `expect`, the mark is there already."""
    ttl = max(stored.expires_at(end) - max(stored.now, end.at), 0.001)
    if is_large(stored.header):
        ttl += _TIME_TO_DELETE_LARGE
    marks = {} if expect is None else {store.ENDED: store.encode(end)}
    return [
        Write(stored.group, marks, expect or {}, ttl=ttl),
        *[Write(group, ttl=ttl) for group in (*stored.result_groups(), stored.failures)],
        *stored.name_writes(ttl=ttl),
        Write(store.OPEN, {stored.id: None}),
    ]


async def close(workflows: Sequence[StoredWorkflow], *, has_result: bool = False) -> None:
    """Ends the workflows as they were last loaded. For one that has ended, it sets the expiry again."""
    batch: list[list[Write]] = []
    workflows = [
        stored for stored in workflows if stored.header.waiter is None or await _end_and_tell_waiter(stored, has_result)
    ]
    shared: list[Write] = []
    for stored in workflows:
        end, expect = _end_of(stored, has_result)
        *own, unlisting = end_writes(stored, end, expect)
        batch.append(own)
        shared.append(unlisting)
        if is_large(stored.header):
            # A distant timer may fire late, so this one is set early, and its review sets it again.
            left = stored.expires_at(end) - stored.now
            delay = left if left < _TIME_TO_DELETE_LARGE else 0.7 * left
            await timers.set_timers(stored.app, [Work.REVIEW.of(stored.id)], [delay])
    if not batch:
        return
    writes, ledger, sizes = [*(write for own in batch for write in own), *shared], workflows[0].ledger, []
    for some in slices(writes):
        sizes += await ledger.write(some)
    # A refused write means that another process has just revoked the workflow, or has ended it and may have promised to
    # keep it for longer.
    firsts = accumulate(map(len, batch), initial=0)
    overtaken = [stored for stored, at in zip(workflows, firsts, strict=False) if sizes[at] is None]
    await close(await store.load(ledger, overtaken), has_result=has_result)
    await store.wake_waiters(workflows[0].app, [stored.id for stored in workflows])


def _end_of(stored: StoredWorkflow, has_result: bool) -> tuple[End, dict[str, None] | None]:
    """Returns the workflow's `End`, and the condition for storing it. That is None if it is stored already."""
    end = stored.end or End(stored.now, has_result and stored.revoked_at is None, stored.app.result_ttl)
    return end, None if stored.end else dict.fromkeys([store.ENDED, *([store.REVOKED] if end.succeeded else [])])


async def _end_and_tell_waiter(stored: StoredWorkflow, has_result: bool) -> bool:
    """Marks the end and tells the waiter, before the results are given an expiry. False if the workflow is gone."""
    while stored.end is None:
        end, expect = _end_of(stored, has_result)
        await stored.ledger.write([Write(stored.group, {store.ENDED: store.encode(end)}, expect or {})])
        if not await stored.load():
            await delete(stored)
            return False
    await store.tell_waiters([stored])
    return True


async def _review_within(stored: StoredWorkflow, period: float) -> None:
    """Sets a timer for a review. However often this is called, there is one review in each period."""
    at = timers.next_multiple(await stored.app.backend.broker.clock.now(), period)
    await stored.ledger.write(timers.setting([Work.REVIEW.of(stored.id)], at))


async def review_soon(stored: StoredWorkflow) -> None:
    if stored.header.steps <= _REVIEW_AT_ONCE:
        await review(stored)
    else:
        await _review_within(stored, timers.OVERDUE)


async def review(stored: StoredWorkflow) -> None:
    """Ends a workflow that is revoked or can make no more progress, and deletes one that has expired."""
    if not await stored.load():
        await delete(stored)
    elif stored.end is not None:
        has_expired = stored.now >= stored.expires_at(stored.end) and await _end_and_tell_waiter(stored, False)
        await (delete(stored) if has_expired else close([stored]))
    elif stored.revoked_at is None:
        await _end_if_stuck(stored)
    elif await revoke_all_jobs(stored):
        await store.tell_waiters([stored])
        await _review_within(stored, stored.header.ttl)
    else:
        await on_error.for_revoked(stored)
        await close([stored])


async def _end_if_stuck(stored: StoredWorkflow) -> None:
    found: list[status.Blocker] = []
    async for page in status.blockers(stored):
        found += page
        if can_resume := any(blocker.failure.dead_letter for blocker in page):
            break
    if not found:
        return
    if can_resume or await stored.count_done() + len(found) + status.count_skipped(found) < stored.header.steps:
        # Look again later, since other tools, such as Bull's, delete dead letters without telling the workflow.
        await _review_within(stored, stored.header.ttl)
    elif any(blocker.deleted for blocker in found):
        await delete(stored)
    else:
        await close([stored])


async def delete(stored: StoredWorkflow) -> None:
    results = [stored.done]
    if hasattr(stored, "header"):
        results = stored.result_groups()
        if name := stored.name_writes(ttl=None):
            await stored.ledger.write(name)
    # The header goes last, since it is needed to find the others.
    for group in (*results, stored.failures, stored.postponed, stored.group):
        await stored.ledger.drop(group)
    await stored.ledger.write([Write(store.OPEN, {stored.id: None})])


async def revoke_all_jobs(stored: StoredWorkflow) -> int:
    """Revokes the workflow's unfinished jobs, and returns how many there were."""
    # Go in reverse order, so that each job is near an end of the queue, where Redis starts its search.
    found = store.read_nodes([(stored, str(number)) for number in reversed(range(stored.header.steps))])
    return sum([await revoke_jobs(stored, {each.key: each.node for each in some}) async for some in found])


async def revoke_jobs(stored: StoredWorkflow, nodes: Mapping[str, Node]) -> int:
    jobs = await status.jobs_of(stored, status.queues_of(nodes))
    unfinished = [job.message for job in jobs.values() if not job.state.is_final]
    if unfinished:
        # No worker sees a waiting job end, so these timers are what takes it off the follow-up list.
        names = {timers.follow_ups_of(message.queue) for message in unfinished}
        await timers.set_timers(stored.app, names, timers.long_delays())
        await on_some_loop(_revoke_together(stored, unfinished))
    return len(unfinished)


async def _revoke_together(stored: StoredWorkflow, messages: list[Message]) -> None:
    by_queue = defaultdict(list)
    for message in messages:
        by_queue[message.queue].append(message)
    batches = [batch for alike in by_queue.values() for batch in slices(alike, _REVOKE_BATCH)]

    async def revoke(batch: Sequence[Message]) -> None:
        states = await stored.jobs.revoke_many(batch[0].queue, [message.id for message in batch])
        await announce_revokes(stored.app, zip(batch, states, strict=True))

    await asyncio.gather(*map(revoke, batches))
