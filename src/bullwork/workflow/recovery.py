"""Finishes what dead processes began, and clears away workflows that have ended.

Workers take turns, so the cost does not grow with the fleet. A turn is not a lock: if two overlap, some work
is done twice. Where no workflow has ever started, a look costs one read.
"""

from __future__ import annotations

from collections.abc import Awaitable

import msgspec

from bullwork.brokers.contracts import Write
from bullwork.client.runtime import Runtime
from bullwork.support.stored import readable
from bullwork.workflow import ending, store
from bullwork.workflow.progress import Progress, by_workflow, follow_up
from bullwork.workflow.store import StoredWorkflow

PATROL_INTERVAL = 2.0
#: Work that has been left for this long is taken to have lost its process.
OVERDUE = 3.0
# Between looks at the queues while no workflow is open, when only stragglers can be on their lists.
_QUIET_INTERVAL = 60.0
_REVIEWS_A_PAGE = 20


class _Turn(msgspec.Struct):
    at: float = 0.0
    queues_seen_at: float = 0.0
    cursor: str | None = None


_decode_turn = msgspec.json.Decoder(_Turn).decode


class Patrol:
    def __init__(self, app: Runtime) -> None:
        self._app = app
        self._ledger = app.backend.need_ledger("A workflow")
        self._error: Exception | None = None

    async def take_turn(self) -> None:
        ledger = self._ledger
        reading = await ledger.read([(store.PATROL, ["used", "turn"])])
        [[used, before]], now = reading.values, reading.now
        last = readable(_decode_turn, before) or _Turn()
        if not used or 0 <= now - last.at < 0.9 * PATROL_INTERVAL:
            return
        mine = msgspec.json.encode(turn := _Turn(now, last.queues_seen_at, last.cursor))
        won, open_now = await ledger.write([Write(store.PATROL, {"turn": mine}, {"turn": before}), Write(store.OPEN)])
        if won is None:
            return
        if open_now or not 0 <= now - turn.queues_seen_at < min(_QUIET_INTERVAL, self._app.result_ttl):
            turn.queues_seen_at = now
            await self._resume(now, OVERDUE)
        turn.cursor = await self._review(turn.cursor)
        await ledger.write([Write(store.PATROL, {"turn": msgspec.json.encode(turn)})])
        self._raise_any()

    async def catch_up(self, queue: str | None = None) -> None:
        """Resumes all that is left, overdue or not, or only the follow-ups of one queue."""
        if queue is not None:
            await self._follow_up(queue, 0)
        else:
            await self._resume(await self._ledger.now(), 0)
        self._raise_any()

    async def _resume(self, now: float, overdue: float) -> None:
        for id, since in (await self._ledger.items(store.STARTING)).items():
            if now - (readable(float, since) or 0) >= overdue:
                await self._attempt(self._begin(id))
        for queue in await self._ledger.items(store.QUEUES):
            await self._follow_up(queue, overdue)

    async def _begin(self, id: str) -> None:
        stored = StoredWorkflow(self._app, id)
        if await stored.load():
            await Progress(stored).begin()
        else:
            await self._ledger.write([Write(store.STARTING, {id: None})])

    async def _follow_up(self, queue: str, overdue: float) -> None:
        jobs = self._app.backend.need_jobs("A workflow")
        began = self._app.backend.broker.clock.estimate()
        while records := await jobs.follow_ups(queue, overdue, store.SLICE):
            ended = by_workflow(records).items()
            worked = [await self._attempt(follow_up(self._app, *each)) for each in ended]
            # A page may be short because its jobs are large. Jobs that end meanwhile are left to their workers.
            is_recent = len(records) < store.SLICE and any((each.finished_at or began) >= began for each in records)
            if is_recent or not any(worked):
                return

    async def _review(self, cursor: str | None) -> str | None:
        """Goes on for as long as it finds work. Workflows that wait on dead letters are passed a page a turn."""
        while True:
            page = await self._ledger.scan(store.WATCHED, cursor, _REVIEWS_A_PAGE)
            cursor, ended = page.cursor, 0
            for id, _ in page.items:
                try:
                    ended += await ending.review(StoredWorkflow(self._app, id))
                except Exception as error:
                    self._error = error
            if cursor is None or not ended:
                return cursor

    async def _attempt(self, work: Awaitable[None]) -> bool:
        """One workflow's trouble must not hold up the others, so it is raised at the end."""
        try:
            await work
        except Exception as error:
            self._error = error
            return False
        return True

    def _raise_any(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error
