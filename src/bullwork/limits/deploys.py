"""Makes the lines that other code has left follow the limits of this code."""

from __future__ import annotations

from collections.abc import Callable

from bullwork.brokers.contracts import Broker
from bullwork.support.batcher import Batcher
from bullwork.worker.background import RetryLoop

# While two versions of the code run, each reopens the other's lines, but no more often than this.
_REOPEN_INTERVAL = 2.0
# Twice, since a worker with the other code may take a job that the first time lets out, and then stop.
_TIMES = 2


class Reopener:
    """A reopened line lets out its first job, and what becomes of that job sets the line's new course."""

    def __init__(self, broker: Broker, look_for_work: Callable[[], None]) -> None:
        self._broker = broker
        self._look_for_work = look_for_work
        self._batcher = Batcher(self._reopen)
        self._times_left: dict[tuple[str, str, str], int] = {}

    def add(self, queue: str, group: str, version: str) -> None:
        if (lines := (queue, group, version)) not in self._times_left:
            self._batcher.add(lines)
        self._times_left[lines] = _TIMES

    def is_busy(self) -> bool:
        return _TIMES in self._times_left.values()

    async def run(self) -> None:
        await RetryLoop("apply changed limits").repeat(self._batcher.handle_next, _REOPEN_INTERVAL)

    async def _reopen(self, batch: list[tuple[str, str, str]]) -> None:
        try:
            for lines in batch:
                await self._broker.reopen_lines(*lines)
                self._times_left[lines] -= 1
                if not self._times_left[lines]:
                    del self._times_left[lines]
                self._look_for_work()
        finally:
            self._batcher.put_back(lines for lines in batch if lines in self._times_left)
