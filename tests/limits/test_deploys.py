"""A throttled backlog follows the code that is running now."""

import time
from unittest import mock

import pytest

from bullwork.client import presence
from tests.support.jobs import reaches
from tests.support.waiting import auntil

DAY = 86_400
# Each change, how many of ten jobs have run after it, and in how many days the last is then expected to start.
DEPLOYS = {
    "removed": ({}, 10, None),
    "raised": ({"rate_limit": "5/day"}, 5, 1.8),
    "lowered": ({"rate_limit": "1/day"}, 2, 8),
    "keyed": ({"rate_limit": "2/day", "limit_key": "n"}, 10, None),
    "concurrency": ({"max_concurrency": 1}, 10, None),
    # A new name has a new count.
    "renamed": ({"rate_limit": "2/day", "name": "new", "aliases": ["call"]}, 4, 3.5),
    "renamed and removed": ({"name": "new", "aliases": ["call"]}, 10, None),
}


@pytest.fixture
def ran():
    return []


@pytest.fixture
def deploy(make_app, setup, start_worker, ran, monkeypatch):
    monkeypatch.setattr("bullwork.limits.deploys._REOPEN_INTERVAL", 0.3)
    monkeypatch.setattr("bullwork.limits.deploys._UNKNOWN_INTERVAL", 0.1)
    first = make_app(**setup)

    async def deploy(**options):
        app = make_app(**setup)
        if setup["url"] == "memory://":
            app.backend = first.backend

        @app.task(**{"name": "call", **options})
        async def call(n: int):
            ran.append(n)

        return call, await start_worker(app, concurrency=3, reserve_timeout=0.1)

    return deploy


async def throttle_ten(deploy, ran):
    call, worker = await deploy(rate_limit="2/day")
    jobs = await call.adelay_many((n,) for n in range(10))
    await jobs[1].aget(30)
    for job in jobs[2:]:
        await reaches(job, "scheduled")
    assert ran == [0, 1]
    return jobs, worker


async def follows(change, jobs, ran):
    _, count, days = DEPLOYS[change]

    seen = []

    async def is_expected_then():
        info = await jobs[-1].ainfo()
        seen.append(info.eta and (info.eta.timestamp() - time.time()) / DAY)
        return seen[-1] == pytest.approx(days, abs=0.01)

    # Well below the lease, at which a line would move by itself.
    await auntil(lambda: len(ran) >= count, 10)
    if days:
        await auntil(is_expected_then, 10, message=lambda: f"{days} days, not {seen[-1]}")
    assert len(ran) == count


@pytest.mark.parametrize("change", DEPLOYS)
async def test_a_backlog_follows_a_changed_limit(deploy, ran, change):
    jobs, old = await throttle_ten(deploy, ran)
    await old.stop()
    await deploy(**DEPLOYS[change][0])
    await follows(change, jobs, ran)
    assert ran == list(range(len(ran)))


@pytest.mark.parametrize("change", ["removed", "raised"])
@pytest.mark.parametrize("setup", ["sqlite", "redis", "rabbitmq"], indirect=True)
async def test_an_old_worker_that_runs_on_for_a_while_strands_nothing(deploy, ran, change):
    jobs, old = await throttle_ten(deploy, ran)
    held = await auntil(lambda: old.counters.get("scheduled"))
    await deploy(**DEPLOYS[change][0])
    await auntil(lambda: old.counters["scheduled"] > held or len(ran) > 2)
    await old.stop()
    await follows(change, jobs, ran)
    assert len(set(ran)) == len(ran)


@pytest.mark.parametrize("setup", ["sqlite", "redis", "rabbitmq"], indirect=True)
async def test_a_backlog_is_let_out_only_once_no_worker_knows_its_task(deploy, ran, caplog):
    jobs, old = await throttle_ten(deploy, ran)
    with mock.patch.object(presence, "live_workers", wraps=presence.live_workers) as looks:
        _, new = await deploy(name="renamed", rate_limit="2/day")
        await auntil(lambda: looks.call_count > 3)
    assert not new.counters.get("scheduled")
    await old.stop()

    async def is_due_soon():
        eta = (await jobs[-1].ainfo()).eta
        return eta and eta.timestamp() < time.time() + 100

    await auntil(is_due_soon, 10)
    await auntil(lambda: "unknown" in caplog.text)
