"""A sync `get()` reads a finished job in the caller's thread, and moves to the background loop only to wait."""

import asyncio
from unittest import mock

import pytest

from bullwork import JobFailed
from bullwork.brokers.contracts import Feature
from bullwork.client import job as job_module
from tests.support.waiting import auntil


async def test_a_finished_job_is_read_in_place_and_any_other_is_waited_for(app, needs, start_worker):
    needs(Feature.RESULTS)

    @app.task
    async def invert(x: int) -> float:
        return 1 / x

    done, failed = [app.job(job.id, queue=job.queue) for job in await invert.adelay_many([(2,), (0,)])]
    with mock.patch.object(job_module, "on_some_loop", wraps=job_module.on_some_loop) as move:
        waiting = asyncio.create_task(asyncio.to_thread(done.get))
        await auntil(lambda: move.called)
        await start_worker(app)
        assert await waiting == 0.5
        with pytest.raises(JobFailed):
            await failed.aget(30)
        move.reset_mock()
        assert await asyncio.to_thread(done.get) == 0.5
        with pytest.raises(JobFailed, match="ZeroDivisionError"):
            await asyncio.to_thread(failed.get)
        assert not move.called


async def test_a_finished_job_is_read_without_a_watch(app, needs, start_worker):
    needs(Feature.RESULTS)

    @app.task
    async def double(x: int) -> int:
        return 2 * x

    await start_worker(app)
    job = await double.adelay(2)
    await job.aget(30)
    with mock.patch.object(app.backend.jobs, "watch", side_effect=AssertionError):
        assert await app.job(job.id, queue=job.queue).aget(30) == 4
