"""Workers' firing, driven by hand against a store whose clock the test sets."""

import asyncio
from datetime import UTC, datetime

import pytest

from bullwork import chain
from bullwork.schedule.firing import Firing

START = datetime(2030, 1, 1, tzinfo=UTC).timestamp()

in_memory = pytest.mark.parametrize("setup", ["memory"], indirect=True)


class Fleet:
    """Times are seconds from a midnight."""

    def __init__(self, make_app, setup, monkeypatch):
        self._make = lambda: make_app(**setup)
        self.app, self.now, self.sent = self._make(), 1, []
        backend = self.app.backend
        read, enqueue = backend.ledger.read, backend.broker.enqueue

        async def read_at_our_time(requests):
            reading = await read(requests)
            reading.now = START + self.now
            return reading

        async def noted(messages):
            existing = await enqueue(messages)
            self.sent += messages
            return existing

        async def noted_with(writes, jobs):
            is_stored = await enqueue_with(writes, jobs)
            self.sent += jobs if is_stored else ()
            return is_stored

        enqueue_with = backend.broker.enqueue_with
        monkeypatch.setattr(backend.broker, "enqueue_with", noted_with)
        monkeypatch.setattr(backend.ledger, "read", read_at_our_time)
        monkeypatch.setattr(backend.broker, "enqueue", noted)

    def worker(self, version=1, workflow=False, queue=None, **options):
        """With options, it declares the schedule "tidy"."""
        app = self._make()
        app.backend = self.app.backend

        @app.task(name="tidy", queue=queue)
        async def tidy(version: int) -> None: ...

        if options:
            app.schedule("tidy", chain(tidy.s(version), tidy.si(0)) if workflow else tidy.s(version), **options)
        firing = Firing(app, app.declared_schedules)
        firing.app, firing.tidy = app, tidy
        return firing

    async def look(self, at, *workers):
        for self.now in at if isinstance(at, list | range) else [at]:
            await asyncio.gather(*(worker.look() for worker in workers))

    @property
    def fired(self):
        ticks = [datetime.fromisoformat(each.options.headers["scheduled_for"]) for each in self.sent]
        return [round(tick.timestamp() - START) for tick in ticks]
