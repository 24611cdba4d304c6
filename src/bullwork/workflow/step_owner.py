"""What operations on single jobs mean for the workflows that those jobs are steps of."""

from __future__ import annotations

import os
from collections.abc import Sequence

from msgspec.structs import replace

from bullwork.client.job_owner import JobOwner
from bullwork.client.runtime import Runtime
from bullwork.model.message import REVOKED_ERROR, Reason, Record, State
from bullwork.workflow import ending, handlers, on_error, status, store, timers
from bullwork.workflow.progress import follow_up, record_failures
from bullwork.workflow.recovery import follow_up_listed
from bullwork.workflow.store import StepFailure, StoredWorkflow


class StepOwner(JobOwner):
    def __init__(self, app: Runtime) -> None:
        self._app = app
        #: For each queue, a watchdog for each purge that is under way. They are interchangeable within a queue.
        self._purging: dict[str, list[timers.Watchdog]] = {}

    def not_found_hint(self, id: str) -> str:
        # The id of a step's job is that of its workflow, a dot and a key.
        if id.startswith(store.PREFIXES) and "." not in id:
            return f" That is the id of a workflow, so use app.workflow({id!r})."
        return ""

    async def placeholder(self, id: str) -> Record | None:
        """For a step that is waiting, was skipped, or whose job has expired."""
        if found := await store.find_step(self._app, id):
            stored, key, node = found
            return (await status.step_records(stored, {key: node}))[key][0]
        return None

    async def before_ending(self, queue: str, record: Record | None = None) -> None:
        """Sets timers, so that workers do the follow-ups if this process dies before it has done them."""
        if record is not None:
            names = [timers.follow_ups_of(queue)] if record.message.options.follow_up else []
            if not record.state.is_final and (text := handlers.not_carried(self._app, record.message)):
                names.append(on_error.timer_for(record.message, text))
            if names:
                await timers.set_timers(self._app, names, timers.long_delays())
        elif self._app.backend.ledger is not None:
            # This raises for a queue that cannot be used, whose timer would fail for ever.
            await self._app.backend.broker.status(queue)
            watchdog = timers.Watchdog(self._app, timers.long_delays(), even_if_full=True)
            await watchdog.renew([timers.follow_ups_of(queue, os.urandom(8).hex())])
            self._purging.setdefault(queue, []).append(watchdog)

    async def revoked(self, record: Record, before: State | None) -> State | None:
        message = record.message
        if before is None and store.step_of(message.id) and not (before := record.state).is_final:
            await self._revoke_waiting(message.id)
        text = handlers.not_carried(self._app, message)
        if before is not None and not before.is_final and (message.options.follow_up or text):
            # Follow it up now, since no worker will see this job end.
            [ended] = await self._app.backend.need_jobs("A workflow").get(message.queue, [message.id])
            if ended and ended.state.is_final:
                await on_error.enqueue(self._app, [(ended, text)])
                await follow_up(self._app, [ended])
        return before

    async def purged(self, queue: str) -> None:
        if self._app.backend.ledger is not None:
            await follow_up_listed(self._app, queue)
        if watchdogs := self._purging.get(queue):
            await watchdogs.pop().renew(())

    async def before_deleting(self, queue: str) -> None:
        """Does the follow-ups that a dead worker left, or they and their handlers would be deleted with the jobs."""
        if self._app.backend.ledger is not None:
            await follow_up_listed(self._app, queue)

    async def deleted(self, ids: Sequence[str]) -> None:
        """A failed workflow is deleted together with its last dead letter."""
        for workflow in {step[0] for step in map(store.step_of, ids) if step}:
            await ending.review(StoredWorkflow(self._app, workflow))

    async def _revoke_waiting(self, id: str) -> None:
        """Revokes a step that had no job a moment ago."""
        if found := await store.find_step(self._app, id):
            stored, key, node = found
            record = Record(stored.placeholder(key, node), State.REVOKED, None, REVOKED_ERROR, Reason.REVOKED)
            failure = StepFailure.of(record, node, stored.now)
            if node.allowance:
                # The member fails only when this step's turn comes. Otherwise the group could end before it began.
                failure = replace(failure, blocks=(), is_allowed=True)
            has_handlers = node.on_error or record.message.options.on_error
            names = [timers.Work.REVIEW.of(stored.id), *([timers.Work.REVOKED_STEP.of(id)] if has_handlers else [])]
            await timers.set_timers(self._app, names, [timers.OVERDUE])
            await record_failures(self._app, {stored: {key: failure}})
            await ending.revoke_jobs(stored, {key: node})
            if has_handlers:
                await on_error.for_revoked_step(self._app, id)
            await ending.review_soon(stored)
