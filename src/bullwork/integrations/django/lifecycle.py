"""Sends Django's `task_finished` signal at the end of each job."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from django.tasks.signals import task_finished

from bullwork.model.message import Record
from bullwork.model.transitions import Finish
from bullwork.support.batcher import Batcher
from bullwork.worker.background import RetryLoop
from bullwork.worker.contracts import Observer
from bullwork.worker.executors.frames import BACKLOG_WITH_LOCALS
from bullwork.worker.frameworks import framework_in_use
from bullwork.worker.pump import Pump
from bullwork.worker.run import Run

_MOST_UNSIGNALLED = 1000


class FinishSignals(Observer):
    """Sends `task_finished` once the outcome is stored: only then is it known to be final, and to count."""

    def __init__(
        self, sender: type, tasks: Container[str], result_of: Callable[[Record], object | None], pump: Pump
    ) -> None:
        self._sender = sender
        self._tasks = tasks
        self._result_of = result_of
        self._pump = pump
        self._finished = Batcher(self._send_batch)
        self._retained: list[Run] = []
        self._holding_back = False

    def settled(self, runs: Sequence[Run]) -> None:
        ended = [run for run in runs if isinstance(run.outcome, Finish) and run.task in self._tasks]
        if self._finished.waiting < BACKLOG_WITH_LOCALS:
            for run in ended:
                run.retain()
            self._retained += ended
        self._finished.add(*[(run, run.exception) for run in ended])
        if self._finished.waiting > _MOST_UNSIGNALLED and not self._holding_back:
            self._holding_back = True
            self._pump.pause_claims()

    def is_busy(self) -> bool:
        return self._finished.is_busy()

    async def run(self) -> None:
        await RetryLoop("send task_finished").repeat(self._finished.handle_next)

    async def _send_batch(self, runs: list[tuple[Run, BaseException | None]]) -> None:
        retained, self._retained = self._retained, []
        if self._holding_back:
            self._holding_back = False
            self._pump.resume_claims()
        try:
            await framework_in_use().call_hook(lambda: self._send_all(runs))
        finally:
            for run in retained:
                run.release()

    def _send_all(self, runs: Sequence[tuple[Run, BaseException | None]]) -> None:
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
        if (result := self._result_of(run.record())) is not None:
            task_finished.send_robust(self._sender, task_result=result)
