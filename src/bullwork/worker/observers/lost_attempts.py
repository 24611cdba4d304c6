"""Tells an integration of the attempts whose middleware never saw them end."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bullwork.model.retry import Reject, Retry
from bullwork.worker.contracts import Observer
from bullwork.worker.policy import DescribedError
from bullwork.worker.run import Run


class LostAttempts(Observer):
    """A pool process that dies, or is killed at the time limit, never runs the end of its middleware."""

    def __init__(self, report: Callable[[Run, BaseException], None]) -> None:
        self._report = report

    def settled(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if (error := run.exception) is None or not run.started_at or run.definition.options.executor != "process":
                continue
            # These errors were sent by a process that was still alive, so its middleware has seen them.
            if not isinstance(error, DescribedError | Retry | Reject):
                self._report(run, error)
