"""The parts of a running worker that a feature's own part may use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from bullwork.worker.contracts import Part
from bullwork.worker.executors.executor import Executor
from bullwork.worker.parts import Parts
from bullwork.worker.policy import Policy
from bullwork.worker.pump import Pump
from bullwork.worker.run import Run
from bullwork.worker.settings import Settings
from bullwork.worker.stop import Stop


@dataclass(frozen=True)
class Controls:
    settings: Settings
    policy: Policy
    pump: Pump
    executor: Executor
    stop: Stop
    parts: Parts
    #: The limiter calls this to start the runs that it has permitted.
    start: Callable[[list[Run]], None]

    def is_stopping(self) -> bool:
        return self.stop.is_requested


#: Makes a feature's part at the start of each run, or None if that run does not need it.
Extension: TypeAlias = Callable[[Controls], Part | None]
