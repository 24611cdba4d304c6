"""What operations on single jobs mean for the workflows that those jobs are steps of."""

from __future__ import annotations

from collections.abc import Sequence

from bullwork.client.job_owner import JobOwner
from bullwork.client.runtime import Runtime
from bullwork.model.message import REVOKED_ERROR, Reason, Record, State
from bullwork.workflow import ending, status, store, timers
from bullwork.workflow.nodes import Node
from bullwork.workflow.progress import follow_up, record_failures
from bullwork.workflow.recovery import follow_up_listed
from bullwork.workflow.store import StepFailure, StoredWorkflow


class StepOwner(JobOwner):
    def __init__(self, app: Runtime) -> None:
        self._app = app

    async def placeholder(self, id: str) -> Record | None:
        """For a step that is waiting, was skipped, or whose job has expired."""
        if found := await _find(self._app, id):
            stored, key, node = found
            return (await status.step_records(stored, {key: node}))[key][0]
        return None

    async def before_ending(self, queue: str, id: str | None = None) -> None:
        """If this process dies before it has told the workflows, workers do."""
        if await self._is_any_open() if id is None else store.step_of(id):
            await timers.set_timers(self._app, [timers.follow_ups_of(queue)], timers.long_delays())

    async def revoked(self, record: Record, before: State | None) -> State | None:
        message = record.message
        if store.step_of(message.id) is None:
            return before
        if before is None and not (before := record.state).is_final:
            await self._revoke_waiting(message.id)
        # The workflow is told at once, since no worker will see this job end.
        records = await self._app.backend.need_jobs("A workflow").get(message.queue, [message.id])
        await follow_up(self._app, [each for each in records if each and each.state.is_final])
        return before

    async def purged(self, queue: str) -> None:
        if await self._is_any_open():
            await follow_up_listed(self._app, queue)

    async def deleted(self, ids: Sequence[str]) -> None:
        """A failed workflow goes with its last dead letter."""
        for workflow in {step[0] for step in map(store.step_of, ids) if step}:
            await ending.review(StoredWorkflow(self._app, workflow))

    async def _is_any_open(self) -> bool:
        ledger = self._app.backend.ledger
        return ledger is not None and await ledger.size(store.OPEN) > 0

    async def _revoke_waiting(self, id: str) -> None:
        """Revokes a step that had no job a moment ago."""
        if found := await _find(self._app, id):
            stored, key, node = found
            assert node.call is not None
            task, queue = node.call.task, node.call.queue
            failure = StepFailure(task, queue, State.REVOKED, REVOKED_ERROR, Reason.REVOKED, stored.now, node.blocks)
            await timers.set_timers(self._app, [timers.Work.REVIEW.of(stored.id)], [timers.OVERDUE])
            await record_failures(self._app, {stored: {key: failure}})
            await ending.revoke_jobs(stored, {key: node})
            await ending.review_soon(stored)


async def _find(app: Runtime, job_id: str) -> tuple[StoredWorkflow, str, Node] | None:
    if (step := store.step_of(job_id)) is None:
        return None
    stored, key = StoredWorkflow(app, step[0]), step[1]
    nodes = await stored.nodes([key]) if await stored.load() else {}
    return (stored, key, nodes[key]) if nodes else None
