"""What operations on single jobs mean for the workflows that those jobs are steps of."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from bullwork.model.message import REVOKED_ERROR, Reason, Record, State
from bullwork.workflow import ending, status, store
from bullwork.workflow.plan import Node
from bullwork.workflow.progress import Progress, by_workflow, follow_up
from bullwork.workflow.recovery import Patrol
from bullwork.workflow.store import Setback, Stored

if TYPE_CHECKING:
    from bullwork.app import App


async def stand_in(app: App, job_id: str) -> Record | None:
    """The record of a step that has no job: it is waiting, was skipped, or its job has expired."""
    if found := await _find(app, job_id):
        stored, key, node = found
        return (await status.step_records(stored, {key: node}))[key][0]
    return None


async def revoke_waiting(app: App, job_id: str) -> None:
    """Revokes a step that had no job a moment ago."""
    if found := await _find(app, job_id):
        stored, key, node = found
        assert node.call is not None
        task, queue = node.call.task, node.call.queue
        setback = Setback(task, queue, State.REVOKED, REVOKED_ERROR, Reason.REVOKED, stored.now, node.blocks)
        await Progress(stored).set_back({key: setback})
        await ending.revoke_jobs(stored, {key: node})


async def was_revoked(app: App, queue: str, job_id: str) -> None:
    """Tells the workflow at once, since no worker will see this job end."""
    records = await app.backend.need_jobs("A workflow").get(queue, [job_id])
    for workflow, ended in by_workflow(each for each in records if each and each.state.is_final).items():
        await follow_up(app, workflow, ended)


async def were_purged(app: App, queue: str) -> None:
    if (ledger := app.backend.ledger) is not None and any(await ledger.get(store.QUEUES, queue)):
        await Patrol(app).catch_up(queue)


async def were_deleted(app: App, job_ids: Iterable[str]) -> None:
    for workflow in {step[0] for step in map(store.step_of, job_ids) if step}:
        await ending.review(Stored(app, workflow))


async def _find(app: App, job_id: str) -> tuple[Stored, str, Node] | None:
    if (step := store.step_of(job_id)) is None:
        return None
    stored, key = Stored(app, step[0]), step[1]
    nodes = await stored.all_nodes([key]) if await stored.load() else {}
    return (stored, key, nodes[key]) if nodes else None
