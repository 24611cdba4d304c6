"""Broadcasts on SQLite: a short-lived table that subscribers follow."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from sqlite3 import Connection

from bullwork.brokers.contracts import Bus, Inbox
from bullwork.brokers.sqlite.database import Database
from bullwork.brokers.sqlite.rows import as_json
from bullwork.errors import BrokerUnavailable
from bullwork.support.bridge import cancel_and_wait, wait_for_event

_KEEP = 30.0
_POLL_INTERVAL = 0.05
_LONGEST_WAIT_TO_REGISTER = 2.0


class SqliteBus(Bus):
    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    async def publish(self, channel: str, payload: bytes) -> None:
        await self._send([channel], payload)

    async def notify(self, channels: Sequence[str]) -> None:
        await self._send(channels, b"1")

    async def has_listeners(self, channel: str) -> bool:
        # A worker asks this after every job, and a peek spares it the move to another thread.
        return bool(self._database.peek(partial(self._listened_to, [channel]), [channel]))

    async def _send(self, channels: Sequence[str], payload: bytes) -> None:
        def work(db: Connection) -> None:
            sql, now = "INSERT INTO bullwork_broadcasts (channel, sent_at, payload) VALUES (?, ?, ?)", time.time()
            db.executemany(sql, [(name, now, payload) for name in names])
            _forget_old(db)

        if names := await self._database.read(partial(self._listened_to, channels)):
            await self._database.write(work, self._database.broadcasts)

    def _listened_to(self, channels: Sequence[str], db: Connection) -> list[str]:
        sql = "SELECT channel FROM json_each(?) CROSS JOIN bullwork_listeners ON channel = value WHERE until > ?"
        names = as_json([self._name(channel) for channel in channels])
        return [name for (name,) in db.execute(sql, (names, time.time()))]

    @asynccontextmanager
    async def subscribe(self, channel: str) -> AsyncIterator[Inbox]:
        inbox, registered = Inbox(), asyncio.Event()
        last = await self._database.read(_latest)
        task = asyncio.create_task(self._follow(self._name(channel), last, inbox, registered))
        try:
            # Registering is a write, and a subscriber must not hang because a frozen process has the write lock.
            await wait_for_event(registered, _LONGEST_WAIT_TO_REGISTER)
            yield inbox
        finally:
            await cancel_and_wait(task)

    def _name(self, channel: str) -> str:
        return f"{self._namespace}:{channel}"

    async def _register(self, name: str) -> int:
        """Records that the channel has a listener, and returns the key of the latest broadcast."""

        def work(db: Connection) -> int:
            db.execute("INSERT OR REPLACE INTO bullwork_listeners VALUES (?, ?)", (name, time.time() + _KEEP))
            _forget_old(db)
            return _latest(db)

        return await self._database.write(work, self._database.broadcasts)

    async def _follow(self, name: str, last: int, inbox: Inbox, registered: asyncio.Event) -> None:
        database, registered_at = self._database, -math.inf
        while True:
            seen = database.broadcasts.count
            try:
                if time.monotonic() > registered_at + _KEEP / 3:
                    # If the file was deleted and made again, its keys have started again from 1.
                    last = min(last, await self._register(name))
                    registered_at = time.monotonic()
                    registered.set()
                for key, payload in database.peek(partial(_after, name, last), None) or ():
                    last = key
                    if payload is not None:
                        inbox.put(payload)
            except BrokerUnavailable:
                await asyncio.sleep(1)
            await database.broadcasts.wait(seen, _POLL_INTERVAL if database.path else _KEEP / 3)


def _latest(db: Connection) -> int:
    return int(db.execute("SELECT max(key) FROM bullwork_broadcasts").fetchall()[0][0] or 0)


def _after(channel: str, last: int, db: Connection) -> list[tuple[int, bytes | None]]:
    sql = "SELECT key, iif(channel = ?, payload, NULL) FROM bullwork_broadcasts WHERE key > ? ORDER BY key"
    return db.execute(sql, (channel, last)).fetchall()


def _forget_old(db: Connection) -> None:
    now = time.time()
    db.execute("DELETE FROM bullwork_broadcasts WHERE sent_at < ?", (now - _KEEP,))
    db.execute("DELETE FROM bullwork_listeners WHERE until < ?", (now,))
