"""Snapshots of workflows, as users see them."""

from __future__ import annotations

from datetime import datetime

import msgspec

from bullwork.model.message import ErrorInfo, Reason, State
from bullwork.model.plain import as_datetime
from bullwork.workflow import status
from bullwork.workflow.nodes import Node
from bullwork.workflow.store import StoredWorkflow


class WorkflowInfo(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    #: `started` until it is `success`, `failure` or `revoked`. A replay turns `failure` into `started` again.
    state: State
    #: The first few distinct task names.
    tasks: tuple[str, ...] = ()
    #: Steps that have succeeded, out of `total`.
    done: int = 0
    total: int = 0
    #: Steps that failed or were revoked, also where their group allows that.
    failed: int = 0
    #: Steps that will not run because of those, or because the workflow was revoked.
    skipped: int = 0
    error: ErrorInfo | None = None
    #: The id of the job that `error` is from.
    failed_job: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


class StepInfo(msgspec.Struct, frozen=True, kw_only=True):
    #: Its job's id. `app.job(id)` finds it, even while it waits or if it was skipped.
    id: str
    task: str
    queue: str
    state: State
    #: It is `scheduled` because earlier steps have yet to finish.
    waiting: bool = False
    reason: Reason | None = None
    error: ErrorInfo | None = None


class Graph(msgspec.Struct, frozen=True):
    steps: list[StepInfo]
    #: The ids of the points at which a group's members meet. They are not jobs.
    joins: list[str]
    #: From a step or join to one that waits for it.
    edges: list[tuple[str, str]]
    #: Steps that were left out, from the middle of the workflow.
    omitted: int = 0


async def workflow_info(stored: StoredWorkflow) -> WorkflowInfo:
    header, end = stored.header, stored.end
    succeeded = end is not None and end.succeeded
    found = [] if succeeded else await status.all_blockers(stored)
    done = header.steps if succeeded else await stored.count_done()
    state, error, failed_job = State.SUCCESS if succeeded else State.STARTED, None, None
    skipped, finished_at = status.count_skipped(found), end.at if end else None
    allowed = not_run = 0
    if header.allows_failures:
        allowed, not_run = await stored.ledger.size(stored.failed), await stored.ledger.size(stored.skipped)
    if stored.revoked_at is not None and not succeeded:
        state, error, finished_at = State.REVOKED, status.WORKFLOW_REVOKED, stored.revoked_at
        skipped = max(header.steps - done - len(found), 0)
    elif found:
        key, failure, _ = found[0]
        state, error, failed_job, finished_at = failure.state, failure.error, stored.job_id(key), failure.at
    return WorkflowInfo(
        id=header.name or stored.id,
        state=state,
        tasks=tuple(header.tasks),
        done=max(done - allowed - not_run, 0),
        total=header.steps,
        failed=len(found) + allowed,
        skipped=skipped + not_run,
        error=error,
        failed_job=failed_job,
        started_at=as_datetime(header.started_at),
        finished_at=as_datetime(finished_at),
    )


async def step_infos(stored: StoredWorkflow, nodes: dict[str, Node]) -> list[StepInfo]:
    records = await status.step_records(stored, nodes)
    return [
        StepInfo(
            id=record.message.id,
            task=record.message.task,
            queue=record.message.queue,
            state=record.state,
            waiting=waiting,
            reason=record.reason,
            error=record.error,
        )
        for record, waiting in (records[key] for key in nodes)
    ]


async def graph(stored: StoredWorkflow, limit: int) -> Graph:
    """Of a larger workflow, the first and the last steps, since that is where its shape shows."""
    total = stored.header.steps
    last = limit // 4 if total > limit else 0
    numbers = [*range(min(total, limit) - last), *range(total - last, total)]
    steps = await stored.nodes([str(number) for number in numbers])
    nodes, reached = dict(steps), steps
    while reached and len(nodes) < 3 * limit:
        keys = {key: None for node in reached.values() for key in _successors(node) if not key.isdigit()}
        reached = await stored.nodes([key for key in keys if key not in nodes][:limit])
        nodes.update(reached)
    name = stored.job_id
    return Graph(
        await step_infos(stored, steps),
        [name(key) for key in nodes if key not in steps],
        [(name(key), name(to)) for key, node in nodes.items() for to in _successors(node) if to in nodes],
        total - len(steps),
    )


def _successors(node: Node) -> list[str]:
    return [node.into[0]] if node.into else node.next or []
