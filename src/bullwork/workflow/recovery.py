"""Does the work of a timer that has fired, which a process began before it died or which had to wait."""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from bullwork.brokers.contracts import Write
from bullwork.brokers.slicing import slices
from bullwork.client.runtime import Runtime
from bullwork.model.message import Record
from bullwork.workflow import ending, on_error, progress, store, timers
from bullwork.workflow.store import StoredWorkflow
from bullwork.workflow.timers import Work

# The first format had no timers, and listed such work in these groups.
_FIRST_INDEXES: dict[str, Callable[[str], str]] = {
    "wf1:starting": Work.START.of,
    "wf1:watched": Work.REVIEW.of,
    "wf1:queues": timers.follow_ups_of,
}


async def handle_timer(app: Runtime, name: str) -> None:
    work, _, subject = name.partition(" ")
    if Work(work) is Work.FOLLOW_UPS:
        return await follow_up_listed(app, subject.partition(" ")[2])
    if work == Work.ON_ERROR:
        return await on_error.handle_timer(app, subject)
    if work == Work.REVOKED_STEP:
        return await on_error.for_revoked_step(app, subject)
    if work == Work.REVOKED_JOB:
        queue, id = msgspec.json.decode(subject, type=tuple[str, str])
        return await progress.pass_on_revokes(app, await app.backend.need_jobs("A revoke").get(queue, [id]))
    stored = StoredWorkflow(app, subject)
    if work == Work.POSTPONED:
        await _follow_up_postponed(stored)
    elif work == Work.REVIEW:
        await ending.review(stored)
    elif await stored.load():
        await progress.begin(stored)
    else:
        # In a partitioned ledger the header is written after the timer, and may still come.
        await timers.set_timers(app, [Work.REVIEW.of(subject)], timers.long_delays()[-1:])


async def follow_up_listed(app: Runtime, queue: str, older_than: float = 0.0) -> None:
    jobs, began = app.backend.need_jobs("A workflow"), await app.backend.broker.clock.now()
    while records := await jobs.follow_ups(queue, older_than, store.SLICE):
        await progress.follow_up(app, records)
        # A page may be short because its jobs are large. Jobs that end meanwhile are left to their workers.
        is_recent = len(records) < store.SLICE and any((each.finished_at or began) >= began for each in records)
        if is_recent or not any(map(progress.is_known, records)):
            return


async def _follow_up_postponed(stored: StoredWorkflow) -> None:
    async for page in stored.ledger.pages(stored.postponed, store.SLICE):
        if page:
            records = {key: msgspec.msgpack.decode(value, type=Record) for key, value in page}
            await progress.advance(stored.app, {stored.id: records})
            await stored.ledger.write([Write(stored.postponed, {key: None}, {key: was}) for key, was in page])


async def migrate(app: Runtime) -> None:
    """Replaces each entry of the first format's indexes with a timer."""
    ledger = app.backend.need_ledger("A workflow")
    if any(await ledger.get("wf1:patrol", "used")):
        for index, name_of in _FIRST_INDEXES.items():
            for keys in slices([*await ledger.items(index)]):
                watchdog = timers.Watchdog(app, [0])
                await watchdog.renew(list(map(name_of, keys)), [Write(index, dict.fromkeys(keys))])
