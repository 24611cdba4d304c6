"""Wrapping enqueues, to pass on a request id or to write a tracking row."""

from contextlib import asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar

import pytest

from bullwork import InvalidOption, current

request_id = ContextVar("request_id")


@contextmanager
def pass_on_request_id(jobs):
    for job in jobs:
        job.headers["request"] = request_id.get()
    yield


async def test_headers_that_are_set_reach_the_handler(app, start_worker):
    app.enqueue_middleware(pass_on_request_id)
    headers = app.task("headers")(lambda: dict(current().headers))
    await start_worker(app)
    request_id.set("r1")
    jobs = [headers.delay(), await app.asend("headers"), *await headers.using(headers={"a": "b"}).adelay_many([(), ()])]
    assert [await job.aget(30) for job in jobs] == [{"request": "r1"}] * 2 + [{"request": "r1", "a": "b"}] * 2
    request_id.set("r2")
    assert await (await headers.adelay()).aget(30) == {"request": "r2"}


async def test_each_job_of_a_batch_has_its_own_headers(app, start_worker):
    @app.enqueue_middleware
    @contextmanager
    def mark_odd(jobs):
        for job in jobs:
            if job.data["n"] % 2:
                job.headers["odd"] = "yes"
        yield

    is_odd = app.task("is_odd")(lambda n: "odd" in current().headers)
    await start_worker(app)
    assert [await job.aget(30) for job in await is_odd.adelay_many([(0,), (1,), (2,)])] == [False, True, False]


async def test_afterwards_it_knows_what_was_stored(app):
    rows = []

    @app.enqueue_middleware
    @asynccontextmanager
    async def track(jobs):
        yield
        rows.extend((job.id, job.task, job.queue, job.data, job.is_duplicate) for job in jobs)

    first = await app.asend("mail", {"to": "ann"}, dedupe_key="k")
    await app.asend("mail", {"to": "bob"}, dedupe_key="k")
    assert rows == [
        (first.id, "mail", "default", {"to": "ann"}, False),
        (first.id, "mail", "default", {"to": "bob"}, True),
    ]
    with pytest.raises(InvalidOption, match="track is async, so a sync call cannot run it"):
        app.send("mail")
    assert app.queue().counts()["pending"] == 1


def test_a_mistake_in_it_stores_nothing(app):
    app.enqueue_middleware(pass_on_request_id)
    request_id.set(7)
    with pytest.raises(InvalidOption, match="headers must be a mapping with string keys"):
        app.send("mail")
    app.enqueue_middlewares[:] = [pass_on_request_id.__wrapped__]
    with pytest.raises(InvalidOption, match="returned a generator, not a context manager"):
        app.send("mail")
    assert app.queue().counts()["pending"] == 0


async def test_a_manager_that_is_both_sync_and_async_serves_both_calls(app):
    app.enqueue_middleware(lambda jobs: nullcontext())
    app.send("mail")
    await app.asend("mail")
    assert app.queue().counts()["pending"] == 2
