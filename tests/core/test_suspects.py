"""Suspects run one at a time. One at its last chance runs alone, but holds up no other job while it waits."""

import asyncio

import pytest

from bullwork.brokers.contracts import Subscriber
from bullwork.model.transitions import Hold
from bullwork.worker import crash_isolation
from bullwork.worker.run import SUSPECTS_LINE
from tests.support.waiting import auntil


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(crash_isolation, "_FIRST_WAIT", 0.2)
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
            await broker.reset_leases(["suspects"], "doomed", 0)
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


async def make_suspects(app, names, deaths=3):
    broker = app.backend.broker
    jobs = await app.asend_many("wait", [{"name": name} for name in names])
    consumer = broker.consumer(Subscriber(("default",), "doomed", 600))
    for _ in range(deaths):
        assert len((await consumer.exchange([], len(names))).deliveries) == len(names)
        await broker.reset_leases(["default"], "doomed", 0)
    await consumer.close()
    return jobs


@pytest.fixture
def slow_lines(make_app, monkeypatch):
    """No deadline passes during the test, so only a wake moves a line."""
    monkeypatch.setattr(crash_isolation, "_TURN_TIME", 600)
    return Shop(make_app("memory://", visibility_timeout=600))


async def test_suspects_wait_without_an_eta_and_each_is_woken_when_the_last_one_ends(slow_lines, start_worker):
    shop = slow_lines
    jobs = await make_suspects(shop.app, "abcd")
    await start_worker(shop.app, concurrency=8)
    await auntil(lambda: shop.running)
    waiting = [info for job in jobs if (info := await job.ainfo()).state != "started"]
    assert [(info.state, info.eta) for info in waiting] == [("scheduled", None)] * 3
    for count in range(1, 5):
        await auntil(lambda: len(shop.found_running) == count)  # noqa: B023
        next(iter(shop.running.values())).set()
    assert shop.found_running == {name: set() for name in "abcd"}


async def test_a_suspect_that_ends_without_running_passes_its_turn_on(slow_lines, start_worker):
    shop, broker = slow_lines, slow_lines.app.backend.broker
    await shop.app.asend("renamed")
    await shop.app.asend("wait", {"name": "next"})
    consumer = broker.consumer(Subscriber(("default",), "gone", 600))
    claimed = (await consumer.exchange([], 2)).deliveries
    await consumer.exchange([Hold(message, SUSPECTS_LINE, 0) for message in claimed], 0)
    await consumer.close()
    await start_worker(shop.app, concurrency=8, max_requeues=0)
    await auntil(lambda: "next" in shop.running)
    shop.running["next"].set()


async def test_the_line_moves_on_when_the_worker_that_would_wake_it_is_gone(make_app, start_worker, monkeypatch):
    monkeypatch.setattr(crash_isolation, "_TURN_TIME", 0.1)
    shop = Shop(make_app("memory://", visibility_timeout=600))
    await make_suspects(shop.app, "abc", deaths=5)
    # At its last chance a suspect pauses its worker, which then wakes nothing.
    for count in (1, 2, 3):
        await start_worker(shop.app, concurrency=8)
        await auntil(lambda: len(shop.running) == count)  # noqa: B023
    for gate in shop.running.values():
        gate.set()


async def test_a_burst_waits_for_the_suspects_that_it_has_held(make_app):
    app = make_app("memory://")
    ran = []
    app.task(name="wait")(lambda name: ran.append(name))
    await make_suspects(app, "abcd")
    await app.worker(concurrency=8, burst=True).run()
    assert sorted(ran) == list("abcd")
