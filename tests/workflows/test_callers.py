"""What the code that starts a workflow, or waits for one, is told."""

import asyncio
import contextlib

import pytest

from bullwork import chain, current
from bullwork.client import missing_workers
from tests.support.waiting import auntil

pytestmark = pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis"], indirect=True)


async def test_a_wait_names_the_queue_that_has_no_worker(app, t, start_worker, monkeypatch, caplog):
    monkeypatch.setattr(missing_workers, "WARN_AFTER", 0.05)
    await start_worker(app)
    await auntil(app.aworkers)
    workflow = await (t.add.s(1, 1) | t.add.using(queue="idle").s(1) | t.add.using(queue="later").s(1)).adelay()
    waiting = asyncio.create_task(workflow.aget(30))
    await auntil(lambda: "queue 'idle'? None is serving it" in caplog.text)
    with pytest.raises(TimeoutError, match=r"still running after 0 s\. .*queue 'idle'\? None is serving it"):
        await workflow.aget(0)
    assert "'later'" not in caplog.text and "'default'" not in caplog.text
    await start_worker(app, queues=["idle", "later"])
    assert await waiting == 4


async def test_a_timeout_blames_no_worker_when_the_step_is_just_slow(app, t, start_worker):
    await start_worker(app)
    workflow = await chain(t.held.s(1)).adelay()
    await auntil(lambda: t.runs["held"])
    with pytest.raises(TimeoutError, match=r"still running after 0 s\.$"):
        await workflow.aget(0)
    t.gate.set()


async def test_enqueue_middleware_wraps_the_start_and_its_headers_reach_every_step(app, start_worker):
    wrapped = []

    @app.enqueue_middleware
    @contextlib.contextmanager
    def add_tenant(jobs):
        wrapped.append([job.task for job in jobs])
        for job in jobs:
            job.headers["tenant"] = "acme"
        yield

    @app.task(name="tenant")
    async def tenant() -> str | None:
        return current().headers.get("tenant")

    app.schedule("often", chain(tenant.si()), every=0.05)
    await start_worker(app)
    assert await (await chain(tenant.si(), tenant.si()).adelay()).aget(20) == "acme"
    scheduled = await auntil(lambda: app.schedules()[0].last_id)
    assert await app.workflow(scheduled).aget(20) is None
    assert wrapped == [["tenant"]]
