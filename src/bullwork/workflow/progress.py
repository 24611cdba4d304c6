"""Does the deferred follow-ups of steps that have ended, for many workflows at once.

Any number of processes may do this for the same step, at any time.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from bullwork.brokers.contracts import Write
from bullwork.client.runtime import Runtime
from bullwork.model.message import ON_ERROR, WAITER, Reason, Record, State
from bullwork.workflow import allowed, ending, on_error, store, timers
from bullwork.workflow.after_success import after_success
from bullwork.workflow.nodes import START
from bullwork.workflow.release import Release
from bullwork.workflow.store import Place, PlacedNode, StepFailure, StoredWorkflow

log = logging.getLogger("bullwork")

#: By workflow and by step.
Endings = Mapping[str, Mapping[str, Record]]


async def follow_up(app: Runtime, records: Iterable[Record]) -> None:
    """Does all that the ends of these jobs call for, and then takes them off the follow-up list."""
    ours = sorted(filter(is_known, records), key=lambda record: store.group_of(record.message.options.follow_up or ""))
    for some in store.sliced((record, len(record.value or b"")) for record in ours):
        await on_error.enqueue(app, [(record, record.message.options.on_error) for record in some])
        if awaited := [each for each in some if (each.message.options.follow_up or "").startswith(WAITER)]:
            await app.job_owner.jobs_ended(awaited)
        await pass_on_revokes(app, some)
        endings: dict[str, dict[str, Record]] = defaultdict(dict)
        by_queue = defaultdict(list)
        for record in some:
            if is_step(record):
                workflow, _, key = record.message.id.partition(".")
                endings[workflow][key] = record
            by_queue[record.message.queue].append((record.message.id, record.state))
        if endings:
            await _advance_or_postpone(app, endings)
        for queue, ended in by_queue.items():
            await app.backend.need_jobs("A workflow").clear_follow_ups(queue, ended)


async def pass_on_revokes(app: Runtime, records: Iterable[Record | None]) -> None:
    """Revokes the children of revoked jobs. This repeats the revoker's work, in case it died first or was a purge."""
    if revoked := [record.message for record in records if record and record.state is State.REVOKED]:
        await app.job_owner.were_revoked(revoked)


def is_known(record: Record) -> bool:
    """Whether this version can do the job's follow-up. It leaves any other kind to workers of a newer version."""
    if (name := record.message.options.follow_up) is None:
        return record.reason is Reason.PURGED  # It waited for a child.
    return is_step(record) or name.startswith((ON_ERROR, WAITER))


def is_step(record: Record) -> bool:
    step = store.step_of(record.message.id)
    return step is not None and step[0] == record.message.options.follow_up


async def _advance_or_postpone(app: Runtime, endings: Endings) -> None:
    """One workflow's error must hold up neither the others in its batch nor those behind it on the list."""
    try:
        return await advance(app, endings)
    except Exception as error:
        if len(endings) == 1:
            [(id, records)] = endings.items()
            return await _postpone(StoredWorkflow(app, id), records, error)
    for id, records in endings.items():
        await _advance_or_postpone(app, {id: records})


async def _postpone(stored: StoredWorkflow, records: Mapping[str, Record], error: Exception) -> None:
    """Stores the endings in the ledger, with a timer that tries them again."""
    entries = {
        key: store.encode(replace(record, message=replace(record.message, data=_data_to_keep(record), history=())))
        for key, record in records.items()
    }
    watchdog = timers.Watchdog(stored.app, [timers.OVERDUE])
    await watchdog.renew([timers.Work.POSTPONED.of(stored.id)], [Write(stored.postponed, entries)])
    log.error("Could not move workflow %r on, and will keep trying: %s", stored.id, error)


def _data_to_keep(record: Record) -> bytes:
    return b"" if record.state is State.SUCCESS else record.message.data


async def advance(app: Runtime, endings: Endings) -> None:
    """Records how these steps ended, and releases the steps that waited for them."""
    ledger = app.backend.need_ledger("A workflow")
    workflows = await store.load(ledger, [StoredWorkflow(app, id) for id in endings])
    release = Release(app)
    # A revoke ends a workflow without waiting for its follow-ups, which may have handlers to enqueue.
    wanted = [stored for stored in workflows if stored.end is None or stored.header.handlers]
    places = [(stored, key) for stored in wanted for key in endings[stored.id]]
    succeeded, failed = [], []
    async for some in store.read_nodes(places):
        for stored, key, node in some:
            record, step = endings[stored.id][key], PlacedNode(stored, key, replace(node, data=b""))
            if record.state is not State.SUCCESS:
                failed.append((step, record))
            elif stored.end is None:
                release.results[stored, key] = record.message.task, record.value or b"null"
                succeeded.append(step)
    await on_error.for_parts_around(app, failed)
    closed, _ = await _move_on(app, release, succeeded, failed)
    # Another process may have revoked, ended or deleted a workflow without seeing what was just written.
    unfinished = [stored for stored in workflows if stored not in closed]
    existing = set(await store.load(ledger, unfinished))
    await ending.close([stored for stored in unfinished if stored in existing and stored.end is not None])
    for stored in unfinished:
        if stored not in existing:
            await ending.delete(stored)
        elif stored.end is None and not stored.is_intact:
            await ending.review_soon(stored)


async def begin(
    stored: StoredWorkflow, enqueued: Collection[str] = (), between: Callable[[], Awaitable[None]] | None = None
) -> None:
    """Releases the first steps, other than those that are `enqueued`. It calls `between` after each slice."""
    if stored.end is not None:
        # A second start may have listed it as open again after it ended.
        return await ending.close([stored])
    release = Release(stored.app, {stored.job_id(key) for key in enqueued}, between)
    _, blocked = await _move_on(stored.app, release, await store.all_nodes([(stored, START)]))
    if blocked:
        await ending.review_soon(stored)


async def _move_on(
    app: Runtime, release: Release, finished: Sequence[PlacedNode], failed: Sequence[tuple[PlacedNode, Record]] = ()
) -> tuple[set[StoredWorkflow], Collection[StoredWorkflow]]:
    """Moves workflows on from the nodes that have ended, and then from the joins that those complete.

    Returns the workflows that this has ended, and those in which a failure blocks the way.
    """
    ledger, closed = app.backend.need_ledger("A workflow"), set()
    blocking: dict[StoredWorkflow, dict[str, StepFailure]] = defaultdict(dict)
    while finished or failed:
        allowed_failures = []
        for (stored, key, node), record in failed:
            if stored.end is None and node.allowance and stored.revoked_at is None:
                allowed_failures.append((PlacedNode(stored, key, node), record))
            elif stored.end is None:
                blocking[stored][key] = StepFailure.of(record, node, stored.now)
        finished, failed_members = await allowed.split_by_outcome(ledger, finished, allowed_failures, release.results)
        writes: dict[str, Write] = {}
        joins: dict[str, tuple[Place, int]] = {}
        starts: dict[Place, str] = {}
        ended = []
        for stored, allowance in failed_members:
            _merge(writes, [Write(stored.join(allowance.join), {allowance.member: b"1"})])
            joins[stored.join(allowance.join)] = (stored, allowance.join), allowance.size
        for stored, key, node in finished:
            result = release.results.get((stored, key))
            after = after_success(stored, key, node, result)
            # A step that has been replayed no longer counts as failed.
            _merge(writes, [*after.writes, Write(stored.failures, {key: None})] if result else after.writes)
            if after.join and node.into:
                joins[after.join[0]] = (stored, node.into[0]), after.join[1]
            starts.update(((stored, following), key) for following in after.starts)
            if after.ends_workflow:
                ended.append(stored)
        sizes = dict(zip(writes, await ledger.write([*writes.values()]), strict=True)) if writes else {}
        complete = [place for group, (place, count) in joins.items() if sizes[group] == count]
        # If a join is among the nodes that start, it belongs to an empty group and is complete at once.
        complete += [place for place in starts if not place[1].isdigit()]
        await release.release({place: source for place, source in starts.items() if place[1].isdigit()})
        await ending.close(ended, has_result=True)
        closed.update(ended)
        finished = await store.all_nodes(complete)
        failed, release.without_job = release.without_job, []
        # Only the failed ones need their handlers. The revoked ones had theirs when they were revoked.
        await on_error.for_steps_without_job(app, [each for each in failed if each[1].state is State.FAILURE])
    await record_failures(app, blocking)
    return closed, blocking


def _merge(by_group: dict[str, Write], writes: Iterable[Write]) -> None:
    for write in writes:
        if (earlier := by_group.setdefault(write.group, write)) is not write:
            assert isinstance(earlier.changes, dict)
            earlier.changes.update(write.changes)


async def record_failures(app: Runtime, failures: Mapping[StoredWorkflow, Mapping[str, StepFailure]]) -> None:
    entries = ((stored, key, store.encode(each)) for stored, some in failures.items() for key, each in some.items())
    for batch in store.sliced((entry, len(entry[2])) for entry in entries):
        writes: dict[str, Write] = {}
        for stored, key, value in batch:
            _merge(writes, [Write(stored.group, {store.INTACT: None}), Write(stored.failures, {key: value})])
        await app.backend.need_ledger("A workflow").write([*writes.values()])
    await store.tell_waiters(failures)
