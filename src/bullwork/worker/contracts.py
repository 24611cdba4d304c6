"""What a feature implements to take part in a worker's run. Every method is called on the worker's loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from bullwork.model.transitions import Finish
from bullwork.worker.run import Run


class Part:
    """The life that services and observers have in common."""

    def prepare(self) -> None:
        """Called once the app's lifespan is entered, before the worker connects."""

    async def run(self) -> None:
        """Runs beside the jobs until it is cancelled, after the last outcome is stored."""

    def settled(self, runs: Sequence[Run]) -> None:
        """These runs' outcomes were just stored. This is the hot path: do next to nothing for each.

        A run's call, value and exception are freed afterwards, unless it is retained."""

    def is_busy(self) -> bool:
        """True holds back the end of a burst, and of a stop until its timeout."""
        return False

    async def close(self) -> None:
        """A last, best-effort flush. It is cut short after two seconds at most."""


class Observer(Part):
    """No job depends on it, so an error that escapes from it is only logged."""


class Service(Part):
    """Correctness depends on it. It retries its own I/O, and an error that escapes from it stops the worker."""


class Limiter(Service, ABC):
    """Decides when the jobs of limited tasks start. Even a stop that has run out of time waits a few seconds while
    it is busy, so that starts which were granted but not used are given back."""

    @abstractmethod
    def admit(self, runs: list[Run]) -> None:
        """Each run's task has a limit, or the run has a `limit_turn`. Each must be started or finished."""

    @abstractmethod
    def ended(self, run: Run) -> None:
        """Once for each run that this limiter started: its handler has really ended, which may be long after its
        outcome was stored. If `run.started_at` is 0, the handler was never called and never will be."""

    def refused(self, runs: Sequence[Run]) -> None:
        """These runs' outcomes were not stored, because their jobs are no longer this worker's."""

    def saw_rules(self, rules: Mapping[tuple[str, str], str]) -> None:
        """`Exchange.rules`, after each claim that found any, and before its jobs are admitted."""


class FollowUpHandler(Service, ABC):
    """Carries out what waits for a job. It is told only of jobs that have `Options.follow_up`, or one of `tasks`."""

    tasks: frozenset[str] = frozenset()

    def claimed(self, runs: list[Run]) -> None:
        """Called before any of them is checked or started."""

    async def settling(self, runs: list[Run]) -> None:
        """Awaited just before their outcomes are sent, so that it can set `Finish.effects`. If it or the exchange
        fails, it is awaited again later. Two calls, for different runs, can overlap."""

    @abstractmethod
    def stored(self, runs: list[Run], owed: Sequence[Finish], refused: list[Run]) -> None:
        """The answer to `settling`: the runs whose outcomes were stored, `Exchange.owed`, and those that were not."""
