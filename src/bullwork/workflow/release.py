"""Releases steps, which means enqueuing their jobs once their input is ready, many at a time.

A step's job has a fixed id, so it cannot be enqueued twice while it exists. The job does not expire before its ending
is in the ledger, and from then on that entry stops any further release.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping, Sequence

from bullwork.client import producer
from bullwork.client.runtime import Runtime
from bullwork.model.message import ErrorInfo, Message, Options, Reason, Record, State
from bullwork.serialization.codec import CodecError
from bullwork.workflow import ending, store
from bullwork.workflow.nodes import Call, Node
from bullwork.workflow.results import as_json
from bullwork.workflow.store import Place, PlacedNode, StoredWorkflow

_Input = tuple[PlacedNode, bytes | CodecError]


class Release:
    def __init__(
        self, app: Runtime, enqueued: Container[str] = (), between: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """`enqueued` has the ids of jobs that this process has stored already. `between` is called after each slice."""
        self._app = app
        self._ledger = app.backend.need_ledger("A workflow")
        self._enqueued = enqueued
        self._between = between
        #: The task name and result of each step that has just succeeded, so that they need not be read back.
        self.results: dict[Place, tuple[str, bytes]] = {}
        #: Steps whose turn has come but that end without a job. The caller must follow them up.
        self.without_job: list[tuple[PlacedNode, Record]] = []
        self._last_read: Mapping[Place, bytes | CodecError] = {}

    async def release(self, sources: Mapping[Place, str]) -> None:
        """`sources` maps each step to the node whose result it has waited for."""
        async for steps in store.read_nodes(list(sources)):
            is_open, revoked_steps = await self._check(steps)
            if due := [each for each in is_open if each.stored.job_id(each.key) not in self._enqueued]:
                await self._with_results(due, sources)
                # A revoke that came meanwhile may have looked for these jobs too early.
                _, revoked_steps = await self._check(steps)
            for stored, nodes in revoked_steps.items():
                await ending.revoke_jobs(stored, nodes)
            if self._between:
                await self._between()

    async def _check(
        self, steps: Sequence[PlacedNode]
    ) -> tuple[list[PlacedNode], dict[StoredWorkflow, dict[str, Node]]]:
        """Returns the steps that still need a job, and those that have been revoked."""
        by_workflow: dict[StoredWorkflow, list[PlacedNode]] = defaultdict(list)
        for step in steps:
            by_workflow[step.stored].append(step)
        requests = []
        for stored, some in by_workflow.items():
            keys = [step.key for step in some]
            requests += [(stored.group, [store.REVOKED]), (stored.failures, keys), (stored.done, keys)]
        values = iter((await self._ledger.read(requests)).values)
        is_open = []
        revoked_steps: dict[StoredWorkflow, dict[str, Node]] = defaultdict(dict)
        for stored, some in by_workflow.items():
            [revoked] = next(values)
            for step, failure, done in zip(some, next(values), next(values), strict=True):
                ended = store.decode_failure(failure) if failure else None
                if revoked or (ended and ended.state is State.REVOKED):
                    revoked_steps[stored][step.key] = step.node
                    if ended and ended.is_allowed and not revoked:
                        record = Record(
                            stored.placeholder(step.key, step.node), ended.state, None, ended.error, ended.reason
                        )
                        self.without_job.append((step, record))
                # A step that could not be given its input has no job, and so no follow-up that would finish the work of
                # a process that died. It is therefore released again.
                elif not (failure or done) or (done and _was_refused(done)):
                    is_open.append(step)
        return is_open, revoked_steps

    async def _with_results(self, steps: Sequence[PlacedNode], sources: Mapping[Place, str]) -> None:
        ready: list[_Input] = []
        unread = defaultdict(list)
        for step in steps:
            source = step.stored, sources[step.stored, step.key]
            if not step.node.result_slot:
                ready.append((step, b""))
            elif source in self.results:
                ready.append((step, self.results[source][1]))
            elif source in self._last_read:
                ready.append((step, self._last_read[source]))
            else:
                unread[source].append(step)
        await self._enqueue(ready)
        async for results in as_json(list(unread)):
            self._last_read = results
            await self._enqueue([(step, result) for source, result in results.items() for step in unread[source]])

    async def _enqueue(self, inputs: Sequence[_Input]) -> None:
        by_queue = defaultdict(list)
        for step, previous in inputs:
            assert step.node.call is not None
            by_queue[step.node.call.queue].append((step, previous))
        for some in by_queue.values():
            messages = self._messages(some, await self._app.backend.broker.clock.now())
            for batch in store.sliced((message, len(message.data)) for message in messages):
                await producer.submit(self._app, batch)

    def _messages(self, inputs: Sequence[_Input], now: float) -> Iterator[Message]:
        # Brokers store a run of jobs faster when it shares one Options object.
        shared: tuple[tuple[StoredWorkflow, Call], Options] | None = None
        for step, previous in inputs:
            stored, key, node = step
            call = node.call
            assert call is not None
            try:
                if isinstance(previous, CodecError):
                    raise previous
                data = node.data_with(previous)
            except CodecError as problem:
                error = ErrorInfo("InvalidArguments", f"{call.task} cannot be given the results before it: {problem}.")
                record = Record(stored.placeholder(key, node), State.FAILURE, None, error, Reason.INVALID_DATA)
                self.without_job.append((step, record))
                continue
            if shared is None or shared[0] != (stored, call):
                shared = (stored, call), call.options_at(now, stored.id, stored.header.headers)
            yield call.message(stored.job_id(key), data, now, shared[1])


def _was_refused(done: bytes) -> bool:
    outcome = store.unpack_outcome(done)
    return not isinstance(outcome, bytes) and outcome.was_refused
