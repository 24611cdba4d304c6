"""Debounced calls, as users make them."""

import asyncio
import dataclasses
from datetime import timedelta

import pytest

from bullwork import Backoff, InvalidOption, Unsupported
from bullwork.brokers.contracts import Feature
from tests.support.waiting import auntil

in_memory = pytest.mark.parametrize("setup", ["memory"], indirect=True)


@pytest.mark.parametrize("setup", ["sqlite", "redis", "postgres", "rabbitmq"], indirect=True)
async def test_a_stream_gets_a_run_and_edits_made_during_it_get_another(app, start_worker):
    ran, may_end = [], asyncio.Event()

    @app.task(max_concurrency=1)
    async def reindex(revision: int) -> None:
        ran.append(revision)
        await may_end.wait()

    await start_worker(app, concurrency=10)
    on_edit, revision = reindex.using(dedupe_key="page", debounce=0.2, debounce_max=0.3), 0
    async with asyncio.timeout(60):
        while not ran:
            await on_edit.adelay(revision := revision + 1)
            await asyncio.sleep(0.01)
    job = await on_edit.adelay(1_000_000)

    async def is_held():
        return (await job.ainfo()).eta is None

    await auntil(is_held)
    # It is merged, unless the line has just let the job out to ask again.
    last = await on_edit.adelay(2_000_000)
    may_end.set()
    await asyncio.gather(job.aget(60), last.aget(60))
    assert 2_000_000 in ran and (1_000_000 in ran) == (last != job)


@pytest.mark.parametrize("setup", ["sqlite", "redis", "postgres"], indirect=True)
async def test_an_ordered_job_takes_calls_while_the_one_before_it_is_retried(app, start_worker):
    ran = []

    @app.task(order_key="page", fair_key="page", retries=1, backoff=Backoff.fixed(3600))
    async def reindex(page: str, revision: int) -> None:
        ran.append(revision)
        if len(ran) == 1:
            raise ConnectionError

    async def is_retrying():
        return (await first.ainfo()).state == "retry"

    await start_worker(app, concurrency=10)
    on_edit = reindex.using(dedupe_key="home", debounce=0.01, debounce_max=3600, priority=1)
    first = await on_edit.adelay("home", 1)
    await auntil(is_retrying)
    second = await on_edit.adelay("home", 2)
    assert first != second == await on_edit.adelay("home", 3)
    await first.arun_now()
    await second.aget(60)
    assert ran == [1, 1, 3]


@in_memory
def test_the_longest_wait_is_ten_times_the_wait_and_a_priority_is_kept(app):
    app.send("t", 1, dedupe_key="k", debounce=timedelta(minutes=1), priority=2)
    info = app.send("t", 2, dedupe_key="k", debounce=3600, debounce_max=3600, priority=2).info()
    assert (info.data, info.priority, round((info.eta - info.enqueued_at).total_seconds())) == (2, 2, 3600)

    @app.task
    def task() -> None: ...

    assert task.using(dedupe_key="k", debounce=5).route.messages([b"{}"], ["a"])[0].options.debounce_max == 50


@in_memory
@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"dedupe_key": None}, "needs a dedupe_key"),
        ({"debounce": None, "debounce_max": 5}, "needs debounce"),
        ({"debounce": 0}, "debounce must be"),
        ({"debounce_max": 4}, "at least debounce"),
        *(({name: 9}, f"cannot go with {name}") for name in ("countdown", "expires", "dedupe_window")),
        ({"id": "a"}, "cannot go with id"),
    ],
)
def test_what_would_break_the_promise_is_refused(app, options, problem):
    with pytest.raises(InvalidOption, match=problem):
        app.send("t", **{"dedupe_key": "k", "debounce": 5, **options})


@in_memory
def test_it_needs_a_store(app):
    app.backend = dataclasses.replace(app.backend, features=app.backend.features - {Feature.STORE})
    with pytest.raises(Unsupported, match=r"Debouncing.*results="):
        app.send("t", dedupe_key="k", debounce=5)
