"""After a deploy that changes a limit, makes the lines that were formed under the old limit follow the new one."""

from __future__ import annotations

import asyncio
from collections.abc import Container

from bullwork.brokers.contracts import Backend
from bullwork.client import presence
from bullwork.model.definition import GROUP
from bullwork.support.batcher import Batcher
from bullwork.worker.background import RetryLoop
from bullwork.worker.pump import Pump
from bullwork.worker.run import SUSPECTS_LINE

# While two versions of the code run, each reopens the other's lines, but no more often than this.
_REOPEN_INTERVAL = 2.0
# Lines are reopened twice, since a worker with the other code may take the job that is let out first, and then stop.
_TIMES = 2
# A task counts as removed if no worker knows it at two checks this far apart, so that a restart disturbs no line.
_UNKNOWN_INTERVAL = 10.0
_NO_TASK = "no task"


class Reopener:
    """A reopened line lets out its first job. That job starts or is held again, which applies the new limit."""

    def __init__(self, backend: Backend, tasks: Container[str], pump: Pump) -> None:
        self._backend = backend
        self._tasks = tasks
        self._pump = pump
        #: The queues and groups with lines whose task no worker knew at the last look.
        self._unknown: set[tuple[str, str]] = set()
        self._batcher = Batcher(self._reopen)
        self._times_left: dict[tuple[str, str, str], int] = {}

    def add(self, queue: str, group: str, version: str) -> None:
        if (lines := (queue, group, version)) not in self._times_left:
            self._batcher.add(lines)
        self._times_left[lines] = _TIMES

    def is_busy(self) -> bool:
        return _TIMES in self._times_left.values()

    async def run(self) -> None:
        await asyncio.gather(
            RetryLoop("apply changed limits").repeat(self._batcher.handle_next, _REOPEN_INTERVAL),
            RetryLoop("look for held jobs of unknown tasks").repeat(self._reopen_unknown, _UNKNOWN_INTERVAL),
        )

    async def _reopen_unknown(self) -> None:
        """Reopens the lines of removed tasks, so that their jobs are treated like any job whose task is unknown."""
        unknown = {
            (queue, group)
            for (queue, group), version in self._pump.rules.items()
            if not (
                group in self._tasks or group.startswith(GROUP) or group == SUSPECTS_LINE.group or version == _NO_TASK
            )
        }
        for worker in await presence.live_workers(self._backend) if unknown else ():
            unknown -= {(queue, group) for queue, group in unknown if queue in worker.queues and group in worker.tasks}
        for queue, group in unknown & self._unknown:
            self.add(queue, group, _NO_TASK)
        self._unknown = unknown

    async def _reopen(self, batch: list[tuple[str, str, str]]) -> None:
        try:
            for lines in batch:
                await self._backend.broker.reopen_lines(*lines)
                self._times_left[lines] -= 1
                if not self._times_left[lines]:
                    del self._times_left[lines]
                self._pump.look_for_work()
        finally:
            self._batcher.put_back(lines for lines in batch if lines in self._times_left)
