"""Snapshots of workflows, as users see them."""

from __future__ import annotations

from datetime import datetime

import msgspec

from bullwork.model.message import ErrorInfo, Reason, State
from bullwork.model.plain import as_datetime
from bullwork.workflow import status
from bullwork.workflow.nodes import Node
from bullwork.workflow.status import Blocker
from bullwork.workflow.store import StoredWorkflow


class WorkflowInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot of a workflow, as `workflow.info()` returns it."""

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
    #: The id and the task of the job that `error` is from.
    failed_job: str | None = None
    failed_task: str | None = None
    #: It is running, or it failed and can be resumed. Only then can it be revoked.
    is_open: bool = False
    started_at: datetime | None = None
    finished_at: datetime | None = None


class StepInfo(msgspec.Struct, frozen=True, kw_only=True):
    """One step of a workflow, as `workflow.steps()` lists it."""

    #: Its job's id. `app.job(id)` finds it, even while it waits or if it was skipped.
    id: str
    task: str
    queue: str
    state: State
    #: It is `scheduled` because earlier steps have yet to finish.
    waiting: bool = False
    reason: Reason | None = None
    error: ErrorInfo | None = None
    #: Set if its job is a dead letter, which a retry can replay.
    dead_letter_queue: str | None = None
    finished_at: datetime | None = None


async def workflow_info(stored: StoredWorkflow, found: list[Blocker] | None = None) -> WorkflowInfo:
    """`found` holds the workflow's blockers, if they have been read already."""
    header, end = stored.header, stored.end
    succeeded = end is not None and end.succeeded
    if succeeded or found is None:
        found = [] if succeeded else await status.all_blockers(stored)
    done = header.steps if succeeded else await stored.count_done()
    state, error, failed_job, failed_task = State.SUCCESS if succeeded else State.STARTED, None, None, None
    skipped, finished_at = status.count_skipped(found), end.at if end else None
    allowed = not_run = 0
    if header.allows_failures:
        allowed, not_run = await stored.ledger.size(stored.failed), await stored.ledger.size(stored.skipped)
    if stored.revoked_at is not None and not succeeded:
        state, error, finished_at = State.REVOKED, status.WORKFLOW_REVOKED, stored.revoked_at
        skipped = max(header.steps - done - len(found), 0)
    elif found:
        failure, failed_job = found[0].failure, stored.job_id(found[0].key)
        state, error, failed_task, finished_at = failure.state, failure.error, failure.task, failure.at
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
        failed_task=failed_task,
        is_open=stored.is_open,
        started_at=as_datetime(header.started_at),
        finished_at=as_datetime(finished_at),
    )


async def step_infos(
    stored: StoredWorkflow, nodes: dict[str, Node], found: list[Blocker] | None = None
) -> list[StepInfo]:
    records = await status.step_records(stored, nodes, found)
    return [
        StepInfo(
            id=record.message.id,
            task=record.message.task,
            queue=record.message.queue,
            state=record.state,
            waiting=waiting,
            reason=record.reason,
            error=record.error,
            dead_letter_queue=record.dead_letter,
            finished_at=as_datetime(record.finished_at),
        )
        for record, waiting in (records[key] for key in nodes)
    ]


def failed_steps(stored: StoredWorkflow, found: list[Blocker]) -> list[StepInfo]:
    return [
        StepInfo(
            id=stored.job_id(key),
            task=failure.task,
            queue=failure.queue,
            state=failure.state,
            reason=failure.reason,
            error=failure.error,
            dead_letter_queue=failure.dead_letter,
            finished_at=as_datetime(ended_at),
        )
        for key, failure, _, ended_at in found
    ]
