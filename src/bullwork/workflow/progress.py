"""Moves a workflow on when its steps end.

Any number of processes may do this for the same step, at any time. A join holds its members' keys, so one
that arrives twice counts once. A step's job has a fixed id, so it is enqueued once while the job exists; and
the job does not expire before its end is in the ledger, which stops a release that comes later still.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from bullwork import codec, producer
from bullwork.brokers.contracts import Write
from bullwork.message import REVOKED_ERROR, ErrorInfo, Message, Options, Reason, Record, State
from bullwork.workflow import ending, store
from bullwork.workflow.plan import START, Call, Node
from bullwork.workflow.results import json_of
from bullwork.workflow.store import Setback, Stored

if TYPE_CHECKING:
    from bullwork.app import App

# Up to this size, reviewing at each setback costs little. Larger workflows are left to the patrol.
_REVIEW_AT_ONCE = 100
# A long start says this often that it is still under way, so that workers do not take it over.
_SIGN_OF_LIFE = 1.0


async def follow_up(app: App, workflow: str, records: Sequence[Record]) -> None:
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
        #: What the steps that are released take over from the workflow's start, such as its trace.
        self._headers = stored.header.headers
        #: Results that need not be read back.
        self._at_hand: dict[str, bytes] = {}

    async def begin(self) -> None:
        stored = self._stored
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
                self._at_hand[key] = record.value or b"null"
                results[key] = store.pack_result(message.task, self._at_hand[key])
            else:
                error, at = record.error or REVOKED_ERROR, record.finished_at or stored.now
                setbacks[key] = Setback(
                    message.task, message.queue, record.state, error, record.reason, at, node.blocks, record.dead_letter
                )
        if results:
            first = next(iter(results))
            own = (call.options.headers if (call := nodes[first].call) else None) or {}
            carried = records[first].message.options.headers or {}
            self._headers = {name: value for name, value in carried.items() if name not in own}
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
            for key, node in finished.items():
                if node.next:
                    complete += await self._release(key, node.next)
                elif key == stored.header.result and await stored.load():
                    await ending.close(stored, succeeded=stored.revoked_at is None)
            finished, writes = await stored.all_nodes(complete), ()

    async def _release(self, source: str, keys: list[str]) -> list[str]:
        """Enqueues the steps among the keys. Returns the rest, which are the joins of empty groups."""
        stored, alive_at = self._stored, self._stored.now
        async for nodes in stored.nodes([key for key in keys if key.isdigit()]):
            marks = [(stored.id, [store.REVOKED]), (stored.setbacks, list(nodes))]
            reading = await stored.ledger.read([*marks, (stored.done, list(nodes))])
            [revoked], stopped, done = reading.values
            if source == START and reading.now > alive_at + _SIGN_OF_LIFE:
                alive_at = reading.now
                await stored.ledger.write([Write(store.STARTING, {stored.id: repr(alive_at).encode()})])
            due = {key: nodes[key] for key, *ends in zip(nodes, stopped, done, strict=True) if not any(ends)}
            if due and not revoked:
                await self._enqueue(source, due)
                # A revoke that came meanwhile may have looked for these jobs too early.
                [revoked], stopped = (await stored.ledger.read(marks)).values
            unwanted = {key: node for (key, node), stop in zip(nodes.items(), stopped, strict=True) if revoked or stop}
            await ending.revoke_jobs(stored, unwanted if revoked else await self._revoked_among(unwanted))
        return [key for key in keys if not key.isdigit()]

    async def _revoked_among(self, nodes: Mapping[str, Node]) -> dict[str, Node]:
        """Not those that failed, which may be running again, after a replay."""
        values = await self._stored.ledger.get(self._stored.setbacks, *nodes) if nodes else []
        states = [value and store.decode_setback(value).state for value in values]
        return {key: nodes[key] for key, state in zip(nodes, states, strict=True) if state is State.REVOKED}

    async def _enqueue(self, source: str, nodes: Mapping[str, Node]) -> None:
        stored, now = self._stored, time.time()
        by_queue: dict[str, dict[str, Node]] = defaultdict(dict)
        for key, node in nodes.items():
            assert node.call is not None
            by_queue[node.call.queue][key] = node
        previous: bytes | codec.CodecError = b""
        if any(node.opening for node in nodes.values()):
            try:
                previous = self._at_hand[source] = self._at_hand.get(source) or await json_of(stored, source)
            except codec.CodecError as error:
                previous = error
        refused: dict[str, Setback] = {}
        for some in by_queue.values():
            messages = self._messages(some, previous, now, refused)
            for batch in store.sliced((message, len(message.data)) for message in messages):
                await producer.submit(stored.app, batch)
        if refused:
            await self.set_back(refused)

    def _messages(
        self, nodes: Mapping[str, Node], previous: bytes | codec.CodecError, now: float, refused: dict[str, Setback]
    ) -> Iterable[Message]:
        # Brokers store a run of jobs faster when it shares one Options object.
        shared: tuple[Call, Options] | None = None
        for key, node in nodes.items():
            call, data = node.call, node.data
            assert call is not None
            try:
                if node.opening:
                    if isinstance(previous, codec.CodecError):
                        raise previous
                    data = node.opening.fill(data, previous)
            except codec.CodecError as problem:
                error = ErrorInfo("InvalidArguments", f"{call.task} cannot be given the results before it: {problem}.")
                refused[key] = Setback(
                    call.task, call.queue, State.FAILURE, error, Reason.INVALID_DATA, now, node.blocks
                )
                continue
            if shared is None or shared[0] != call:
                shared = call, call.options_at(now, self._stored.id, self._headers)
            yield call.message(self._stored.job_id(key), data, now, shared[1])
