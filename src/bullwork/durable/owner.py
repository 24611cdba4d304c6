"""What the endings and revokes of jobs mean for their parents and children."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from bullwork.client.runtime import Runtime
from bullwork.durable import children
from bullwork.model.history import waits_for_child
from bullwork.model.message import Message, Record
from bullwork.workflow import timers
from bullwork.workflow.step_owner import StepOwner


class ParentOwner(StepOwner):
    async def jobs_ended(self, records: Sequence[Record]) -> None:
        await children.report_jobs(self._app, records)

    async def workflow_changed(self, waiter: str, id: str) -> None:
        await children.report(self._app, children.Parent.of(waiter), id)

    async def before_ending(self, queue: str, record: Record | None = None) -> None:
        """Sets a timer, so that a worker revokes the child if this process dies just after revoking its parent."""
        await super().before_ending(queue, record)
        if record is not None and waits_for_child(record.message.wait):
            name = timers.Work.REVOKED_JOB.of(msgspec.json.encode((queue, record.message.id)).decode())
            await timers.set_timers(self._app, [name], timers.long_delays())

    async def were_revoked(self, messages: Sequence[Message]) -> None:
        await children.revoke_children(self._app, [each for each in messages if _may_be_parent(self._app, each)])


def _may_be_parent(app: Runtime, message: Message) -> bool:
    task = app.tasks.get(message.task)
    return message.wait is not None or task is None or task.options.durable
