"""`job.watch()`."""

import asyncio
import contextlib

import pytest

from bullwork import JobNotFound, chain
from bullwork.brokers.contracts import Report, Watch


@pytest.mark.parametrize("is_announced", [True, False], ids=["announced", "silent"])
async def test_each_change_is_shown_once_until_the_end(app, bench, monkeypatch, is_announced):
    monkeypatch.setattr("bullwork.client.job._WATCH_INTERVAL", 0.02)
    if not is_announced:
        monkeypatch.setattr(bench.jobs, "watch", lambda *_: contextlib.nullcontext(Watch()))
    job = await app.asend("t", {"x": 1}, queue="q")
    watch, taker, taken = job.watch(60), await bench.taker(), []

    async def after(change):
        coming = asyncio.ensure_future(anext(watch))
        await asyncio.wait([coming], timeout=0.05)
        assert not coming.done()
        await change()
        info = await coming
        assert (info.task, info.data) == ("t", {"x": 1})
        return info.state, info.progress, info.value

    async def claim():
        taken.extend(await taker.claim(1))

    assert (await anext(watch)).state == "pending"
    assert await after(claim) == ("started", None, None)
    assert await after(lambda: bench.jobs.report([Report(taken[0], b"50", [])])) == ("started", 50, None)
    state, _, value = await after(lambda: taker.succeed(*taken, value=b"7"))
    assert (state, value) == ("success", 7)
    assert [info async for info in watch] == []


def test_a_blocking_caller(app):
    job, states = app.send("t"), []
    for info in app.job(job.id).watch(60):
        states.append(info.state)
        job.revoke()
    assert states == ["pending", "revoked"]


@pytest.mark.parametrize("setup", ["memory"], indirect=True)
async def test_timeouts_missing_jobs_and_steps_that_have_no_job_yet(app):
    @app.task
    async def step() -> None: ...

    watch = (await step.adelay()).watch(timeout=0)
    assert (await anext(watch)).state == "pending"
    with pytest.raises(TimeoutError, match="was still pending after 0 s"):
        await anext(watch)
    with pytest.raises(JobNotFound):
        await anext(app.job("absent").watch())

    flow = await chain(step.si(), step.si()).adelay()
    watch = app.job((await flow.asteps())[-1].id).watch(60)
    assert not (await anext(watch)).state.is_final
    await app.worker(burst=True).run()
    assert [info.state async for info in watch] == ["success"]
