"""Starts, reuses and ends the processes that run a worker's process jobs."""

from __future__ import annotations

import asyncio
import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from bullwork.client.runtime import Runtime
from bullwork.errors import BullworkError, InvalidOption, InvalidResult
from bullwork.model.journal import Suspended
from bullwork.model.retry import Reject, Retry
from bullwork.support.subprocesses import usable_cores
from bullwork.worker.executors.processes import protocol
from bullwork.worker.executors.processes.app_locator import locate
from bullwork.worker.executors.processes.pool_process import PoolProcess, did_not_start
from bullwork.worker.executors.processes.protocol import AppLocation, Ending, ProcessDied
from bullwork.worker.policy import DescribedError
from bullwork.worker.run import Run

log = logging.getLogger("bullwork.worker")

# The pool keeps one process for each core. Any further process ends when it has had no job for this long.
_SPARE_LIFETIME = 60.0
_WARM_UP_TIME = 10.0
# A job that no process can be started for goes back to its queue after these pauses. They let a short fault,
# such as a database that the lifespan needs, pass without using up the job's requeues.
_START_PAUSES = (0.1, 0.5, 1.0, 2.0, 4.0, 8.0)


class ProcessPool:
    """Each process runs one job at a time, so the worker's slots limit the number of processes."""

    def __init__(self, app: Runtime, size: int) -> None:
        self._app = app
        self._warm = min(size, usable_cores())
        self._processes: set[PoolProcess] = set()
        #: The most recently used is last, and is used next.
        self._idle: list[PoolProcess] = []
        self._location: AppLocation | None = None
        self._trimming: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        """Raises if the app's tasks cannot run in another process."""
        main = sys.modules["__main__"].__spec__ if "__main__" in sys.modules else None
        if main is not None and main.name == protocol.PROGRAM:
            raise InvalidOption("It starts a worker when it is imported, and so would each process of that worker.")
        self._location = locate(self._app)
        try:
            self._start_idle(self._warm)
        except OSError as error:
            if not self._idle:
                raise BullworkError(did_not_start(error)) from None
        if (reason := await asyncio.shield(self._idle[-1].started)) is not None:
            raise InvalidOption(reason)
        self._trim()

    async def warm_up(self, count: int) -> None:
        """Waits a while for this many idle processes to be ready. If they fail to start, the next job logs why."""
        with suppress(OSError):
            self._start_idle(count)
        if starting := [process.started for process in self._idle[-count:] if not process.started.done()]:
            await asyncio.wait(starting, timeout=_WARM_UP_TIME)

    def _start_idle(self, count: int) -> None:
        self._idle = [process for process in self._idle if process.is_alive]
        while len(self._idle) < count:
            self._idle.insert(0, self._start())

    async def close(self) -> None:
        self._location = None
        if self._trimming is not None:
            self._trimming.cancel()
        processes = list(self._processes)
        try:
            for process in processes:
                if process in self._idle:
                    process.ask_to_exit()
                else:
                    process.kill()
            if processes:
                await asyncio.wait([process.listening for process in processes])
        finally:
            for process in processes:
                process.kill()

    async def call(self, run: Run, start_clock: Callable[[], None]) -> bytes:
        """The handler's encoded result. Cancelling this kills the process that runs it."""
        try:
            ending = await self._perform(run, start_clock)
        except ProcessDied as death:
            if death.had_job:
                raise
            # The handler has not run, so try another process. Try only once, since reading this job may be what kills
            # them.
            run.stop_clock()
            ending = await self._perform(run, start_clock)
        match ending:
            case protocol.Raised(error, retryable):
                raise DescribedError(error, retryable=retryable)
            case protocol.Retried(error, countdown):
                raise Retry(countdown) from DescribedError(error, retryable=True)
            case protocol.Rejected(requeue):
                raise Reject(requeue)
            case protocol.Waiting(wait, delay, seen):
                raise Suspended(wait, delay, seen)
        with suppress(InvalidResult):
            run.value = run.definition.parameters.decode_result(ending.value)
        return ending.value

    async def _perform(self, run: Run, start_clock: Callable[[], None]) -> Ending:
        process = await self._take()
        try:
            start_clock()
            if run.definition.options.soft_time_limit:
                run.soft_deadline = time.monotonic() + run.definition.options.soft_time_limit
            ending = await process.perform(run)
        except BaseException:
            process.kill()
            # Wait for its exit, so that a retry cannot run beside it.
            await asyncio.wait([process.listening])
            if self._location is not None and len(self._processes) < self._warm:
                # If the replacement cannot be started, the next job tries again and logs the error.
                with suppress(OSError):
                    self._idle.insert(0, self._start())
            raise
        process.idle_since = time.monotonic()
        self._idle.append(process)
        return ending

    async def _take(self) -> PoolProcess:
        for pause in _START_PAUSES:
            if isinstance(found := await self._try_to_take(), PoolProcess):
                return found
            log.error("%s", found)
            await asyncio.sleep(pause)
        # This is not the job's fault, and its handler has not run. Another worker may be able to run it.
        raise Reject(requeue=True)

    async def _try_to_take(self) -> PoolProcess | str:
        """A process that is ready, or the reason why there is none."""
        while self._idle and not self._idle[-1].is_alive:
            self._idle.pop()
        try:
            process = self._idle.pop() if self._idle else self._start()
        except OSError as error:
            return did_not_start(error)
        try:
            return await asyncio.shield(process.started) or process
        except asyncio.CancelledError:
            self._idle.append(process)
            raise

    def _start(self) -> PoolProcess:
        assert self._location is not None
        process = PoolProcess(self._location)
        self._processes.add(process)
        process.listening.add_done_callback(lambda _: self._processes.discard(process))
        return process

    def _trim(self) -> None:
        staying = sum(not process.is_exiting for process in self._processes)
        spare = self._idle[: max(staying - self._warm, 0)]
        for process in spare:
            if time.monotonic() > process.idle_since + _SPARE_LIFETIME:
                self._idle.remove(process)
                process.ask_to_exit()
        self._trimming = asyncio.get_running_loop().call_later(_SPARE_LIFETIME / 2, self._trim)
