"""A job at its last chance runs alone, but holds up no other job while it waits for a long one."""

import asyncio

import pytest

from bullwork.brokers.contracts import Subscriber
from bullwork.worker import crash_isolation
from tests.support.waiting import auntil


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(crash_isolation, "_FIRST_PATIENCE", 0.2)
    monkeypatch.setattr(crash_isolation, "_CLEARING_TIME", 0.1)


class Shop:
    """Jobs run until they are let go."""

    def __init__(self, app):
        self.app, self.running, self.found_running = app, {}, {}

        @app.task(name="wait")
        async def wait(name: str) -> None:
            self.found_running[name] = set(self.running)
            self.running[name] = asyncio.Event()
            await self.running[name].wait()
            del self.running[name]

    async def start(self, name):
        await self.app.asend("wait", {"name": name})
        await auntil(lambda: name in self.running)

    async def add_suspect(self, name):
        """Its deaths happen while the queue `suspects` has no other consumer that claims."""
        broker = self.app.backend.broker
        await self.app.asend("wait", {"name": name}, queue="suspects")
        consumer = broker.consumer(Subscriber(("suspects",), "doomed", 600))
        for _ in range(5):
            assert (await consumer.exchange([], 1)).deliveries
            await broker.hold(["suspects"], "doomed", 0)
        await consumer.close()
        await self.app.queue("suspects").apause()


@pytest.fixture
async def shop(make_app, start_worker):
    shop = Shop(make_app("memory://", visibility_timeout=1.5))
    await shop.add_suspect("suspect")
    shop.worker = await start_worker(shop.app, queues=["suspects", "default"], concurrency=8)
    return shop


async def test_others_start_while_a_suspect_waits_for_a_long_job_and_it_then_runs_alone(shop):
    await shop.start("long")
    await shop.app.queue("suspects").aresume()
    await auntil(lambda: shop.worker.counters.get("scheduled"))
    await shop.start("other")
    shop.running["long"].set()
    shop.running["other"].set()
    await auntil(lambda: "suspect" in shop.running)
    assert shop.found_running["suspect"] == set()


async def test_a_suspect_gets_its_turn_on_a_worker_that_is_never_idle(shop):
    @shop.app.task(name="slow")
    async def slow(seconds: float) -> None:
        await asyncio.sleep(seconds)

    await slow.adelay_many([(0.5 + number % 8 / 20,) for number in range(1000)])
    await auntil(lambda: shop.worker.counters["success"])
    await shop.app.queue("suspects").aresume()
    await auntil(lambda: "suspect" in shop.running)
    assert shop.worker.counters["success"] < 500
