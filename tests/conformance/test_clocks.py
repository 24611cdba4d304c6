"""Durations go by the store's clock, whatever this machine's clock says."""

import asyncio
import time
from datetime import UTC, datetime

import pytest

from bullwork import JobRevoked
from bullwork.brokers.contracts import StoreClock

# The server keeps the true time, while producers and workers in this process are shifted.
pytestmark = pytest.mark.parametrize("skew", [-30, 30])
on_servers = pytest.mark.parametrize("setup", ["postgres", "redis", "cluster", "rabbitmq", "split"], indirect=True)
true_time = time.time


@pytest.fixture(autouse=True)
def shifted(monkeypatch, skew):
    monkeypatch.setattr(time, "time", lambda: true_time() + skew)


@on_servers
@pytest.mark.parametrize("option", ["countdown", "eta"])
async def test_a_delay_lasts_as_long_as_was_asked(app, start_worker, option):
    started_at = app.task("started_at")(lambda: true_time())
    await start_worker(app)
    due = true_time() + 0.5
    job = await started_at.using(
        **{option: 0.5 if option == "countdown" else datetime.fromtimestamp(due, UTC)}
    ).adelay()
    assert await job.aget(20) >= due


@on_servers
async def test_a_job_expires_by_the_stores_clock(make_app, setup, monkeypatch, skew, start_worker):
    producer, app = make_app(**setup), make_app(**setup)
    app.task("one")(lambda: 1)
    stale, fresh = await producer.asend("one", expires=0.001), await producer.asend("one", expires=20)
    monkeypatch.setattr(time, "time", lambda: true_time() - skew)
    await asyncio.sleep(0.06)  # The precision of the clock.
    await start_worker(app)
    assert await fresh.aget(20) == 1
    with pytest.raises(JobRevoked, match="expired"):
        await stale.aget(20)


async def test_the_clock_is_measured_again_after_this_machines_is_set(monkeypatch):
    readings = []

    async def read():
        readings.append(true_time())
        return readings[-1]

    clock = StoreClock(read)
    assert await clock.now() == pytest.approx(true_time(), abs=5)
    monkeypatch.setattr(time, "time", true_time)
    assert await clock.now() == pytest.approx(true_time(), abs=5)
    measured = len(readings)
    await clock.now()
    assert len(readings) == measured
