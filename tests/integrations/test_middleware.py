import asyncio
import functools
import logging
import threading
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar

import pytest

from bullwork import Backoff, InvalidResult, TimeLimitExceeded, current

session = ContextVar("session")


@pytest.fixture
def app(make_app):
    return make_app("memory://")


@pytest.fixture(params=["def", "async def"])
def declare(request, app):
    """Registers a plain function as a task of each kind."""

    def register(body, **options):
        async def on_the_loop():
            return body()

        return app.task(name="t", **options)(body if request.param == "def" else on_the_loop)

    return register


@pytest.fixture(params=["sync", "async"])
def wrap(request, app):
    """Registers a generator function as middleware of each kind."""

    def register(generator):
        manager = contextmanager(generator)

        @asynccontextmanager
        async def awaiting(job):
            await asyncio.sleep(0)
            with manager(job):
                yield

        app.middleware(manager if request.param == "sync" else awaiting)

    return register


async def work(app, **options):
    await app.worker(burst=True, **options).run()


async def test_middleware_nests_in_order_and_shares_context_variables(app, declare, wrap):
    steps = []
    for name in ("outer", "inner"):

        @wrap
        def middleware(job, name=name):
            steps.append(f"enter {name}")
            token = session.set(job.id)
            yield
            session.reset(token)
            steps.append(f"leave {name}")

    job = declare(lambda: steps.append("handler") or session.get()).delay()
    await work(app)
    assert job.get(0) == job.id
    assert steps == ["enter outer", "enter inner", "handler", "leave inner", "leave outer"]


async def test_middleware_sees_every_error_and_cannot_swallow_one(app, declare, wrap):
    seen = []

    @wrap
    def swallow(job):
        try:
            yield
        except ZeroDivisionError:
            seen.append(job.retries)

    app.middleware(lambda job: suppress(Exception))
    job = declare(lambda: 1 / 0, retries=1, backoff=Backoff.none()).delay()
    await work(app)
    assert (job.info().state, job.info().error.type, seen) == ("failure", "ZeroDivisionError", [0, 1])


@pytest.mark.parametrize("when", ["before", "after"])
async def test_an_error_in_middleware_fails_the_attempt(app, declare, wrap, when):
    ran = []

    @wrap
    def failing(job):
        if when == "after":
            yield
        raise ConnectionError("could not commit")

    job = declare(lambda: ran.append(1)).delay()
    await work(app)
    assert (job.info().error.type, len(ran)) == ("ConnectionError", when == "after")


async def test_sync_middleware_runs_in_the_handlers_thread_and_async_on_the_loop(app, declare):
    threads = {}

    @app.middleware
    @contextmanager
    def sync(job):
        threads["sync"] = threading.get_ident()
        yield

    @app.middleware
    @asynccontextmanager
    async def on_loop(job):
        threads["async"] = threading.get_ident()
        yield

    job = declare(lambda: threading.get_ident()).delay()
    await work(app)
    assert threads == {"sync": job.get(0), "async": threading.get_ident()}


@pytest.fixture
def seen(wrap):
    """The classes of the errors that two nested middlewares see."""
    errors = []

    def watching(job):
        try:
            yield
        except BaseException as error:
            errors.append(type(error))
            raise

    wrap(watching)
    wrap(watching)
    return errors


async def test_a_result_that_cannot_be_stored_raises_inside_the_middleware(app, declare, seen):
    job = declare(lambda: object(), retries=3).delay()
    await work(app)
    assert (job.info().error.type, job.info().retries, seen) == ("InvalidResult", 0, [InvalidResult] * 2)


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("caught", [(), BaseException], ids=["stopped", "swallowed"])
async def test_middleware_sees_the_time_limit(app, seen, kind, caught):
    def spin():
        with suppress(caught):
            while True:
                time.sleep(0.001)

    async def sleep():
        with suppress(caught):
            await asyncio.sleep(60)

    job = app.task(time_limit=0.2)(spin if kind == "def" else sleep).delay()
    await work(app)
    assert (job.info().error.type, seen) == ("TimeLimitExceeded", [TimeLimitExceeded] * 2)


async def test_a_time_limit_inside_one_middleware_reaches_those_around_it(app, seen):
    @app.middleware
    @asynccontextmanager
    async def slow_commit(job):
        yield
        await asyncio.sleep(60)

    @app.task(time_limit=0.05)
    async def quick():
        pass

    quick.delay()
    await work(app)
    assert seen == [TimeLimitExceeded] * 2


async def test_middleware_spans_an_async_handler_under_a_plain_decorator(app, wrap):
    steps = []

    @wrap
    def middleware(job):
        yield
        steps.append("leave")

    async def handler() -> None:
        steps.append("handler")

    app.task(functools.wraps(handler)(lambda: handler())).delay()
    await work(app)
    assert steps == ["handler", "leave"]


async def test_log_records_name_their_job(app, declare, caplog):
    log = logging.getLogger("shop")

    def handler():
        log.warning(current().id)
        log.warning("mine", extra={"job_id": "mine"})

    jobs = declare(handler).delay_many([()] * 5)
    await work(app, concurrency=5)
    log.warning("outside")
    *inside, outside = [record for record in caplog.records if record.name == "shop"]
    assert {record.job_id for record in inside} == {"mine", *(job.id for job in jobs)}
    assert all((r.job_id, r.job_task, r.job_queue) == (r.msg, "t", "default") for r in inside)
    assert (outside.job_id, outside.job_task, outside.job_queue) == (None, None, None)
