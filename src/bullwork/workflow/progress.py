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
from bullwork.workflow.plan import START, Node
from bullwork.workflow.release import Releaser
from bullwork.workflow.store import Setback, Stored

# Up to this size, reviewing at each setback costs little. Larger workflows are left to the patrol.
_REVIEW_AT_ONCE = 100


async def follow_up(app: Runtime, workflow: str, records: Sequence[Record]) -> None:
    """Does all that the ends of these jobs call for, and then takes them off the follow-up list."""
    stored = Stored(app, workflow)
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
    def __init__(self, stored: Stored) -> None:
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
        results, setbacks = {}, {}
        for key, node in nodes.items():
            record, message = records[key], records[key].message
            if record.state is State.SUCCESS:
                value = self._releaser.at_hand[key] = record.value or b"null"
                results[key] = store.pack_result(message.task, value)
            else:
                error, at = record.error or REVOKED_ERROR, record.finished_at or stored.now
                setbacks[key] = Setback(
                    message.task, message.queue, record.state, error, record.reason, at, node.blocks, record.dead_letter
                )
        if results:
            writes = [Write(stored.done, results, keep_existing=True), Write(stored.setbacks, dict.fromkeys(results))]
            await self._pass_on({key: nodes[key] for key in results}, writes)
        if setbacks:
            await self.set_back(setbacks)

    async def set_back(self, setbacks: Mapping[str, Setback]) -> None:
        stored = self._stored
        encoded = ((key, store.encode(setback)) for key, setback in setbacks.items())
        for entries in store.sliced((entry, len(entry[1])) for entry in encoded):
            await stored.ledger.write([Write(stored.setbacks, dict(entries)), stored.watch()])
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
                await self.set_back(refused)
            # A join that is started, and not arrived at, is that of an empty group.
            complete += [key for key in sources if not key.isdigit()]
            if stored.header.result in finished and await stored.load():
                await ending.close(stored, succeeded=stored.revoked_at is None)
            finished, writes = await stored.all_nodes(complete), ()
