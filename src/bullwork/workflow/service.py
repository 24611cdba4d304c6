"""Moves workflows on as this worker finishes their steps, and takes its turns at recovering others'."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from bullwork.client.runtime import Runtime
from bullwork.model.message import Record
from bullwork.model.transitions import Finish
from bullwork.worker.background import RetryLoop
from bullwork.worker.contracts import Service
from bullwork.worker.run import Run
from bullwork.workflow import recovery
from bullwork.workflow.progress import by_workflow, follow_up

_AT_ONCE = 16
# The store lists every follow-up too. So those past this many, and those that fail, can be left to the patrol.
_MAX_BACKLOG = 20_000


class FollowUps(Service):
    def __init__(self, app: Runtime, *, burst: bool, is_stopping: Callable[[], bool]) -> None:
        self._app = app
        self._is_stopping = is_stopping
        self._patrol = recovery.Patrol(app)
        self._waiting: dict[str, list[Record]] = {}
        self._backlog = 0
        #: Workflows being moved on. Their steps that end meanwhile make up the next batch.
        self._in_hand: set[str] = set()
        self._arrived = asyncio.Event()
        self._trouble = RetryLoop("move a workflow on")
        # A burst may be over before its first turn, and must not leave work behind.
        self._must_catch_up = burst

    def settled(self, runs: Sequence[Run]) -> None:
        if not (steps := [run.outcome for run in runs if run.message.options.follow_up]):
            return
        if self._backlog > _MAX_BACKLOG:
            self._must_catch_up = True
            return
        records = (each.record() for each in steps if isinstance(each, Finish))
        for workflow, ended in by_workflow(records).items():
            self._waiting.setdefault(workflow, []).extend(ended)
            self._backlog += len(ended)
        self._arrived.set()

    def is_busy(self) -> bool:
        return bool(self._backlog) or (self._must_catch_up and not self._is_stopping())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(RetryLoop("recover workflows").repeat(self._recover, recovery.PATROL_INTERVAL))
            while True:
                await self._arrived.wait()
                self._arrived.clear()
                while len(self._in_hand) < _AT_ONCE and (
                    workflow := next((each for each in self._waiting if each not in self._in_hand), None)
                ):
                    self._in_hand.add(workflow)
                    tasks.create_task(self._move_on(workflow, self._waiting.pop(workflow)))

    async def _move_on(self, workflow: str, records: list[Record]) -> None:
        try:
            await follow_up(self._app, workflow, records)
        except Exception as error:
            self._trouble.failed(error)
            self._must_catch_up = True
        else:
            self._trouble.worked()
        finally:
            self._backlog -= len(records)
            self._in_hand.discard(workflow)
            self._arrived.set()

    async def _recover(self) -> None:
        try:
            if self._must_catch_up and not self._backlog:
                await self._patrol.catch_up()
                self._must_catch_up = False
        finally:
            await self._patrol.take_turn()
