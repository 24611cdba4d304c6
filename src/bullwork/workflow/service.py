"""The worker's part in workflows. It gives steps their effects, does their deferred follow-ups, and fires timers."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from bullwork.brokers.contracts import Feature
from bullwork.client.runtime import Runtime
from bullwork.errors import BrokerUnavailable
from bullwork.model.effects import Effects
from bullwork.model.message import ON_ERROR, Record, State
from bullwork.model.transitions import Finish
from bullwork.support.batcher import Batcher
from bullwork.support.bridge import cancel_and_wait
from bullwork.worker.background import RetryLoop
from bullwork.worker.contracts import FollowUpHandler
from bullwork.worker.run import Run
from bullwork.workflow import handlers, on_error, recovery, store, timers
from bullwork.workflow.after_success import effects_of
from bullwork.workflow.pages import PageCache, PageId, page_of
from bullwork.workflow.progress import follow_up

#: Less than `timers.OVERDUE`, so that a timer is seen before it is due.
LOOK_INTERVAL = 2.0
# Where the broker and the ledger are separate servers, either can lose its latest writes, and a timer with them.
_RECHECK_INTERVAL = 60.0
# Several batches run at once, so that a large fan-out does not hold up other workflows.
_BATCHES_AT_ONCE = 3
# The broker also lists the deferred follow-ups, so those beyond this many can be read back later.
_MAX_BACKLOG = 20_000


class FollowUps(FollowUpHandler):
    def __init__(self, app: Runtime, queues: Sequence[str], *, burst: bool, is_stopping: Callable[[], bool]) -> None:
        self._app = app
        self._queues = queues
        self._burst = burst
        self._is_stopping = is_stopping
        self.tasks = frozenset(name for name, task in app.tasks.items() if task.options.on_error)
        self._has_effects = Feature.EFFECTS in app.backend.features
        self._cache = PageCache(app.backend.need_ledger("A workflow"))
        self._reads: list[asyncio.Task[None]] = []
        #: The page, the workflow and the key of each claimed step. It stays empty on a set-up without effects.
        self._steps: dict[Run, tuple[PageId, tuple[str, str]]] = {}
        self._settling: set[Run] = set()
        self._deferred: Batcher[Record] = Batcher(self._follow_up)
        self._ended: Batcher[str] = Batcher(partial(store.wake_waiters, app))
        #: Failing runs whose job lacks its task's `on_error` handler, each with that handler and with its timer.
        self._unhandled: dict[Run, tuple[str, timers.Watchdog]] = {}
        self._to_handle: Batcher[tuple[timers.Watchdog, on_error.Due | None]] = Batcher(self._handle)
        #: Queues whose follow-up list must be read.
        self._to_catch_up: Batcher[str] = Batcher(self._catch_up)
        # Its timers name the queues on which this worker has follow-ups to do, in case it dies before it does them.
        self._watchdog = timers.Watchdog(app, timers.long_delays(), even_if_full=True)
        self._watchdog_lock = asyncio.Lock()
        self._mark = os.urandom(8).hex()
        self._recent: set[str] = set()
        self._has_started = False

    def claimed(self, runs: list[Run]) -> None:
        if not self._has_effects:
            return
        pages: dict[PageId, None] = {}
        for run in runs:
            if (step := store.step_of(run.message.id)) and step[0] == run.message.options.follow_up:
                pages[page := page_of(*step)] = None
                self._steps[run] = page, step
        if missing := self._cache.lacks(pages):
            self._reads.append(read := asyncio.create_task(self._read_ahead(missing)))
            read.add_done_callback(self._reads.remove)

    async def settling(self, runs: list[Run]) -> None:
        if self.tasks:
            await self._watch_unhandled(runs)
            runs = [run for run in runs if run.message.options.follow_up]
        self._settling.update(runs)
        names = {timers.follow_ups_of(queue, self._mark) for queue in {run.message.queue for run in runs}}
        self._recent |= names
        if not self._is_watched(names):
            async with self._watchdog_lock:
                if not self._is_watched(names):
                    await self._watchdog.renew(self._recent.union(names, self._watchdog.names))
        steps, pages = self._steps, self._cache.pages
        if self._reads:
            # Let the page read for the latest claim go out first. Behind this exchange, it would delay the next one.
            await asyncio.sleep(0)
        # Wait for as few reads as possible, oldest first, since a later one may be queued behind a whole exchange.
        for read in self._reads.copy():
            if all(steps[run][0] in pages for run in runs if run in steps):
                break
            await asyncio.wait([read])
        now = self._app.backend.broker.clock.estimate()
        for run in runs:
            if type(outcome := run.outcome) is Finish and self._has_effects:
                try:
                    outcome.effects = self._effects_of(outcome, steps.get(run), now)
                except Exception:
                    # Defer the follow-up, since that path can deal with a lasting error without holding up the
                    # exchange.
                    outcome.effects = None

    def stored(self, runs: list[Run], owed: Sequence[Finish], refused: list[Run]) -> None:
        not_applied, records, ended = set(map(id, owed)), [], []
        if self._unhandled:
            self._queue_unhandled(runs, refused)
        for run in runs:
            if type(outcome := run.outcome) is Finish and run.message.options.follow_up:
                effects, outcome.effects = outcome.effects, None
                if effects is None or id(outcome) in not_applied:
                    records.append(outcome.record())
                elif run in self._steps and not (effects.jobs or effects.unless_last):
                    ended.append(self._steps[run][0][0])
        for run in (*runs, *refused):
            self._steps.pop(run, None)
            self._settling.discard(run)
        self._ended.add(*ended)
        if self._deferred.waiting < _MAX_BACKLOG:
            self._deferred.add(*records)
        else:
            self._to_catch_up.add(*{record.message.queue for record in records})

    def is_busy(self) -> bool:
        is_behind = self._to_catch_up.is_busy() or not self._has_started
        has_work = self._deferred.is_busy() or self._ended.is_busy() or self._to_handle.is_busy()
        return has_work or (is_behind and not self._is_stopping())

    async def run(self) -> None:
        moving_on = RetryLoop("move workflows on")
        await asyncio.gather(
            *(moving_on.repeat(self._deferred.handle_next) for _ in range(_BATCHES_AT_ONCE)),
            RetryLoop("catch up with workflows").repeat(self._to_catch_up.handle_next),
            RetryLoop("wake those who wait for workflows").repeat(self._ended.handle_next),
            RetryLoop("enqueue on_error handlers").repeat(self._to_handle.handle_next),
            RetryLoop("renew the timers of workflows").repeat(self._renew_watchdog, timers.OVERDUE / 3),
            RetryLoop("recover workflows").repeat(self._recover),
            *(() if self._has_effects else [RetryLoop("look for lost follow-ups").repeat(self._recheck)]),
        )

    async def close(self) -> None:
        await cancel_and_wait(*self._reads)
        if self._watchdog.names and not self._has_follow_ups():
            with suppress(BrokerUnavailable):
                await self._watchdog.renew(())

    def _effects_of(self, ending: Finish, place: tuple[PageId, tuple[str, str]] | None, now: float) -> Effects | None:
        options, has_succeeded = ending.message.options, ending.state is State.SUCCESS
        if place is not None:
            page, step = place
            found = self._cache.edges(page, step[1]) if has_succeeded else None
            return found and effects_of(self._app, ending, step, *found, now)
        if options.follow_up == ON_ERROR and (has_succeeded or not self._app.enqueue_wrappers):
            return Effects(jobs=() if has_succeeded else on_error.jobs_for(ending.record(), options.on_error, now))
        return None

    async def _watch_unhandled(self, runs: list[Run]) -> None:
        """Sets a timer for each failing job that lacks its task's handler, before the failure is stored."""
        failing = [run for run in runs if type(run.outcome) is Finish and run.outcome.state is not State.SUCCESS]
        if texts := {run: text for run in failing if (text := handlers.not_carried(self._app, run.message))}:
            watchdog = timers.Watchdog(self._app, timers.long_delays(), even_if_full=True)
            await watchdog.renew([on_error.timer_for(run.message, text) for run, text in texts.items()])
            self._unhandled.update((run, (text, watchdog)) for run, text in texts.items())

    def _queue_unhandled(self, stored: list[Run], refused: list[Run]) -> None:
        """All the runs of one watchdog are added together, so they are handled together."""
        lost, added = set(refused), []
        for run in (*stored, *refused):
            if found := self._unhandled.pop(run, None):
                added.append((found[1], None if run in lost else (run.record(), found[0])))
        self._to_handle.add(*added)

    async def _handle(self, items: list[tuple[timers.Watchdog, on_error.Due | None]]) -> None:
        await on_error.enqueue(self._app, [due for _, due in items if due])
        for watchdog in {watchdog for watchdog, _ in items}:
            await watchdog.renew(())

    async def _read_ahead(self, pages: list[PageId]) -> None:
        # If the pages cannot be read, the follow-ups of their steps are deferred.
        with suppress(BrokerUnavailable):
            await self._cache.read(pages)

    async def _follow_up(self, records: list[Record]) -> None:
        try:
            await follow_up(self._app, records)
        except BaseException:
            self._to_catch_up.add(*{record.message.queue for record in records})
            raise

    async def _catch_up(self, queues: list[str]) -> None:
        try:
            for queue in set(queues):
                await recovery.follow_up_listed(self._app, queue)
        except BaseException:
            self._to_catch_up.put_back(set(queues))
            raise

    def _has_follow_ups(self) -> bool:
        return bool(self._settling) or self._deferred.is_busy() or self._to_catch_up.is_busy()

    def _is_watched(self, names: set[str]) -> bool:
        return names.issubset(self._watchdog.names) and self._watchdog.age < timers.OVERDUE * 2 / 3

    async def _renew_watchdog(self) -> None:
        async with self._watchdog_lock:
            names, self._recent = self._recent.union(self._watchdog.names if self._has_follow_ups() else ()), set()
            if names or self._watchdog.names:
                await self._watchdog.renew(names)

    async def _recover(self) -> None:
        ahead = 0.0
        if not self._has_started:
            await recovery.migrate(self._app)
            await self._check_own_queues()
            # A burst worker may stop before a timer is due, and must not leave that work behind.
            ahead = 2 * timers.OVERDUE if self._burst else 0.0
        try:
            wait = await timers.fire(self._app, partial(recovery.handle_timer, self._app), ahead)
        finally:
            self._has_started = True
        await asyncio.sleep(min(max(wait, 0.01), LOOK_INTERVAL))

    async def _recheck(self) -> None:
        await asyncio.sleep(_RECHECK_INTERVAL)
        await self._check_own_queues()

    async def _check_own_queues(self) -> None:
        if self.tasks or await self._app.backend.need_ledger("A workflow").size(store.OPEN):
            for queue in self._queues:
                await recovery.follow_up_listed(self._app, queue, 0 if self._burst else timers.OVERDUE)
