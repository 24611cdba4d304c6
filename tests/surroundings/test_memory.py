"""What a job held is freed when it ends, with the cycle collector off."""

import asyncio
import contextlib
import contextvars
import gc
import threading
import time
import traceback
import weakref

import pytest

from bullwork import Backoff, Reject, Retry, current
from bullwork.testing import Sandbox
from tests.support.jobs import reaches
from tests.support.waiting import auntil

variable = contextvars.ContextVar("variable")
alive = weakref.WeakValueDictionary()


class Ballast(dict):
    def __init__(self):
        alive[id(self)] = self


@pytest.fixture(autouse=True)
def no_collector():
    alive.clear()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def app(make_app):
    return make_app("memory://")


async def freed():
    await auntil(lambda: not alive, 10, interval=0.005)


def end(how):
    ballast, job = Ballast(), current()
    alive[id(job)] = job
    if how == "error":
        raise ValueError(job.id)
    if how == "cycle":
        error = ValueError(locals())
        raise error
    if how == "retry":
        try:
            end("error")
        except ValueError as error:
            raise Retry(0) from error
    if how == "reject":
        raise ExceptionGroup("as a task group would", [Reject()])
    return [ballast, object()] if how == "unstorable" else ballast


def declare(app, kind):
    def thread(how: str):
        variable.set(Ballast())
        if how in ("time limit", "revoke"):
            job, _ = current(), Ballast()
            while not job.revoked:
                time.sleep(0.001)
        return end(how)

    async def coroutine(how: str):
        async def inner():
            return end(how)

        _ = Ballast()
        if how in ("time limit", "revoke"):
            await asyncio.sleep(60)
        variable.set(Ballast())
        task = asyncio.create_task(inner())
        return await task

    return app.task(name="t", retries=1, backoff=Backoff.none(), time_limit=60)(thread if kind == "def" else coroutine)


def add_middleware(app):
    @app.middleware
    @contextlib.asynccontextmanager
    async def outer(job):
        _ = Ballast()
        yield

    @app.middleware
    @contextlib.contextmanager
    def inner(job):
        _ = Ballast()
        try:
            yield
        except ValueError as error:
            raise ConnectionError("could not roll back") from error


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("watched", [False, True])
async def test_every_ending_frees_the_jobs_memory(app, start_worker, kind, watched):
    task, traces = declare(app, kind), []
    worker = await start_worker(app)
    async with contextlib.AsyncExitStack() as stack:
        if watched:
            add_middleware(app)
            await stack.enter_async_context(app.events())

            async def hook(message, result):
                await asyncio.sleep(0.001)
                traces.append(result.exception and "".join(traceback.format_exception(result.exception)))

            for add in (worker.on_success, worker.on_retry, worker.on_failure):
                add(hook)
        for how in ("error", "cycle", "retry", "unstorable", "time limit", "reject", "revoke", "value"):
            job = await task.using(time_limit=0.05 if how == "time limit" else 60).adelay(how)
            if how == "revoke":
                await auntil(lambda: alive)
                await job.arevoke()
            await reaches(job, {"reject": "revoked", "revoke": "revoked", "value": "success"}.get(how, "failure"))
            await freed()
    if watched:
        await auntil(lambda: len(traces) == 11)
        assert all("in end" in trace for trace in traces[:6])


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_arguments_are_freed_and_files_are_closed(app, start_worker, tmp_path):
    held = []

    @app.task
    def keep(numbers: set[int]):
        file = open(tmp_path / "file", "w")  # noqa: SIM115
        held.extend(map(weakref.ref, (numbers, file)))
        raise ValueError

    await start_worker(app)
    await reaches(await keep.adelay({1}), "failure")
    await auntil(lambda: [each() for each in held] == [None, None], 10)


async def test_a_thread_that_was_left_behind_frees_its_memory_when_it_returns(app, start_worker):
    unblock = threading.Event()

    @app.task(time_limit=0.05)
    def blocked():
        _ = Ballast()
        unblock.wait(60)

    await start_worker(app)
    await reaches(await blocked.adelay(), "failure")
    assert alive
    unblock.set()
    await freed()


async def test_a_hook_sees_the_handlers_variables(app):
    task, worker, seen = declare(app, "def"), app.worker(burst=True), []

    @worker.on_failure
    async def report(message, result):
        await asyncio.sleep(0.01)
        *_, (frame, _) = traceback.walk_tb(result.exception.__traceback__)
        seen.append(frame.f_locals["how"])

    await task.adelay("error")
    await worker.run()
    assert seen == ["error"]
    await freed()


async def test_hooks_that_fall_behind_do_not_keep_every_jobs_memory(app, start_worker):
    @app.task
    def fail():
        _ = Ballast()
        raise ValueError

    worker, caught_up, traces = await start_worker(app), asyncio.Event(), []

    @worker.on_failure
    async def slow(message, result):
        await caught_up.wait()
        traces.append("".join(traceback.format_exception(result.exception)))

    await fail.adelay_many([()] * 50)
    await auntil(lambda: worker.counters["failure"] == 50)
    assert len(alive) == 16
    caught_up.set()
    await freed()
    await auntil(lambda: sum("in fail" in trace for trace in traces) == 50)


def test_the_error_of_a_drain_keeps_its_variables_for_a_debugger(app):
    with Sandbox(app) as sandbox:
        declare(app, "def").delay("error")
        with pytest.raises(ValueError, match=r"\w+") as raised:
            sandbox.drain()
    assert raised.traceback[-1].locals["how"] == "error"


async def test_a_coroutine_that_handed_a_job_its_error_carries_on(app, start_worker):
    requests = asyncio.Queue()

    async def serve():
        while True:
            answer = await requests.get()
            try:
                raise ConnectionError
            except ConnectionError as error:
                answer.set_exception(error)

    @app.task
    async def ask():
        requests.put_nowait(answer := asyncio.get_running_loop().create_future())
        await answer

    server = asyncio.create_task(serve())
    await start_worker(app)
    for _ in range(3):
        assert (await reaches(await ask.adelay(), "failure")).error.type == "ConnectionError"
    server.cancel()
