"""What a feature implements to take part in a worker's run. Every method is called on the worker's loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from bullwork.model.transitions import Finish
from bullwork.worker.run import Run


class Part:
    """The methods that services and observers have in common."""

    def prepare(self) -> None:
        """Called once the app's lifespan is entered, before the worker connects."""

    async def run(self) -> None:
        """Runs beside the jobs until it is cancelled, after the last outcome is stored."""

    def settled(self, runs: Sequence[Run]) -> None:
        """Called once these runs' outcomes are stored. Every job comes through here, so do very little for each.

        A run's arguments, value and exception are freed afterwards, unless `Run.retain` is called."""

    def is_busy(self) -> bool:
        """While this is true, a burst does not end, and a stop waits until its timeout."""
        return False

    async def close(self) -> None:
        """The last chance to send anything that is buffered. It is cancelled after two seconds at most."""


class Observer(Part):
    """A part that no job depends on, so an error that escapes from it is only logged."""


class Service(Part):
    """A part that correctness depends on. It retries its own I/O, and an error that escapes stops the worker."""


class Limiter(Service, ABC):
    """Decides when the jobs of limited tasks start. Even a stop that has run out of time waits a few seconds while
    it is busy, so that starts which were granted but not used are given back."""

    @abstractmethod
    def admit(self, runs: list[Run]) -> None:
        """Takes runs whose task has a limit, or that have a `limit_turn`. It must start or finish each of them."""

    @abstractmethod
    def ended(self, run: Run) -> None:
        """Called once for each run that this limiter started, when its handler has really ended. That may be long after
        its outcome was stored. If `run.started_at` is 0, the handler was never called and never will be."""

    def refused(self, runs: Sequence[Run]) -> None:
        """These runs' outcomes were not stored, because their jobs are no longer this worker's."""

    def saw_rules(self, rules: Mapping[tuple[str, str], str]) -> None:
        """Called with `Exchange.rules` after each claim that returned any, before its jobs are admitted."""


class FollowUpHandler(Service, ABC):
    """Does what must happen when a job ends. It is told only of the jobs that have `Options.follow_up`, and of those
    whose task is in `tasks`."""

    tasks: frozenset[str] = frozenset()

    def claimed(self, runs: list[Run]) -> None:
        """Called before any of them is checked or started."""

    async def settling(self, runs: list[Run]) -> None:
        """Awaited just before their outcomes are sent, so that it can set `Finish.effects`. If it or the exchange
        fails, it is awaited again later. Two calls, for different runs, can overlap."""

    @abstractmethod
    def stored(self, runs: list[Run], owed: Sequence[Finish], refused: list[Run]) -> None:
        """Called after the exchange, with the runs that it stored, `Exchange.owed`, and the runs that it refused."""
