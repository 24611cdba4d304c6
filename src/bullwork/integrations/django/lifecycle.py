"""Sends Django's `task_finished` signal at the end of each job."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from django.tasks.signals import task_finished

from bullwork.integrations.django_orm import like_a_request
from bullwork.model.transitions import Finish
from bullwork.worker.background import Extension, RetryLoop
from bullwork.worker.executors.frames import BACKLOG_WITH_LOCALS

if TYPE_CHECKING:
    from bullwork.integrations.django.project import Project
    from bullwork.worker.lifecycle import Session
    from bullwork.worker.run import Run

_MOST_UNSIGNALLED = 1000


class FinishSignals(Extension):
    """Sends `task_finished` once the outcome is stored: only then is it known to be final, and to count."""

    def __init__(self, project: Project, session: Session) -> None:
        self._project = project
        self._pump = session.pump
        self._finished: list[tuple[Run, BaseException | None]] = []
        self._retained: list[Run] = []
        self._has_finished = asyncio.Event()
        self._sending = False
        self._holding_back = False

    def settled(self, runs: Sequence[Run]) -> None:
        tasks = self._project.tasks
        keeps_locals = len(self._finished) < BACKLOG_WITH_LOCALS
        for run in runs:
            if run.outcome and run.outcome.state.is_final and run.task in tasks:
                self._finished.append((run, run.exception))
                if keeps_locals:
                    run.retain()
                    self._retained.append(run)
        if self._finished:
            self._has_finished.set()
        if len(self._finished) > _MOST_UNSIGNALLED and not self._holding_back:
            self._holding_back = True
            self._pump.pause_claims()

    def is_busy(self) -> bool:
        return self._sending or bool(self._finished)

    async def run(self) -> None:
        await RetryLoop("send task_finished").repeat(self._send_batch)

    async def _send_batch(self) -> None:
        await self._has_finished.wait()
        self._has_finished.clear()
        runs, self._finished, self._sending = self._finished, [], True
        retained, self._retained = self._retained, []
        if self._holding_back:
            self._holding_back = False
            self._pump.resume_claims()
        try:
            await asyncio.to_thread(self._send_all, runs)
        finally:
            self._sending = False
            for run in retained:
                run.release()

    def _send_all(self, runs: Sequence[tuple[Run, BaseException | None]]) -> None:
        with like_a_request():
            for run, error in runs:
                if error is None:
                    self._send(run)
                    continue
                # Receivers, Django's own logger among them, read the error from sys.exc_info().
                traceback = error.__traceback__
                try:
                    raise error
                except BaseException:
                    error.__traceback__ = traceback
                    self._send(run)

    def _send(self, run: Run) -> None:
        assert isinstance(run.outcome, Finish)
        record = run.outcome.record()
        record.started_at, record.finished_at = run.started_at, run.finished_at or time.time()
        if (result := self._project.result_of(record)) is not None:
            task_finished.send_robust(self._project.sender, task_result=result)
