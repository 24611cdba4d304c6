"""A handle on one job."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, Generic, TypeVar, overload

import msgspec

from bullwork.brokers.contracts import Feature, Jobs, Result
from bullwork.client import events, history, missing_workers
from bullwork.client.changes import changed, require_unchanged
from bullwork.client.history import HistoryEntry
from bullwork.client.info import JobInfo, job_info, result_value
from bullwork.client.job_watch import IsWanted, JobWatch
from bullwork.client.runtime import Runtime
from bullwork.client.waiting import WaitReason, why_waiting
from bullwork.errors import AmbiguousJob, JobFailed, JobNotFound, JobRevoked, JobTimeout, Unsupported
from bullwork.model import signals
from bullwork.model.context import recording_journal
from bullwork.model.history import BACKOFF, SLEEP, waiting_for
from bullwork.model.message import NO_ERROR, REVOKED_ERROR, WAITING_STATES, Message, Record, State
from bullwork.model.signals import Signal
from bullwork.serialization import codec
from bullwork.support import celery_names, checks, clock
from bullwork.support.bridge import is_blocking, is_on_a_loop, on_some_loop, run_blocking, wait_for_event
from bullwork.support.checks import Duration, Key

R = TypeVar("R", covariant=True)
T = TypeVar("T")


# Notifications are hints, so a waiter also looks for itself this often.
RECHECK_INTERVAL = 5.0
# How often to look at a job that the broker does not have yet, since nothing announces the end of such a job.
_RECHECK_PLACEHOLDER = 0.5
# Only a job's end is announced, so `watch` polls for other changes. It spends at most a tenth of its time reading.
_WATCH_INTERVAL, _PAUSE_PER_READ = 0.25, 10
# Even a timeout of 0 leaves this long for one look at the store.
READ_ALLOWANCE = 1.0
# A job that was enqueued this recently is likelier to be announced than to be found finished.
_JUST_ENQUEUED = 0.002


class Origin(msgspec.Struct, gc=False):
    """What this process knows about a job whose id it generated.

    No other job can have had that id, so the broker's announcement of its result can be trusted without reading the
    job.
    """

    task: str
    #: On the monotonic clock.
    enqueued_at: float


@celery_names.explain_attributes("job")
class Job(Generic[R]):
    """A handle on one call of a task, as `delay` and `app.job` return it.

    It has only the job's `id` and `queue`, so each method asks the store. Each raises JobNotFound if the job is not
    stored, and Unsupported on a broker that has no store.
    """

    __slots__ = ("_app", "_origin", "id", "queue")

    def __init__(self, app: Runtime, id: str, queue: str | None = None, origin: Origin | None = None) -> None:
        self._app = app
        self._origin = origin
        self.id = id
        #: None until the job has been looked up, if it was asked for by id alone.
        self.queue = queue

    def __repr__(self) -> str:
        return f"<Job {self.id!r}>" if self.queue is None else f"<Job {self.id!r} in {self.queue!r}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Job):
            return NotImplemented
        return self.id == other.id and (self.queue == other.queue or None in (self.queue, other.queue))

    def __hash__(self) -> int:
        return hash(self.id)

    def get(self, timeout: Duration | None = None) -> R:
        """Waits for the job to end, and returns its value in the task's return type.

        Raises JobFailed if the job failed, JobRevoked if it was cancelled, and JobNotFound if it is not stored. Raises
        JobTimeout, which is a TimeoutError, if `timeout` passes first. The job itself then carries on.
        """
        try:
            return run_blocking(self.aget(timeout))
        except JobTimeout as error:
            if is_on_a_loop():
                error.add_note("get() held up this thread's event loop, and any worker on it. Use `await job.aget()`.")
            raise

    async def aget(self, timeout: Duration | None = None) -> R:
        self._app.backend.require(Feature.RESULTS)
        limit = None if timeout is None else checks.seconds("timeout", timeout)
        limit = missing_workers.time_to_wait(self._app.backend, limit)
        began, record = clock.monotonic(), None
        is_worth_a_look = not self._was_just_enqueued(began)
        if is_worth_a_look and is_blocking():
            record, is_worth_a_look = await self._look_in_own_thread(has_timeout=limit is not None), False
        if record is None:
            record = await on_some_loop(self._wait_until(_has_ended, limit, began, looks_first=is_worth_a_look))
        return self._outcome(record)

    def _was_just_enqueued(self, now: float) -> bool:
        return self._origin is not None and now < self._origin.enqueued_at + _JUST_ENQUEUED

    async def _look_in_own_thread(self, *, has_timeout: bool) -> Record | None:
        """The job, if it has ended. For a sync caller, this costs far less than moving to another thread to wait."""
        if (queue := self.queue) is None:
            return None
        jobs, ids = self._jobs("Reading a result"), (self.id,)
        found = await (jobs.results_at_once(queue, ids) if has_timeout else jobs.results(queue, ids))
        if found or has_timeout:
            return self._success_in(found, queue)
        [record] = await jobs.get(queue, ids)
        return record if record and _has_ended(record) else None

    def _success_in(self, results: Mapping[str, Result], queue: str) -> Record | None:
        """A record with only what `_outcome` needs."""
        if (result := results.get(self.id)) is None or result.value is None:
            return None
        return Record(Message(self.id, result.task, queue, b"{}", 0), State.SUCCESS, result.value)

    def _finished(self, timeout: float | None) -> Coroutine[Any, Any, Record]:
        return self._wait_until(_has_ended, timeout, clock.monotonic())

    def _outcome(self, record: Record) -> R:
        if record.state is State.REVOKED:
            raise JobRevoked(f"Job {self.id!r} has no result: {(record.error or REVOKED_ERROR).message}.")
        if record.state is State.FAILURE:
            error = record.error or NO_ERROR
            raise JobFailed(error.type, error.message, error.traceback, self.id)
        return self._value(record.message.task, record.value)

    def _value(self, task_name: str, stored: bytes | None) -> R:
        task = self._app.tasks.get(task_name)
        if task is not None and not task.options.store_result:
            raise Unsupported(
                f"Job {self.id!r} succeeded, but {task.name} has store_result=False. "
                "Remove that option to read its results, or look at job.info().state."
            )
        value: R = result_value(self._app, task_name, stored)
        return value

    def watch(self, timeout: Duration | None = None) -> JobWatch:
        """Returns an iterator of snapshots, for `for` or `async for`.

        It gives one at once and one whenever the job's state or progress changes, and stops after the one in which the
        job has ended. Changes that follow each other quickly may come as one. It raises JobNotFound, or JobTimeout once
        `timeout` has passed for the whole loop.
        """
        self._jobs("Watching a job")
        limit, began = None if timeout is None else checks.seconds("timeout", timeout), clock.monotonic()
        deadline = math.inf if limit is None else began + limit

        def next_record(is_wanted: IsWanted) -> Coroutine[Any, Any, Record]:
            # This is decided for each snapshot, since the body of the caller's loop may drain a sandbox.
            wait = missing_workers.time_to_wait(self._app.backend, limit)
            return self._wait_until(is_wanted, wait, began, _WATCH_INTERVAL)

        return JobWatch(self._app, next_record, deadline)

    def info(self) -> JobInfo:
        """Returns a snapshot of the job, with its state, data, value and error. Raises JobNotFound."""
        return run_blocking(self.ainfo())

    async def ainfo(self) -> JobInfo:
        return job_info(self._app, await self._record(self._jobs("Reading a job's state")))

    def why_waiting(self) -> list[WaitReason]:
        """Returns the reasons why the job is not moving on. There are none if it has finished or is simply running."""
        return run_blocking(self.awhy_waiting())

    async def awhy_waiting(self) -> list[WaitReason]:
        return await why_waiting(self._app, await self._record(self._jobs("Reading a job's state")))

    def logs(self) -> list[str]:
        """Returns the lines that the handler gave to `current().log`."""
        return run_blocking(self.alogs())

    async def alogs(self) -> list[str]:
        jobs = self._jobs("Reading a job's log")
        return await jobs.logs((await self._record(jobs)).message.queue, self.id)

    def history(self) -> list[HistoryEntry]:
        """Returns the job's steps, sleeps, signals and children so far, oldest first."""
        return run_blocking(self.ahistory())

    async def ahistory(self) -> list[HistoryEntry]:
        app, record = self._app, await self._record(self._jobs("Reading a job's history"))
        [past] = await history.read(app, record.message.queue, [self.id])
        return history.describe(app, past, await app.backend.broker.clock.now())

    @overload
    def signal(self, signal: Signal[None], *, id: Key | None = None) -> None: ...
    @overload
    def signal(self, signal: Signal[T], value: T, *, id: Key | None = None) -> None: ...
    @overload
    def signal(self, signal: str, value: object = None, *, id: Key | None = None) -> None: ...
    def signal(self, signal: Any, value: Any = None, *, id: Key | None = None) -> None:
        """Stores a signal for a durable job to `receive`. A repeat with the same `id` changes nothing.

        If you give a signal's name in place of the `Signal`, the value must be plain JSON. Raises InvalidArguments if
        the value does not fit the signal, JobFinished if the job has ended, and JobNotFound.
        """
        run_blocking(self.asignal(signal, value, id=id))

    @overload
    async def asignal(self, signal: Signal[None], *, id: Key | None = None) -> None: ...
    @overload
    async def asignal(self, signal: Signal[T], value: T, *, id: Key | None = None) -> None: ...
    @overload
    async def asignal(self, signal: str, value: object = None, *, id: Key | None = None) -> None: ...
    async def asignal(self, signal: Any, value: Any = None, *, id: Key | None = None) -> None:
        name = signal.name if isinstance(signal, Signal) else checks.name("A signal's name", signal)
        data = signal.encode(value) if isinstance(signal, Signal) else signals.encode_by_name(name, value)
        key = None if id is None else checks.key("A signal's id", id)

        async def send(seed: str | None) -> list[str]:
            queue = self.queue or (await self._record(self._jobs("A signal"))).message.queue
            if not await history.send_signal(self._app, queue, self.id, name, data, key or seed):
                raise self._not_found()
            return [self.id]

        if journal := recording_journal():
            # A durable handler sends it once, however often it resumes. The job's id and the value identify the call.
            await journal.enqueue_once(f"signal {name}", [("", codec.encode(self.id)), ("", data)], send)
        else:
            await send(None)

    def revoke(self, *, seen: JobInfo | None = None) -> bool:
        """Cancels the job, and returns True. Returns False if it had already finished.

        A waiting job never starts, and a running one is told to stop. If you give the snapshot `seen` and the job has
        changed since it was taken, this does nothing and raises JobConflict.
        """
        return run_blocking(self.arevoke(seen=seen))

    async def arevoke(self, *, seen: JobInfo | None = None) -> bool:
        jobs = self._jobs("Revoking a job")
        record = await self._record(jobs)
        if seen is not None:
            require_unchanged(job_info(self._app, record), seen)
        await self._app.job_owner.before_ending(record.message.queue, record)
        before = await revoke_job(self._app, record.message, seen.state if seen else None)
        before = await self._app.job_owner.revoked(record, before)
        if before is None:
            raise self._not_found()
        return not before.is_final

    def run_now(self, *, seen: JobInfo | None = None) -> bool:
        """Ends the wait of a job that is `scheduled` or waiting for a `retry`, and returns True.

        Returns False if the job is in another state, or is waiting for a signal or a child. `seen` is as for `revoke`.
        """
        return run_blocking(self.arun_now(seen=seen))

    async def arun_now(self, *, seen: JobInfo | None = None) -> bool:
        jobs = self._jobs("Running a delayed job early")
        record = await self._record(jobs)
        if seen is not None:
            require_unchanged(job_info(self._app, record), seen, same_wait=True)
        if waiting := waiting_for(record):
            return waiting.kind in (SLEEP, BACKOFF) and await history.end_wait(self._app, record)
        return bool(await jobs.run_now(record.message.queue, [self.id]))

    def _jobs(self, what: str) -> Jobs:
        return self._app.backend.need_jobs(what)

    async def _wait_until(
        self,
        is_wanted: IsWanted,
        timeout: float | None,
        began: float,
        interval: float = math.inf,
        *,
        looks_first: bool = False,
    ) -> Record:
        """`is_wanted` must accept a job that has ended. `timeout` counts from `began`, on the monotonic clock.

        With `looks_first`, a job that has already succeeded is read without the cost of a watch.
        """
        jobs = self._jobs("Reading a result")
        deadline = math.inf if timeout is None else began + timeout
        warn_at = began + missing_workers.WARN_AFTER
        state = "unread"
        try:
            async with asyncio.timeout(None if timeout is None else max(deadline - clock.monotonic(), READ_ALLOWANCE)):
                queue = self.queue or (await self._record(jobs)).message.queue
                if looks_first and (record := self._success_in(await jobs.results(queue, (self.id,)), queue)):
                    return record
                with jobs.watch(queue, self.id) as watch:
                    if self._was_just_enqueued(now := clock.monotonic()) and now + _JUST_ENQUEUED < deadline:
                        await wait_for_event(watch, _JUST_ENQUEUED)
                    while True:
                        # An announcement has the value, and no more of the job.
                        is_enough = is_wanted is _has_ended
                        if self._origin and is_enough and watch.announced and watch.announced.state is State.SUCCESS:
                            watch.announced.message.task = self._origin.task
                            return watch.announced
                        watch.clear()
                        read_at = clock.monotonic()
                        record = (await jobs.get(queue, (self.id,)))[0] or watch.announced
                        recheck = RECHECK_INTERVAL if record else _RECHECK_PLACEHOLDER
                        recheck = min(recheck, max(interval, _PAUSE_PER_READ * (clock.monotonic() - read_at)))
                        if (record := record or await self._app.job_owner.placeholder(self.id)) is None:
                            raise self._not_found()
                        if is_wanted(record):
                            return record
                        state = record.state
                        if clock.monotonic() >= deadline:
                            raise TimeoutError
                        if (until_warning := warn_at - clock.monotonic()) > 0:
                            recheck = min(recheck, until_warning)
                        else:
                            await missing_workers.warn_once(self._app.backend, queue)
                        await wait_for_event(watch, min(deadline - clock.monotonic(), recheck))
        except TimeoutError:
            hint = await missing_workers.hint(self._app.backend, queue) if state != "unread" else ""
            raise JobTimeout(f"Job {self.id!r} was still {state} after {timeout:g} s. {hint}".rstrip()) from None

    async def _record(self, jobs: Jobs) -> Record:
        if self.queue is not None:
            found = await self._look_in(jobs, [self.queue])
        elif placeholder := await self._app.job_owner.placeholder(self.id):
            found = [placeholder]
        else:
            broker = self._app.backend.broker
            found = await self._look_in(jobs, known := await broker.queues())
            found = found or await self._look_in(jobs, [*set(await broker.queues(discover=True)) - set(known)])
        if not found and (placeholder := await self._app.job_owner.placeholder(self.id)):
            found = [placeholder]
        if not found:
            raise self._not_found()
        if len(found) > 1:
            queues = sorted(record.message.queue for record in found)
            error = AmbiguousJob(
                f"The queues {', '.join(map(repr, queues))} each have a job {self.id!r}. Say which with queue=."
            )
            error.queues = queues
            raise error
        self.queue = found[0].message.queue
        return found[0]

    async def _look_in(self, jobs: Jobs, queues: list[str]) -> list[Record]:
        if len(queues) > 1:
            queues = await self._app.backend.broker.queues_holding(queues, (self.id,))
        return [record for queue in queues for record in await jobs.get(queue, (self.id,)) if record]

    def _not_found(self) -> JobNotFound:
        where = "" if self.queue is None else f" in queue {self.queue!r}"
        return JobNotFound(
            f"There is no job {self.id!r}{where}. It never existed here, was purged, or its result has expired."
            + (self._app.job_owner.not_found_hint(self.id) or uncommitted_hint(self._app))
        )


def _has_ended(record: Record) -> bool:
    return record.state.is_final


def uncommitted_hint(app: Runtime) -> str:
    is_possible = Feature.TRANSACTIONS in app.backend.features
    return " If it was enqueued in a transaction, it exists only once that has committed." if is_possible else ""


async def revoke_job(app: Runtime, message: Message, only_in: State | None = None) -> State | None:
    """Stores the revoke and announces it. Returns the state that the job had, if it exists."""
    before = await app.backend.need_jobs("Revoking a job").revoke(message.queue, message.id, only_in)
    if before is not None and only_in not in (None, before):
        raise changed(before)
    await announce_revokes(app, [(message, before)])
    return before


async def announce_revokes(app: Runtime, revoked: Iterable[tuple[Message, State | None]]) -> None:
    """Tells workers, event listeners and owners of stored revokes. Each job comes with the state that it had."""
    ended, marked = [], []
    for message, before in revoked:
        # This includes a job that was already revoked, in case the process that did so died before it got here.
        if before not in (None, State.SUCCESS, State.FAILURE):
            marked.append(message)
        if before is State.STARTED:
            await events.command(app.backend, events.Command("revoke", message.queue, message.id))
        elif before in WAITING_STATES:
            ended.append(events.Event("task_revoked", time.time(), None, message.id, message.task, message.queue))
    if ended:
        await events.announce(app.backend, ended)
    await app.job_owner.were_revoked(marked)
