"""Alerts and waits that do not depend on the kind of storage."""

import asyncio

import pytest

from bullwork import Backoff, Retry, current
from bullwork.admin import alerts
from tests.support.waiting import auntil

pytestmark = pytest.mark.parametrize("url", ["memory"], indirect=True)


async def said(app):
    return [(alert.kind, str(alert)) for alert in await app.aalerts()]


async def test_a_task_that_fails_every_attempt_is_named_while_it_retries(app):
    @app.task(name="charge", retries=9, backoff=Backoff.none())
    async def charge(works: bool):
        if not works:
            raise Retry(countdown=0 if current().retries < 2 else 3600)

    async def work_until(job, retries):
        async def is_reached():
            info = await job.ainfo()
            return info.state == "success" or (info.state, info.retries) == ("retry", retries)

        running = asyncio.create_task((worker := app.worker()).run())
        await auntil(is_reached)
        await worker.stop()
        await running

    await work_until(await charge.adelay(False), 3)
    assert await said(app) == [
        ("no_worker", "default has 1 job to retry and no known worker"),
        ("failing", "charge has failed its last 3 attempts"),
    ]
    await work_until(await charge.adelay(True), 0)
    assert [kind for kind, _ in await said(app)] == ["no_worker"]


async def test_a_queue_that_is_new_then_unserved_then_busy_then_paused(app, start_worker, monkeypatch):
    @app.task(name="hang")
    async def hang():
        await asyncio.Event().wait()

    monkeypatch.setattr(alerts, "NEW_FOR", 3600)
    first, second = await hang.adelay(), await hang.adelay()
    assert await said(app) == []
    monkeypatch.setattr(alerts, "NEW_FOR", -1)
    assert await said(app) == [("no_worker", "default has 2 jobs pending and no known worker")]

    await start_worker(app, concurrency=1)
    await auntil(app.queue().alongest_running)
    assert await said(app) == []
    assert [each.kind for each in await second.awhy_waiting()] == ["busy"]
    monkeypatch.setattr(alerts, "LONG_WAIT", -1)
    assert [kind for kind, _ in await said(app)] == ["long_wait"]
    await app.queue().apause()
    assert await said(app) == [("paused", "default is paused, with 1 job pending")]
    await first.arevoke()
