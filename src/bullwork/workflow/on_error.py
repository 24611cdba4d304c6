"""Enqueues the `on_error` handlers of jobs, and of the chains and groups that those jobs are steps of.

A handler's job has an id that is made from the ending that it is for, so all of this can be repeated.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from bullwork.brokers.contracts import Write
from bullwork.client import producer
from bullwork.client.runtime import Runtime
from bullwork.model.failure import encode_failure
from bullwork.model.message import Message, Reason, Record, State
from bullwork.serialization.codec import CodecError
from bullwork.workflow import handlers, status, store
from bullwork.workflow.store import Place, PlacedNode, StoredWorkflow
from bullwork.workflow.timers import Work

log = logging.getLogger("bullwork")

#: A job that did not succeed, and the handlers to enqueue for that.
Due = tuple[Record, str | None]


class _Handled(msgspec.Struct, array_like=True):
    """The ending for which a part's handlers were enqueued."""

    ending: str
    step: str
    queue: str
    can_be_replayed: bool


def has_failed(record: Record) -> bool:
    return record.state in (State.FAILURE, State.REVOKED)


def _ending_of(record: Record) -> str:
    """Names one ending of one job. A replayed job can fail again, and an id can be used again once its job has gone."""
    message = record.message
    if record.state is State.FAILURE and message.token:
        return f"{message.queue} {message.id} {message.token}"
    # A step can be revoked both before it has a job and as a job.
    return f"{message.queue} {message.id} {0 if store.step_of(message.id) else round(message.enqueued_at, 3)}"


def jobs_for(record: Record, text: str | None, now: float) -> list[Message]:
    if not (text and has_failed(record)):
        return []
    message, failure, jobs = record.message, encode_failure(record), []
    try:
        stored = handlers.read(text)
    except msgspec.DecodeError as error:
        log.error("The on_error handlers of %s %s cannot be read: %s.", message.task, message.id, error)
        return []
    for node in (*(stored.own or ()), *stored.given):
        call = node.call
        assert call is not None
        try:
            data = node.data_with(failure)
        except CodecError:  # The job's data was nested to the limit.
            data = node.data_with(encode_failure(replace(record, message=replace(message, data=b"null"))))
        id = "on-error-" + store.digest_of(f"{_ending_of(record)} {call.task} {node.data!r}")
        jobs.append(call.message(id, data, now, call.options_at(now, None, message.options.headers or {})))
    return jobs


async def enqueue(app: Runtime, due: Iterable[Due]) -> None:
    if not (due := [(record, text) for record, text in due if text and has_failed(record)]):
        return
    now, by_queue = await app.backend.broker.clock.now(), defaultdict(list)
    for record, text in due:
        for job in jobs_for(record, text, now):
            by_queue[job.queue].append((job, len(job.data)))
    for jobs in by_queue.values():
        for batch in store.sliced(jobs):
            await producer.submit(app, batch)


def timer_for(message: Message, text: str) -> str:
    """The name of a timer that holds the job's handlers. A job that lacks them may never join the follow-up list."""
    return Work.ON_ERROR.of(msgspec.json.encode((message.queue, message.id, text)).decode())


async def handle_timer(app: Runtime, subject: str) -> None:
    queue, id, text = msgspec.json.decode(subject, type=tuple[str, str, str])
    await enqueue(app, [(each, text) for each in await app.backend.need_jobs("on_error").get(queue, [id]) if each])


async def for_parts_around(app: Runtime, steps: Iterable[tuple[PlacedNode, Record]]) -> None:
    """Enqueues the handlers of the chains and groups around these steps, which did not succeed.

    A failure that a group allows does not reach the parts around that group.
    """
    failed: dict[Place, list[Record]] = defaultdict(list)
    for (stored, _, node), record in steps:
        outside = node.allowance.outer_handlers if node.allowance and stored.revoked_at is None else 0
        for part in node.on_error[outside:]:
            failed[stored, part].append(record)
    await _for_parts(app, failed)


async def for_steps_without_job(app: Runtime, steps: Sequence[tuple[PlacedNode, Record]]) -> None:
    await enqueue(app, [(record, record.message.options.on_error) for _, record in steps])
    await for_parts_around(app, steps)


async def for_revoked_step(app: Runtime, id: str) -> None:
    """Enqueues the handlers of a step that was revoked before its turn.

    If the step has a job after all, that job's follow-up does this instead.
    """
    if step := await store.find_step(app, id):
        nodes = {step.key: step.node}
        record, _ = (await status.step_records(step.stored, nodes))[step.key]
        if record.reason is Reason.REVOKED and not await status.jobs_of(step.stored, status.queues_of(nodes)):
            await for_steps_without_job(app, [(step, record)])


async def for_revoked(stored: StoredWorkflow) -> None:
    """Enqueues the handlers of a revoked workflow, and of its parts that were under way.

    A revoke that comes between two steps ends no job, so no job's follow-up would do this.
    """
    if not stored.header.handlers:
        return
    done = set(map(int, await stored.done_keys()))
    async for parts in store.read_nodes([(stored, f"e{number}") for number in range(stored.header.handlers)]):
        first_left = {}
        for _, key, part in parts:
            steps = range(*part.blocks[0])
            left = [number for number in steps if number not in done]
            if len(steps) == stored.header.steps or 0 < len(left) < len(steps):
                first_left[key] = str(left[0] if left else steps[-1])
        records = {
            key: Record(stored.placeholder(key, node), State.REVOKED, None, status.WORKFLOW_REVOKED, Reason.REVOKED)
            for key, node in (await stored.nodes(set(first_left.values()))).items()
        }
        failed = {(stored, part): [records[key]] for part, key in first_left.items() if key in records}
        await _for_parts(stored.app, failed)


async def _for_parts(app: Runtime, failed: Mapping[Place, Sequence[Record]]) -> None:
    """Enqueues each part's handlers for one of its failures, which is the first to be marked in the ledger.

    They run for a later failure only if the marked step has been replayed.
    """
    if not failed:
        return
    ledger, writes = app.backend.need_ledger("A workflow"), []
    marks = [(stored.group, store.HANDLED + key) for stored, key in failed]
    for (stored, key), mark in zip(failed, await store.read_all(ledger, marks), strict=True):
        if mark is None or await _was_replayed(stored, msgspec.msgpack.decode(mark, type=_Handled)):
            message = (first := failed[stored, key][0]).message
            step = message.id.partition(".")[2]
            new = store.encode(_Handled(_ending_of(first), step, message.queue, first.dead_letter is not None))
            writes.append(Write(stored.group, {store.HANDLED + key: new}, {store.HANDLED + key: mark}))
    if writes:
        await ledger.write(writes)
    # Read the marks back, since a process may have written one for the same ending and died before it enqueued.
    chosen = {
        place: record
        for place, mark in zip(failed, await store.read_all(ledger, marks), strict=True)
        for record in failed[place]
        if mark and msgspec.msgpack.decode(mark, type=_Handled).ending == _ending_of(record)
    }
    parts = await store.all_nodes(list(chosen))
    await enqueue(app, [(chosen[stored, key], part.data.decode()) for stored, key, part in parts])


async def _was_replayed(stored: StoredWorkflow, handled: _Handled) -> bool:
    if not handled.can_be_replayed:
        return False
    [job] = await stored.jobs.get(handled.queue, [stored.job_id(handled.step)])
    if job is None:
        return isinstance((await stored.outcomes([handled.step])).get(handled.step), bytes)
    return not has_failed(job) or _ending_of(job) != handled.ending
