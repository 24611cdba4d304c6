"""A little of every kind of storage, for the tests that change what lies between bullwork and its tables."""

import asyncio
import time

import pytest

from bullwork import Backoff, JobFailed, JobRevoked, chain, chord, current
from tests.support.waiting import auntil

PATIENCE = 60
TEXT = "né \N{SNOWMAN} \N{ELEPHANT} \\x00 \\ ' \" %s $1"


async def tour(app, start_worker):
    """Returns the worker that it started."""
    mended = False

    @app.task("echo")
    async def echo(value):
        current().progress({"at": value})
        current().log(str(value))
        return value

    @app.task("total")
    async def total(values: list[int]) -> int:
        return sum(values)

    @app.task("fragile", retries=1, backoff=Backoff.fixed(0.01))
    async def fragile() -> int:
        if not mended:
            raise ValueError(TEXT)
        return 1

    @app.task("limited", max_concurrency=1)
    async def limited(x: int) -> int:
        await asyncio.sleep(0.01)
        return x

    began = time.time()
    later = await echo.using(countdown=3600, dedupe_key=TEXT).adelay(0)
    assert await echo.using(dedupe_key=TEXT).adelay(0) == later
    assert began + 3599 < (await later.ainfo()).eta.timestamp() < time.time() + 3601
    worker = await start_worker(app, concurrency=20, id="tourist")

    text = await echo.adelay(TEXT)
    assert await text.aget(PATIENCE) == TEXT
    assert await text.alogs() == [TEXT]
    # More calls than it takes psycopg to prepare a statement, from a blocking caller too.
    assert [await (await echo.adelay(x)).aget(PATIENCE) for x in range(7)] == list(range(7))
    blocking = await asyncio.to_thread(lambda: [job.get(PATIENCE) for job in [echo.delay(x) for x in range(7)]])
    assert blocking == list(range(7))
    assert await (await echo.using(countdown=0.05).adelay(1)).aget(PATIENCE) == 1
    assert [await job.aget(PATIENCE) for job in await limited.adelay_many((x,) for x in range(4))] == list(range(4))
    workflow = await chord([chain(echo.s(x), echo.s()) for x in range(4)], total.s()).adelay()
    assert await workflow.aget(PATIENCE) == 6

    broken = await fragile.adelay()
    with pytest.raises(JobFailed) as failed:
        await broken.aget(PATIENCE)
    assert failed.value.message == TEXT
    mended = True
    await auntil(app.areplay_dead_letters)
    assert await broken.aget(PATIENCE) == 1

    assert await later.arevoke()
    with pytest.raises(JobRevoked):
        await later.aget(PATIENCE)
    assert [each.id for each in await auntil(app.aworkers)] == ["tourist"]
    return worker
