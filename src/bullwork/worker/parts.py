"""The services and observers of one run, and what becomes of their errors."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

from bullwork.worker.contracts import FollowUpHandler, Limiter, Observer, Part
from bullwork.worker.run import Run

log = logging.getLogger("bullwork.worker")

P = ParamSpec("P")
T = TypeVar("T", bound=Part)


class Parts:
    def __init__(self, stop_worker: Callable[[BaseException], None]) -> None:
        self._stop_worker = stop_worker
        self._parts: list[Part] = []
        self._told_of_outcomes: list[Part] = []
        self.limiter: Limiter | None = None
        self.follow_ups: FollowUpHandler | None = None

    def __iter__(self) -> Iterator[Part]:
        return iter(self._parts)

    def add(self, part: T) -> T:
        self._parts.append(part)
        if type(part).settled is not Part.settled:
            self._told_of_outcomes.append(part)
        if isinstance(part, Limiter):
            self.limiter = part
        elif isinstance(part, FollowUpHandler):
            self.follow_ups = part
        return part

    def is_busy(self, *, apart_from: Part | None = None) -> bool:
        return any(part.is_busy() for part in self._parts if part is not apart_from)

    async def run(self, part: Part) -> None:
        try:
            await part.run()
        except Exception as error:
            self._failed(part, error)

    def settled(self, runs: Sequence[Run]) -> None:
        for part in self._told_of_outcomes:
            try:
                part.settled(runs)
            except Exception as error:
                self._failed(part, error)

    def tell(self, method: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Calls a service's method. An error stops the worker but is not raised, so the caller finishes its batch."""
        try:
            method(*args, **kwargs)
        except Exception as error:
            self._stop_worker(error)

    def _failed(self, part: Part, error: Exception) -> None:
        if isinstance(part, Observer):
            log.error("%s failed. No job is affected.", type(part).__name__, exc_info=error)
        else:
            self._stop_worker(error)
