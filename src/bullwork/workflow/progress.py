"""Moves a workflow on when its steps end.

Any number of processes may do this for the same step, at any time. A join holds its members' keys, so one
that arrives twice counts once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from bullwork.brokers.contracts import Write
from bullwork.client.runtime import Runtime
from bullwork.model.message import REVOKED_ERROR, Record, State
from bullwork.workflow import ending, store
from bullwork.workflow.nodes import START, Node
from bullwork.workflow.release import Releaser
from bullwork.workflow.store import StepFailure, StoredWorkflow

# Up to this size, reviewing at each failure costs little. Larger workflows are left to the patrol.
_REVIEW_AT_ONCE = 100


async def follow_up(app: Runtime, workflow: str, records: Sequence[Record]) -> None:
    """Does all that the ends of these jobs call for, and then takes them off the follow-up list."""
    stored = StoredWorkflow(app, workflow)
    if await stored.load():
        await Progress(stored).ended(records)
    by_queue = defaultdict(list)
    for record in records:
        by_queue[record.message.queue].append((record.message.id, record.state))
    for queue, ended in by_queue.items():
        for at in range(0, len(ended), store.SLICE):
            await stored.jobs.clear_follow_ups(queue, ended[at : at + store.SLICE])


def by_workflow(records: Iterable[Record]) -> dict[str, list[Record]]:
    """Leaves out jobs whose follow-up is not a workflow of this format."""
    found = defaultdict(list)
    for record in records:
        if (step := store.step_of(record.message.id)) and step[0] == record.message.options.follow_up:
            found[step[0]].append(record)
    return found


class Progress:
    def __init__(self, stored: StoredWorkflow) -> None:
        self._stored = stored
        self._releaser = Releaser(stored)

    async def begin(self, enqueued: Collection[str] = ()) -> None:
        stored = self._stored
        self._releaser.enqueued = enqueued
        if stored.end is None:
            await self._pass_on(await stored.all_nodes([START]))
        await stored.ledger.write([Write(store.STARTING, {stored.id: None})])

    async def ended(self, records: Sequence[Record]) -> None:
        stored = self._stored
        if stored.end is None:
            for some in store.sliced((record, len(record.value or b"")) for record in records):
                await self._record({record.message.id.rpartition(".")[2]: record for record in some})
            if stored.end is not None and stored.end.succeeded:
                return
            if not await stored.load():
                return await ending.delete(stored, stored.groups())
        # Whoever ended it has not seen what was just written, or may have died before all had its expiry.
        if stored.end is not None:
            await ending.close(stored, succeeded=stored.end.succeeded)

    async def _record(self, records: Mapping[str, Record]) -> None:
        stored = self._stored
        nodes = await stored.all_nodes(list(records))
        results, failures = {}, {}
        for key, node in nodes.items():
            record, message = records[key], records[key].message
            if record.state is State.SUCCESS:
                value = self._releaser.at_hand[key] = record.value or b"null"
                results[key] = store.pack_result(message.task, value)
            else:
                error, at = record.error or REVOKED_ERROR, record.finished_at or stored.now
                failures[key] = StepFailure(
                    message.task, message.queue, record.state, error, record.reason, at, node.blocks, record.dead_letter
                )
        if results:
            writes = [Write(stored.done, results, keep_existing=True), Write(stored.failures, dict.fromkeys(results))]
            await self._pass_on({key: nodes[key] for key in results}, writes)
        if failures:
            await self.record_failures(failures)

    async def record_failures(self, failures: Mapping[str, StepFailure]) -> None:
        stored = self._stored
        encoded = ((key, store.encode(failure)) for key, failure in failures.items())
        for entries in store.sliced((entry, len(entry[1])) for entry in encoded):
            await stored.ledger.write([Write(stored.failures, dict(entries)), stored.watch()])
        await stored.wake_waiters()
        if stored.header.steps <= _REVIEW_AT_ONCE:
            await ending.review(stored)

    async def _pass_on(self, finished: Mapping[str, Node], writes: Sequence[Write] = ()) -> None:
        """Follows the edges from nodes that have their result. `writes` store those results."""
        stored = self._stored
        while finished:
            arrivals: dict[tuple[str, int], dict[str, bytes]] = defaultdict(dict)
            for key, node in finished.items():
                if node.into:
                    arrivals[node.into][key] = b"1"
            joins = [Write(stored.join(join), members) for (join, _), members in arrivals.items()]
            sizes = (await stored.ledger.write([*writes, *joins]))[len(writes) :] if writes or joins else []
            complete = [join for (join, count), size in zip(arrivals, sizes, strict=True) if size == count]
            sources = {following: key for key, node in finished.items() for following in node.next or ()}
            await self._releaser.release({key: source for key, source in sources.items() if key.isdigit()})
            if refused := self._releaser.take_refused():
                await self.record_failures(refused)
            # A join that is started, and not arrived at, is that of an empty group.
            complete += [key for key in sources if not key.isdigit()]
            if stored.header.result in finished and await stored.load():
                await ending.close(stored, succeeded=stored.revoked_at is None)
            finished, writes = await stored.all_nodes(complete), ()
