"""Turns steps whose input is ready into jobs, many at a time.

A step's job has a fixed id, so it is enqueued once while the job exists. The job does not expire before its
end is in the ledger, which stops a release that comes later still.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from bullwork.brokers.contracts import Write
from bullwork.client import producer
from bullwork.model.message import ErrorInfo, Message, Options, Reason, State
from bullwork.serialization.codec import CodecError
from bullwork.workflow import ending, status, store
from bullwork.workflow.nodes import START, Call, Node
from bullwork.workflow.results import as_json
from bullwork.workflow.store import StepFailure, StoredWorkflow

# A long start says this often that it is still under way, so that workers do not take it over.
_SIGN_OF_LIFE = 1.0


class Releaser:
    def __init__(self, stored: StoredWorkflow) -> None:
        self._stored = stored
        #: Steps that this process has enqueued already.
        self.enqueued: Collection[str] = ()
        #: Steps' results that need not be read back.
        self.at_hand: dict[str, bytes] = {}
        self._last_read: Mapping[str, bytes | CodecError] = {}
        self._refused: dict[str, StepFailure] = {}

    async def release(self, sources: Mapping[str, str]) -> None:
        """`sources` maps each step to the node whose result it has waited for."""
        stored, alive_at = self._stored, self._stored.now
        async for nodes in stored.nodes(list(sources)):
            keys = list(nodes)
            marks = [(stored.id, [store.REVOKED]), (stored.failures, keys)]
            reading = await stored.ledger.read([*marks, (stored.done, keys)])
            [revoked], failures, done = reading.values
            if keys and sources[keys[0]] == START and reading.now > alive_at + _SIGN_OF_LIFE:
                alive_at = reading.now
                await stored.ledger.write([Write(store.STARTING, {stored.id: repr(alive_at).encode()})])
            unended = (key for key, *ends in zip(keys, failures, done, strict=True) if not any(ends))
            due = {key: nodes[key] for key in unended if key not in self.enqueued}
            if due and not revoked:
                await self._with_results(due, sources)
                # A revoke that came meanwhile may have looked for these jobs too early.
                [revoked], failures = (await stored.ledger.read(marks)).values
            unwanted = {
                key: nodes[key]
                for key, failure in zip(keys, failures, strict=True)
                if revoked or (failure and store.decode_failure(failure).state is State.REVOKED)
            }
            await ending.revoke_jobs(stored, unwanted)

    def take_refused(self) -> dict[str, StepFailure]:
        """The steps that could not be made into jobs."""
        refused, self._refused = self._refused, {}
        return refused

    async def _with_results(self, nodes: Mapping[str, Node], sources: Mapping[str, str]) -> None:
        ready: dict[str, bytes | CodecError] = {}
        unread = defaultdict(list)
        for key, node in nodes.items():
            source = sources[key]
            previous = (self.at_hand.get(source) or self._last_read.get(source)) if node.result_slot else b""
            if previous is not None:
                ready[key] = previous
            else:
                unread[source].append(key)
        await self._enqueue(nodes, ready)
        async for results in as_json(self._stored, list(unread)):
            self._last_read = results
            await self._enqueue(nodes, {key: results[source] for source in results for key in unread[source]})

    async def _enqueue(self, nodes: Mapping[str, Node], previous: Mapping[str, bytes | CodecError]) -> None:
        by_queue = defaultdict(list)
        for key, queue in status.queues_of({key: nodes[key] for key in previous}).items():
            by_queue[queue].append((key, nodes[key], previous[key]))
        for steps in by_queue.values():
            await self._stored.app.backend.broker.clock.now()
            for batch in store.sliced((message, len(message.data)) for message in self._messages(steps)):
                await producer.submit(self._stored.app, batch)

    def _messages(self, steps: list[tuple[str, Node, bytes | CodecError]]) -> Iterator[Message]:
        now = self._stored.app.backend.broker.clock.estimate()
        # Brokers store a run of jobs faster when it shares one Options object.
        shared: tuple[Call, Options] | None = None
        for key, node, previous in steps:
            call = node.call
            assert call is not None
            try:
                if isinstance(previous, CodecError):
                    raise previous
                data = node.result_slot.fill(node.data, previous) if node.result_slot else node.data
            except CodecError as problem:
                error = ErrorInfo("InvalidArguments", f"{call.task} cannot be given the results before it: {problem}.")
                self._refused[key] = StepFailure(
                    call.task, call.queue, State.FAILURE, error, Reason.INVALID_DATA, now, node.blocks
                )
                continue
            if shared is None or shared[0] != call:
                shared = call, call.options_at(now, self._stored.id, self._stored.header.headers)
            yield call.message(self._stored.job_id(key), data, now, shared[1])
