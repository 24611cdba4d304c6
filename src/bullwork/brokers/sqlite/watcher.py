"""Tells those who wait for a job that it may have ended."""

from __future__ import annotations

import asyncio
import time
from sqlite3 import Connection

import msgspec

from bullwork.brokers.contracts import Watch
from bullwork.brokers.sqlite import rows
from bullwork.brokers.sqlite.changes import Version
from bullwork.brokers.sqlite.database import Database
from bullwork.model.message import FINAL_STATES
from bullwork.support.bridge import cancel_and_wait


class Watcher:
    """Serves all of one loop's watches with one query for each change to the database."""

    def __init__(self, database: Database, queues: rows.Queues) -> None:
        self._database = database
        self._namespace = queues.namespace
        self._watched: dict[Watch, tuple[str, str]] = {}
        self._task: asyncio.Task[None] | None = None

    def add(self, watch: Watch, queue: str, id: str) -> None:
        self._watched[watch] = (queue, id)
        if self._task is None or self._task.done() or self._task.cancelling():
            self._task = asyncio.create_task(self._run(self._database.version()))

    def remove(self, watch: Watch) -> None:
        del self._watched[watch]
        if not self._watched and self._task is not None:
            # One more look could come after the app is closed, and would open the file again.
            self._task.cancel()

    async def close(self) -> None:
        if self._task is not None:
            await cancel_and_wait(self._task)

    async def _run(self, seen: Version) -> None:
        with self._database.watching() as next_version:
            latest = self._database.version()
            while True:
                if latest != seen:
                    seen, began = latest, time.monotonic()
                    watches = list(self._watched)
                    for index in self._database.peek(self._ended, list(range(len(watches)))):
                        watches[index].set()
                    # With thousands of watches, spend at most a fifth of the loop's time on them.
                    if (spent := time.monotonic() - began) > 0.001:
                        await asyncio.sleep(4 * spent)
                latest = await next_version(seen, 60)

    def _ended(self, db: Connection) -> list[int]:
        """The indexes of the watches whose jobs have ended or are gone."""
        [(found,)] = db.execute(
            "SELECT json_group_array(watch.key) FROM json_each(?) AS watch "
            "LEFT JOIN bullwork_queues AS q ON q.namespace = ? AND q.name = json_extract(watch.value, '$[0]') "
            "LEFT JOIN bullwork_jobs AS job ON job.queue = q.key AND job.id = json_extract(watch.value, '$[1]') "
            "WHERE job.state IS NULL OR job.state IN (?, ?, ?)",
            (rows.as_json(list(self._watched.values())), self._namespace, *map(str, FINAL_STATES)),
        )
        return msgspec.json.decode(found, type=list[int])
