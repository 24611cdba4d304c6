"""Durable jobs that are stopped from outside, or lose their lease, at awkward moments."""

import asyncio
import contextlib
import random
import threading
from collections import Counter, defaultdict
from unittest import mock

import pytest

from bullwork import Backoff, JobFailed, Signal, SignalTimeout, Unsupported, current, group
from bullwork.durable import children
from bullwork.workflow import service, timers
from tests.support.jobs import reaches
from tests.support.waiting import auntil, until


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_time_limit_fails_the_run_and_not_the_step(app, start_worker, is_async):
    @app.step(retries=5, backoff=Backoff.none())
    async def hangs_on_loop() -> None:
        await asyncio.Event().wait()

    @app.step(retries=5, backoff=Backoff.none())
    def hangs_in_thread() -> None:
        while True:
            threading.Event().wait(0.005)

    options = {"durable": True, "time_limit": 0.2, "retries": 1, "backoff": Backoff.none()}

    @app.task(**options)
    async def on_loop() -> None:
        await hangs_on_loop()

    @app.task(**options)
    def in_thread() -> None:
        hangs_in_thread()

    await start_worker(app)
    with pytest.raises(JobFailed, match="TimeLimitExceeded"):
        await (job := await (on_loop if is_async else in_thread).adelay()).aget(30)
    assert (await job.ahistory(), (await job.ainfo()).retries) == ([], 1)


async def test_a_child_that_starts_just_after_its_parents_revoke_is_revoked_too(app, start_worker, monkeypatch):
    start_job, started = children._start_job, []

    async def start_late(call, id, parent):
        await app.backend.jobs.revoke(parent.queue, parent.id)
        await start_job(call, id, parent)
        started.append(id)

    monkeypatch.setattr(children, "_start_job", start_late)

    @app.task(queue="unserved")
    async def child() -> None: ...

    @app.task(durable=True)
    async def parent() -> None:
        await current().acall(child.si())

    await start_worker(app, queues=["default"])
    await reaches(await parent.adelay(), "revoked")
    await reaches(app.job((await auntil(lambda: started))[0]), "revoked")


@pytest.mark.parametrize("is_step", [True, False])
async def test_a_worker_revokes_the_child_if_whoever_revoked_the_parent_died(
    app, start_worker, waits, monkeypatch, is_step
):
    monkeypatch.setattr(service, "LOOK_INTERVAL", 0.05)
    monkeypatch.setattr(timers, "OVERDUE", 0.1)

    @app.task(queue="unserved")
    async def child() -> None: ...

    @app.task(durable=True)
    async def parent() -> None:
        await current().acall(child.si())

    async def die(*_):
        raise ConnectionAbortedError

    worker = await start_worker(app, queues=["default"])
    started = await (parent.si() | child.si() if is_step else parent.si()).adelay()
    waiting_for = await waits(app.job(f"{started.id}.0") if is_step else started, "child")
    await worker.stop()
    with mock.patch.object(app.job_owner, "were_revoked", die), pytest.raises(ConnectionAbortedError):
        await started.arevoke()
    await start_worker(app, queues=["default"])
    await reaches(app.job(waiting_for.name), "revoked")


@pytest.mark.parametrize("setup", ["rabbitmq"], indirect=True)
async def test_without_a_store_the_fix_is_named(make_app, setup, start_worker):
    app = make_app(setup["url"])
    with pytest.raises(Unsupported, match=r"durable task long .* results="):
        await app.task(name="long", durable=True)(lambda: None).adelay()
    with pytest.raises(Unsupported, match="durable task long"):
        await start_worker(app)


async def test_jobs_whose_leases_are_taken_at_random_finish_with_each_thing_stored_once(stored_app, start_worker):
    app, chance, count = stored_app, random.Random(15), 12
    token = Signal("token of a shaken job", int)
    seen = defaultdict(set)

    @app.step
    async def work(n: int, what: str) -> float:
        await asyncio.sleep(chance.random() / 200)
        return chance.random()

    @app.task
    async def double(value: float) -> float:
        return 2 * value

    @app.task(durable=True)
    async def handler(n: int) -> list[int]:
        job, tokens = current(), []
        value = await work(n, "first")
        seen[n, "first"].add(value)
        await job.asleep(chance.random() / 100)
        while len(tokens) < 3:
            with contextlib.suppress(SignalTimeout):
                tokens.append(await job.areceive(token, timeout=0.05 * 2 ** len(tokens)))
        assert await job.acall(double.si(value)) == 2 * value
        assert await job.acall(group(double.si(value), double.si(1.0))) == [2 * value, 2.0]
        seen[n, "last"].add(await work(n, "last"))
        return tokens

    async def send(job):
        for value in range(3):
            await asyncio.sleep(chance.random() / 15)
            await job.asignal(token, value)

    async def shake():
        for _ in range(15):
            await asyncio.sleep(chance.random() / 25)
            await app.backend.broker.reset_leases(["default"], chance.choice(workers).holder, 0, planned=True)

    workers = [await start_worker(app, concurrency=4) for _ in range(2)]
    jobs = await handler.adelay_many((n,) for n in range(count))
    await asyncio.gather(shake(), *map(send, jobs))
    assert [await job.aget(90) for job in jobs] == [[0, 1, 2]] * count
    assert [len(values) for values in seen.values()] == [1] * 2 * count
    for job in jobs:
        assert Counter(each.kind for each in await job.ahistory()).items() >= {"step": 2, "child": 2}.items()


async def test_a_step_in_finally_is_left_for_the_next_worker_when_this_one_stops(app, start_worker):
    ran = []

    @app.step
    async def act(what: str) -> None:
        ran.append(what)
        if ran == ["work"]:
            await asyncio.Event().wait()

    @app.task(durable=True)
    async def handler() -> None:
        try:
            await act("work")
        finally:
            await act("tear down")

    worker, job = await start_worker(app), await handler.adelay()
    await auntil(lambda: ran)
    await worker.stop(timeout=0)
    await start_worker(app)
    await job.aget(30)
    assert ran == ["work", "work", "tear down"]


async def test_a_revoked_def_handler_starts_no_further_step(app, start_worker):
    ran = []

    @app.step
    def pay(n: int) -> None:
        ran.append(n)
        until(lambda: current().revoked)

    @app.task(durable=True)
    def handler() -> None:
        for n in range(3):
            pay(n)

    await start_worker(app)
    job = await handler.adelay()
    await auntil(lambda: ran)
    await job.arevoke()
    await reaches(job, "revoked")
    assert ran == [0]
