"""Child jobs and workflows: starting one, bringing its ending to the parent's history, and revoking it.

A child names its parent in its follow-up, so whoever does that follow-up reports the ending, at least once. The value
is copied into the parent's history, where it outlasts the child.
"""

from __future__ import annotations

import enum
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from bullwork.brokers.contracts import Append, Refusal
from bullwork.brokers.slicing import grouped, slices_by_size
from bullwork.client import history, producer
from bullwork.client.job import Job
from bullwork.client.runtime import Runtime
from bullwork.durable import digests
from bullwork.errors import BullworkError, InvalidOption, JobFailed, JobNotFound, JobRevoked
from bullwork.model.history import CHILD, FORMAT_VERSION, Entry, Event, Identity, Kind, encode, wait_name
from bullwork.model.message import REVOKED_ERROR, WAITER, ErrorInfo, Message, Record, State
from bullwork.serialization import codec
from bullwork.workflow import Flow, Signature, Workflow, starting, status, store
from bullwork.workflow.nodes import Call
from bullwork.workflow.plan import Plan
from bullwork.workflow.results import result_of
from bullwork.workflow.store import StoredWorkflow

_TOO_LARGE = ErrorInfo("InvalidResult", "its results take over 16 MiB. Store them elsewhere and return references")


class Absent(enum.Enum):
    """Why a child has no ending."""

    RUNNING = enum.auto()
    MISSING = enum.auto()


class Parent(NamedTuple):
    queue: str
    id: str
    call: Identity

    def as_waiter(self) -> str:
        return WAITER + msgspec.json.encode(self).decode()

    @classmethod
    def of(cls, waiter: str) -> Parent:
        return msgspec.json.decode(waiter.removeprefix(WAITER), type=Parent)


class Planned(NamedTuple):
    """A child that has been checked and is ready to start."""

    #: The name of its task, or of a workflow's first task.
    name: str
    digest: int
    #: A job's queue. It is empty for a workflow.
    queue: str
    #: Makes its id from hex digits.
    id_from: Callable[[str], str]
    #: Starts the child. Calling it again with the same id changes nothing.
    start: Callable[[str, Parent], Awaitable[object]]
    #: The queue and order key of each of its jobs that has one.
    order_keys: set[tuple[str, str]]


def plan(app: Runtime, child: object) -> Planned:
    if not isinstance(child, Signature | Flow):
        raise InvalidOption(f"call() takes a call, a chain or a group, not {child!r}. Write task.si(...).")
    if child.app is not app:
        raise InvalidOption(f"A child must belong to its parent's App, but {child!r} has another.")
    given = child.task.call_options if isinstance(child, Signature) else child
    for option in ("id", "numbered", "dedupe_key", "connection"):
        if getattr(given, option, None) not in (None, False):
            raise InvalidOption(f"A child cannot use {option}=: its parent names it, and starts it once.")
    if isinstance(child, Signature):
        [job] = child.task.route.messages([child.data()], [""])
        digest = digests.of_calls(app.tasks, [(job.task, job.data)])
        return Planned(job.task, digest, job.queue, str, partial(_start_job, child), _order_keys([job]))
    graph = Plan(child)
    digest = digests.of_calls(app.tasks, graph.step_calls())
    keys = _order_keys(node.call for node in graph.nodes.values() if node.call)
    return Planned(graph.tasks[0], digest, "", partial(store.new_id, app), partial(_start_workflow, app, graph), keys)


def _order_keys(jobs: Iterable[Message | Call]) -> set[tuple[str, str]]:
    return {(job.queue, job.options.order_key) for job in jobs if job.options.order_key is not None}


async def holder_of(app: Runtime, order_keys: set[tuple[str, str]], job: Message | None) -> Message | None:
    """Returns the job if it has one of these order keys, or else its nearest waiting ancestor that has one."""
    while job is not None and order_keys:
        if (job.queue, job.options.order_key) in order_keys:
            return job
        job = await _waiting_parent(app, job)
    return None


async def _waiting_parent(app: Runtime, child: Message) -> Message | None:
    waiter = child.options.follow_up
    if (step := store.step_of(child.id)) and await (stored := StoredWorkflow(app, step[0])).load():
        waiter = stored.header.waiter
    # A schedule waits for its runs too. Only a parent's name is a JSON array.
    if waiter is None or not waiter.startswith(WAITER + "["):
        return None
    parent = Parent.of(waiter)
    [record] = await app.backend.need_jobs("A child").get(parent.queue, [parent.id])
    return None if record is None or record.state.is_final else record.message


async def _start_job(call: Signature[Any], id: str, parent: Parent) -> None:
    await call.app.backend.broker.clock.now()
    [message] = call.task.route.messages([call.data()], [id])
    message.options = replace(message.options, follow_up=parent.as_waiter(), discard=False)
    await producer.submit_for_user(call.app, [message])


async def _start_workflow(app: Runtime, graph: Plan, id: str, parent: Parent) -> None:
    await starting.start(app, graph, id, waiter=parent.as_waiter(), is_users_call=True)


async def ending_of(app: Runtime, began: Entry) -> Entry | Absent:
    """Returns the ending of the child that this entry names, or the reason that it has none."""
    id, queue = began.child or "", began.value.decode()
    if queue:
        [record] = await app.backend.need_jobs("A child").get(queue, [id])
        return Absent.MISSING if record is None else _job_ending(app, began.identity, record, began.at)
    ended = partial(Entry, FORMAT_VERSION, began.identity, at=app.backend.broker.clock.estimate(), child=id)
    failed = partial(ended, Event.FAILED, started_at=began.at)
    try:
        if (stored := await Workflow[Any](app, id).outcome()) is None:
            return Absent.RUNNING
        value = encode(await result_of(stored, stored.header.result, lambda task, value: {task: value}))
    except JobNotFound:
        return Absent.MISSING
    except JobFailed as error:
        return failed(value=error.job_id.encode(), error=ErrorInfo(error.type, error.message, error.traceback))
    except JobRevoked as error:
        return failed(error=ErrorInfo(REVOKED_ERROR.type, str(error)))
    if len(value) > codec.MAX_BYTES:
        return failed(value=id.encode(), error=_TOO_LARGE)
    return ended(Event.SUCCEEDED, value=value)


def _job_ending(app: Runtime, call: Identity, record: Record, began_at: float | None) -> Entry | Absent:
    message, error = record.message, record.error or REVOKED_ERROR
    at = record.finished_at or app.backend.broker.clock.estimate()
    entry = Entry(FORMAT_VERSION, call, Event.FAILED, at, started_at=began_at, child=message.id)
    if record.state is State.SUCCESS:
        entry.event, entry.value = Event.SUCCEEDED, encode({message.task: record.value or b"null"})
    elif record.state is State.FAILURE:
        entry.value, entry.error = message.id.encode(), error
    elif record.state is State.REVOKED:
        entry.error = ErrorInfo(error.type, f"Job {message.id!r} has no result: {error.message}.")
    else:
        return Absent.RUNNING
    return entry


def error_of(ending: Entry) -> BullworkError:
    """The error to raise in the parent. A failure's value is the id of the job that failed, and a revoke has none."""
    error = ending.error or REVOKED_ERROR
    if not ending.value:
        return JobRevoked(error.message)
    return JobFailed(error.type, error.message, error.traceback, ending.value.decode())


async def resume(app: Runtime, began: Entry) -> bool:
    """Replays the failed jobs of a child. Returns False, and revokes the child, if that cannot make it succeed."""
    id, queue, broker = began.child or "", began.value.decode(), app.backend.broker
    if queue:
        await broker.replay(queue, [id])
    elif await (stored := StoredWorkflow(app, id)).load() and stored.end is None:
        async with aclosing(status.blockers(stored)) as pages:
            failed = [(each.failure.queue, stored.job_id(each.key)) async for page in pages for each in page]
        for name, ids in grouped(failed).items():
            await broker.replay(name, ids)
    ending = await ending_of(app, began)
    if ending is Absent.RUNNING or (isinstance(ending, Entry) and ending.error is None):
        return True
    # What has been replayed may have failed again already, and then the parent must hear of that.
    if isinstance(ending, Entry) and ending.value and await _is_dead_letter(app, ending.value.decode(), queue or None):
        return True
    await _revoke(app, began)
    return False


async def _is_dead_letter(app: Runtime, id: str, queue: str | None) -> bool:
    try:
        info = await Job[Any](app, id, queue).ainfo()
    except JobNotFound:
        return False
    return info.started_at is not None and info.dead_letter_queue is not None


async def report_jobs(app: Runtime, records: Sequence[Record]) -> None:
    successes = []
    for record in records:
        parent = Parent.of(record.message.options.follow_up or "")
        if record.state is State.SUCCESS and isinstance(ending := _job_ending(app, parent.call, record, None), Entry):
            successes.append((parent, ending))
        else:
            await report(app, parent, record.message.id)
    await _deliver(app, successes)


async def report(app: Runtime, parent: Parent, child: str) -> None:
    """Adds the child's ending to its parent's history. The history is read before the child, so a failure that is found
    cannot be one that the parent has already replayed."""
    [past] = await history.read(app, parent.queue, [parent.id], is_lenient=True)
    call = past.calls.get(parent.call)
    if call is None or call.began is None or call.child != child or call.success:
        return
    ending = await ending_of(app, call.began)
    if isinstance(ending, Entry) and (ending.error is None or (call.wait and not call.outcome)):
        await _deliver(app, [(parent, ending)])


async def _deliver(app: Runtime, endings: Sequence[tuple[Parent, Entry]]) -> None:
    jobs = app.backend.need_jobs("A child")
    for queue, own in grouped((parent.queue, (parent, ending)) for parent, ending in endings).items():
        for some in slices_by_size(own, lambda each: len(each[1].value)):
            appends = [_append_of(*each) for each in some]
            for (parent, ending), append, answer in zip(some, appends, await jobs.append(queue, appends), strict=True):
                if answer == Refusal.FINISHED and ending.error is None and await _replay_parent(app, parent, ending):
                    await jobs.append(queue, [append])


def _append_of(parent: Parent, ending: Entry) -> Append:
    key = parent.call.entry_key(f"{ending.child} {ending.error and ending.started_at}")
    return Append(parent.id, key, encode(ending), wakes=wait_name(CHILD, ending.child or ""))


async def _replay_parent(app: Runtime, parent: Parent, success: Entry) -> bool:
    """Replays a parent that failed because of this child, now that the child has been replayed and has succeeded."""
    [past] = await history.read(app, parent.queue, [parent.id], is_lenient=True)
    call = past.calls.get(parent.call)
    if call is None or call.escaped is None or call.child != success.child:
        return False
    return bool(await app.backend.broker.replay(parent.queue, [parent.id]))


async def revoke_children(app: Runtime, parents: Sequence[Message]) -> None:
    """Revokes the unfinished children of these jobs. Each of those revokes calls this again, for the grandchildren."""
    for queue, ids in grouped((parent.queue, parent.id) for parent in parents).items():
        for past in await history.read(app, queue, ids, is_lenient=True):
            for identity, call in past.calls.items():
                if identity.kind is Kind.CHILD and call.began is not None and call.success is None:
                    await _revoke(app, call.began)


async def _revoke(app: Runtime, began: Entry) -> None:
    id, queue = began.child or "", began.value.decode()
    with suppress(JobNotFound):
        await (Job[Any](app, id, queue) if queue else Workflow[Any](app, id)).arevoke()
