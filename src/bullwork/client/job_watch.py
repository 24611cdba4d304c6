"""Following one job through its states and progress."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, Self

from bullwork.client.info import JobInfo, job_info
from bullwork.client.runtime import Runtime
from bullwork.model.message import Record
from bullwork.support import clock
from bullwork.support.bridge import on_some_loop, run_blocking

IsWanted = Callable[[Record], bool]


class JobWatch:
    """What `job.watch()` returns. Read it with `for` or `async for`.

    It holds no resources between two snapshots, so a loop may leave it at any time.
    """

    def __init__(
        self, app: Runtime, wait_until: Callable[[IsWanted], Coroutine[Any, Any, Record]], deadline: float
    ) -> None:
        self._app = app
        self._wait_until = wait_until
        self._deadline = deadline
        self._shown: tuple[object, ...] | None = None
        self._has_ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> JobInfo:
        if self._has_ended:
            raise StopIteration
        return run_blocking(self.__anext__())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> JobInfo:
        if self._has_ended:
            raise StopAsyncIteration
        record = await on_some_loop(self._wait_until(self._is_worth_showing))
        self._shown, self._has_ended = _stage(record), record.state.is_final
        return job_info(self._app, record)

    def _is_worth_showing(self, record: Record) -> bool:
        if self._shown is None or record.state.is_final:
            return True
        # Otherwise a job that changes all the time would never time out.
        return _stage(record) != self._shown and clock.monotonic() < self._deadline


def _stage(record: Record) -> tuple[object, ...]:
    """What a snapshot must differ in to count as a change.

    A job can leave a state and be back in it between two reads. Its retries or its wait then differ.
    """
    return record.state, record.progress, record.message.retries, record.message.wait
