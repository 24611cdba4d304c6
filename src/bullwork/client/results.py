"""Waits for many jobs at once, and reads their values in few round trips."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from bullwork.brokers.contracts import Feature, Result
from bullwork.brokers.slicing import grouped, slices
from bullwork.client import missing_workers
from bullwork.client.job import READ_ALLOWANCE, RECHECK_INTERVAL, Job
from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidOption, JobTimeout
from bullwork.model.message import Record, State
from bullwork.support import checks, clock
from bullwork.support.bridge import cancel_and_wait, on_some_loop, wait_for_event
from bullwork.support.checks import Duration

# A watch costs the store something at every ending, so only this many unfinished jobs have one. They are the first in
# the list, which usually end next. All the others are read again now and then.
MOST_WATCHED = 500

#: A job's queue, if it is known, and its id.
_Key: TypeAlias = tuple[str | None, str]
_Ending: TypeAlias = Result | Record | Exception


async def get_many(
    app: Runtime, jobs: Iterable[Job[Any]], timeout: Duration | None, return_exceptions: bool
) -> list[Any]:
    app.backend.require(Feature.RESULTS)
    limit = None if timeout is None else checks.seconds("timeout", timeout)
    limit = missing_workers.time_to_wait(app.backend, limit)
    checks.flag("return_exceptions", return_exceptions)
    handles = list(checks.several("jobs", jobs))
    for index, job in enumerate(handles):
        if not isinstance(job, Job):
            hint = "For an id, use app.job(id)." if isinstance(job, str) else "A workflow has a get() of its own."
            raise InvalidOption(f"jobs[{index}] is a {type(job).__name__}, not a Job. {hint}")
        if job._app is not app and job._app.connection != app.connection:
            raise InvalidOption(f"jobs[{index}] belongs to {job._app!r}. Give it to the get_many() of that app.")
    keys = [(job.queue, job.id) for job in handles]
    waiter = _Waiter(app, dict(zip(keys, handles, strict=True)), limit, stops_at_error=not return_exceptions)
    endings = await on_some_loop(waiter.wait())
    # Values are decoded here, in the caller's thread, since that runs users' validators.
    values = []
    for key, job in zip(keys, handles, strict=True):
        if key not in endings and waiter.is_stopped:
            continue  # A later job's error has ended the wait.
        ending = endings[key]
        try:
            if isinstance(ending, Result):
                values.append(job._value(ending.task, ending.value))
            elif isinstance(ending, Record):
                values.append(job._outcome(ending))
            else:
                raise ending
        except Exception as error:
            if not return_exceptions:
                raise
            values.append(error)
    return values


class _Waiter:
    """Finds out how each job has ended. It needs a running event loop."""

    def __init__(self, app: Runtime, jobs: dict[_Key, Job[Any]], timeout: float | None, stops_at_error: bool) -> None:
        self._app = app
        self._store = app.backend.need_jobs("Reading a result")
        self._timeout = timeout
        self._deadline = math.inf if timeout is None else clock.monotonic() + timeout
        self._stops_at_error = stops_at_error
        self._unfinished = jobs
        self._endings: dict[_Key, _Ending] = {}
        self._has_error = False
        #: The queues of jobs that were given by id alone.
        self._queues: dict[_Key, str] = {}
        self._watches: dict[_Key, ExitStack] = {}
        self._may_have_ended: set[_Key] = set()
        self._wake_up = asyncio.Event()
        #: The tasks that wait for single jobs as `Job.get` does. Only rare jobs need that, such as those that may be
        #: deleted as they finish.
        self._singly: dict[_Key, asyncio.Task[None]] = {}

    async def wait(self) -> dict[_Key, _Ending]:
        try:
            try:
                if without_queue := [key for key in self._unfinished if key[0] is None]:
                    await self._find_queues(without_queue)
                await self._read(self._unfinished)
                await self._watch_until_done()
            except TimeoutError:  # The store is slow to answer. What it has answered so far still counts.
                if self._timeout is None:
                    raise
                for key in list(self._unfinished):
                    self._end(key, JobTimeout(f"Job {key[1]!r} was still unread after {self._timeout:g} s."))
            while self._singly and not self.is_stopped:
                self._wake_up.clear()
                await self._wake_up.wait()
        finally:
            for watch in self._watches.values():
                watch.close()
            await cancel_and_wait(*self._singly.values())
        if self._unfinished and not self.is_stopped:
            await self._time_out()
        return self._endings

    @property
    def is_stopped(self) -> bool:
        return self._stops_at_error and self._has_error

    async def _watch_until_done(self) -> None:
        recheck_at = clock.monotonic() + missing_workers.WARN_AFTER
        while self._unfinished and not self.is_stopped and clock.monotonic() < self._deadline:
            # A job is read once more after its watch has begun, so that no ending is missed.
            for key in islice(self._unfinished, MOST_WATCHED):
                if key not in self._watches:
                    self._watch(key)
            if not self._may_have_ended:
                self._wake_up.clear()
                await wait_for_event(self._wake_up, min(self._deadline, recheck_at) - clock.monotonic())
            keys, self._may_have_ended = self._may_have_ended, set()
            if clock.monotonic() < min(self._deadline, recheck_at):
                await self._read(keys)
                continue
            await self._read(self._unfinished)
            recheck_at = clock.monotonic() + RECHECK_INTERVAL
            if self._unfinished and clock.monotonic() < self._deadline:
                await missing_workers.warn_once(self._app.backend, self._queue_of(next(iter(self._unfinished))))

    def _watch(self, key: _Key) -> None:
        self._watches[key] = ExitStack()
        watch = self._watches[key].enter_context(self._store.watch(self._queue_of(key), key[1]))
        watch.on_set = partial(self._notice_ending, key)
        self._may_have_ended.add(key)

    def _notice_ending(self, key: _Key) -> None:
        self._may_have_ended.add(key)
        self._wake_up.set()

    def _queue_of(self, key: _Key) -> str:
        return key[0] or self._queues[key]

    async def _read(self, keys: Iterable[_Key]) -> None:
        by_queue = grouped((key[0] or self._queues[key], key) for key in keys if key in self._unfinished)
        for queue, own in by_queue.items():
            for some in slices(own):
                async with self._in_time():
                    found = await self._look_up(queue, [id for _, id in some])
                for key in some:
                    await self._record(key, found.get(key[1]))
                if self.is_stopped:
                    return

    async def _look_up(self, queue: str, ids: Sequence[str]) -> dict[str, Result | Record]:
        found: dict[str, Result | Record] = {**await self._store.results(queue, ids)}
        if others := [id for id in ids if id not in found]:
            found |= {record.message.id: record for record in await self._store.get(queue, others) if record}
        return found

    async def _record(self, key: _Key, found: Result | Record | None) -> None:
        """Acts on what a read found for a job: ends its wait, leaves it to be watched, or follows it singly."""
        if type(found) is Result:
            if found.value is not None:
                self._end(key, found)
        elif isinstance(found, Record):
            if found.state.is_final:
                self._end(key, found)
            elif found.message.options.native or found.message.options.discard:
                self._follow_singly(key)  # It may be deleted as it finishes.
        elif self._store.keeps_announcements or await self._is_future_step(key[1]):
            self._follow_singly(key)
        else:
            self._end(key, self._unfinished[key]._not_found())

    async def _is_future_step(self, id: str) -> bool:
        async with self._in_time():
            return await self._app.job_owner.placeholder(id) is not None

    async def _find_queues(self, keys: list[_Key]) -> None:
        broker, searched = self._app.backend.broker, set[str]()
        for discover in (False, True):
            async with self._in_time():
                queues = [queue for queue in await broker.queues(discover=discover) if queue not in searched]
            searched.update(queues)
            for some in slices(keys):
                ids = [id for _, id in some]
                async with self._in_time():
                    holding = await broker.queues_holding(queues, ids) if len(queues) > 1 else queues
                    found = {queue: await self._look_up(queue, ids) for queue in holding}
                for key in some:
                    if len(holders := [queue for queue in holding if key[1] in found[queue]]) > 1:
                        self._follow_singly(key)  # It raises AmbiguousJob, which names the queues.
                    elif holders:
                        self._queues[key] = self._unfinished[key].queue = holders[0]
                        await self._record(key, found[holders[0]][key[1]])
            if not (keys := [key for key in keys if key in self._unfinished and key not in self._queues]):
                return
        for key in keys:
            await self._record(key, None)

    def _follow_singly(self, key: _Key) -> None:
        async def follow(job: Job[Any]) -> None:
            try:
                left = None if self._timeout is None else max(round(self._deadline - clock.monotonic(), 3), 0)
                self._end(key, await job._finished(left))
            except Exception as error:
                self._end(key, error)
            finally:
                del self._singly[key]
                self._wake_up.set()

        self._singly[key] = asyncio.create_task(follow(self._unfinished.pop(key)))
        if key in self._watches:
            self._watches.pop(key).close()

    def _end(self, key: _Key, ending: _Ending) -> None:
        self._endings[key] = ending
        self._unfinished.pop(key, None)
        if self._watches and key in self._watches:
            self._watches.pop(key).close()
        if not (type(ending) is Result or (isinstance(ending, Record) and ending.state is State.SUCCESS)):
            self._has_error = True

    def _in_time(self) -> asyncio.Timeout:
        """The timeout for one read. Even after the deadline, a read gets READ_ALLOWANCE."""
        if self._timeout is None:
            return asyncio.timeout(None)
        return asyncio.timeout(max(self._deadline - clock.monotonic(), READ_ALLOWANCE))

    async def _time_out(self) -> None:
        hint = await missing_workers.hint(self._app.backend, self._queue_of(next(iter(self._unfinished))))
        others = f", as were {count:,} more" if (count := len(self._unfinished) - 1) else ""
        for key in self._unfinished:
            text = f"Job {key[1]!r} was still unfinished after {self._timeout:g} s{others}. {hint}"
            self._endings[key] = JobTimeout(text.rstrip())
