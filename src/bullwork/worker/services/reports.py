"""Carries handlers' progress and log lines to the store, from the background loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable

from bullwork.brokers.contracts import MAX_LOG_LINES, Jobs, Report
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import Message
from bullwork.support.bridge import fork_count, io_loop, on_io_loop
from bullwork.worker.background import RetryLoop

_GATHER_TIME = 0.05
# During an outage, only the reports of this many jobs are kept.
_MOST_UNSTORED = 10_000


class Reporter:
    def __init__(self, jobs: Jobs | None, on_progress: Callable[[Message, bytes], None]) -> None:
        self._jobs = jobs
        self._on_progress = on_progress
        self._pending: dict[tuple[str, str, str], Report] = {}
        self.was_used = False
        self._forks = fork_count()
        self._lock = threading.Lock()
        self._flushing = asyncio.Lock()
        self._waiting = asyncio.Event()
        self._storing = RetryLoop("store progress and logs")

    def add(self, message: Message, progress: bytes | None = None, line: str | None = None) -> None:
        """Any thread may call it."""
        # A process that a handler forked has no background loop, and may have inherited the lock while it was held.
        if fork_count() != self._forks:
            return
        self.was_used = True
        with self._lock:
            if not self._pending:
                io_loop().call_soon_threadsafe(self._waiting.set)
            key = (message.queue, message.id, message.token)
            report = self._pending.get(key) or self._pending.setdefault(key, Report(message, None, []))
            report.progress = progress or report.progress
            if line is not None:
                report.lines.append(line)
                if len(report.lines) > 2 * MAX_LOG_LINES:
                    del report.lines[:-MAX_LOG_LINES]

    async def run(self) -> None:
        while True:
            await self._waiting.wait()
            await asyncio.sleep(1 if self._storing.failing else _GATHER_TIME)
            self._waiting.clear()
            await self.flush()

    async def flush_from_worker(self) -> None:
        await on_io_loop(self.flush())

    async def flush(self) -> None:
        """Never raises: an outcome must not wait for a log line that the store has no room for."""
        async with self._flushing:
            with self._lock:
                reports, self._pending = self._pending, {}
            if reports and self._jobs is not None:
                try:
                    await self._jobs.report(list(reports.values()))
                except Exception as error:
                    self._storing.failed(error)
                    if isinstance(error, BrokerUnavailable):
                        self._put_back(reports)
                    return
                self._storing.worked()
            for report in reports.values():
                if report.progress is not None:
                    self._on_progress(report.message, report.progress)

    def _put_back(self, reports: dict[tuple[str, str, str], Report]) -> None:
        with self._lock:
            for key, newer in self._pending.items():
                older = reports.setdefault(key, newer)
                if older is not newer:
                    older.progress = newer.progress or older.progress
                    older.lines = (older.lines + newer.lines)[-MAX_LOG_LINES:]
            self._pending = dict(list(reports.items())[-_MOST_UNSTORED:])
        self._waiting.set()
