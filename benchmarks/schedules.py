"""What schedules cost: `python -m benchmarks.schedules [redis] [sqlite] [postgres]`.

For one worker process, with the store's shipped settings, it reports the ledger calls and the CPU time of the idle
worker with no schedules, with many declared ones and with many saved ones. Then, among those saved ones, some more fall
due in the same second, and it reports how late the last of their jobs was enqueued and started.
"""

import argparse
import asyncio
import contextlib
import logging
import math
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from datetime import UTC, datetime

import uvloop

from bullwork import App, current
from bullwork.admin.schedules import Schedules
from bullwork.brokers.slicing import slices
from bullwork.schedule.definition import checked
from tests.support.servers import PostgresServer, RedisServer

NEVER = "0 0 29 2 *"
SETTLING = 2.0


class Site:
    def __init__(self, url: str) -> None:
        self.app = App(url, namespace=uuid.uuid4().hex)
        self.started: list[float] = []
        self.enqueued: list[float] = []
        self.ids: set[str] = set()
        self.calls = Counter[str]()

        @self.app.task(name="digest")
        async def digest(customer: int) -> None:
            self.started.append(time.time())
            self.ids.add(current().id)

        self.digest = digest
        for name in ("read", "write", "scan"):
            self._count(name)
        broker = self.app.backend.broker
        enqueue = broker.enqueue

        async def timed(messages):
            existing = await enqueue(messages)
            self.enqueued.append(time.time())
            return existing

        broker.enqueue = timed

    def _count(self, name: str) -> None:
        method = getattr(self.app.backend.ledger, name)

        async def counted(*args):
            self.calls[name] += 1
            return await method(*args)

        setattr(self.app.backend.ledger, name, counted)

    async def save(self, prefix: str, count: int, cron: str) -> None:
        """In batches, to keep the set-up short."""
        for numbers in slices(range(count)):
            batch = [checked(self.app, f"{prefix}:{n}", self.digest.s(n), {"cron": cron}) for n in numbers]
            await Schedules(self.app, {}).save(batch)

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        worker = self.app.worker(concurrency=100)
        running = asyncio.create_task(worker.run())
        try:
            await asyncio.sleep(SETTLING)
            yield
        finally:
            await worker.stop()
            await running

    async def idle(self, seconds: float) -> str:
        async with self.working():
            calls, cpu = self.calls.total(), time.process_time()
            await asyncio.sleep(seconds)
            calls, cpu = self.calls.total() - calls, time.process_time() - cpu
        return f"{calls / seconds:.1f} ledger calls and {cpu / seconds * 1000:.1f} ms of CPU a second"

    async def burst(self, count: int) -> str:
        tick = math.ceil(time.time() + SETTLING + 1 + count / 2500)
        at = datetime.fromtimestamp(tick, UTC)
        await self.save("due", count, f"{at.second} {at.minute} {at.hour} * * *")
        async with self.working(), asyncio.timeout(300):
            assert time.time() < tick, "saving took too long for this measurement"
            cpu = time.process_time()
            while len(self.started) < count:
                await asyncio.sleep(0.05)
            cpu = time.process_time() - cpu
        assert len(self.started) == len(self.ids) == count
        return (
            f"all enqueued after {max(self.enqueued) - tick:.2f} s and started after {max(self.started) - tick:.2f} s; "
            f"{cpu / count * 1e6:.0f} µs of worker CPU each"
        )


async def measure(name: str, url: str, options: argparse.Namespace) -> None:
    def report(what: str, result: str) -> None:
        print(f"{name:9} {what:>30}: {result}", flush=True)

    declaring, site = Site(url), Site(url)
    report("idle, no schedules", await site.idle(options.idle))
    for number in range(options.declared):
        declaring.app.schedule(f"declared:{number}", declaring.digest.s(number), cron=NEVER)
    report(f"idle, {options.declared:,} declared", await declaring.idle(options.idle))
    await site.save("quiet", options.saved, NEVER)
    report(f"idle, {options.saved:,} saved", await site.idle(options.idle))
    report(f"{options.due:,} more due at once", await site.burst(options.due))

    began = time.perf_counter()
    for number in range(100):
        await site.app.asave_schedule(f"one:{number}", site.digest.s(number), cron=NEVER)
    saving, began = (time.perf_counter() - began) / 100, time.perf_counter()
    await site.app.aschedules(limit=100, cursor="quiet:5")
    report("saving one; a page of 100", f"{saving * 1000:.2f} ms; {(time.perf_counter() - began) * 1000:.1f} ms")
    await declaring.app.aclose()
    await site.app.aclose()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.schedules", description=__doc__)
    parser.add_argument("stores", nargs="*", metavar="STORE", help="redis, sqlite or postgres; all by default")
    parser.add_argument("--saved", type=int, default=100_000)
    parser.add_argument("--declared", type=int, default=1000)
    parser.add_argument("--due", type=int, default=10_000)
    parser.add_argument("--idle", type=float, default=5.0, help="the seconds of each idle measurement")
    options = parser.parse_args()
    logging.getLogger("bullwork").setLevel(logging.ERROR)
    for name in options.stores or ("redis", "sqlite", "postgres"):
        with contextlib.ExitStack() as stack:
            if name == "redis":
                url = stack.enter_context(RedisServer("--appendonly", "no")).url
            elif name == "postgres":
                url = stack.enter_context(PostgresServer(stock=True)).url
            elif name == "sqlite":
                url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/schedules.db"
            else:
                parser.error(f"{name!r} is not redis, sqlite or postgres")
            uvloop.run(measure(name, url, options))


if __name__ == "__main__":
    main()
