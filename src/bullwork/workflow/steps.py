"""What operations on single jobs mean for the workflows that those jobs are steps of."""

from __future__ import annotations

from collections.abc import Sequence

from bullwork.client.job_owner import JobOwner
from bullwork.client.runtime import Runtime
from bullwork.model.message import REVOKED_ERROR, Reason, Record, State
from bullwork.workflow import ending, status, store
from bullwork.workflow.nodes import Node
from bullwork.workflow.progress import Progress, by_workflow, follow_up
from bullwork.workflow.recovery import Patrol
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

    async def revoked(self, record: Record, before: State | None) -> State | None:
        message = record.message
        if store.step_of(message.id) is None:
            return before
        if before is None and not (before := record.state).is_final:
            await self._revoke_waiting(message.id)
        # The workflow is told at once, since no worker will see this job end.
        records = await self._app.backend.need_jobs("A workflow").get(message.queue, [message.id])
        for workflow, ended in by_workflow(each for each in records if each and each.state.is_final).items():
            await follow_up(self._app, workflow, ended)
        return before

    async def purged(self, queue: str) -> None:
        if (ledger := self._app.backend.ledger) is not None and any(await ledger.get(store.QUEUES, queue)):
            await Patrol(self._app).catch_up(queue)

    async def deleted(self, ids: Sequence[str]) -> None:
        """A failed workflow goes with its last dead letter."""
        for workflow in {step[0] for step in map(store.step_of, ids) if step}:
            await ending.review(StoredWorkflow(self._app, workflow))

    async def _revoke_waiting(self, id: str) -> None:
        """Revokes a step that had no job a moment ago."""
        if found := await _find(self._app, id):
            stored, key, node = found
            assert node.call is not None
            task, queue = node.call.task, node.call.queue
            failure = StepFailure(task, queue, State.REVOKED, REVOKED_ERROR, Reason.REVOKED, stored.now, node.blocks)
            await Progress(stored).record_failures({key: failure})
            await ending.revoke_jobs(stored, {key: node})


async def _find(app: Runtime, job_id: str) -> tuple[StoredWorkflow, str, Node] | None:
    if (step := store.step_of(job_id)) is None:
        return None
    stored, key = StoredWorkflow(app, step[0]), step[1]
    nodes = await stored.all_nodes([key]) if await stored.load() else {}
    return (stored, key, nodes[key]) if nodes else None
