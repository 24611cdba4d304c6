"""Whatever a handler does, the worker carries on."""

import asyncio
import contextlib
import contextvars
import functools
import logging
import multiprocessing
import subprocess
import sys
import threading
import time

import pytest

from bullwork import Backoff, InvalidOption, JobFailed, Reason, Reject, Retry, current
from bullwork.worker.executors.threads import ThreadCall, ThreadInterrupted, Threads
from tests.support.jobs import reaches
from tests.support.waiting import auntil, until


@pytest.fixture
def app(make_app):
    return make_app(url="memory://")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no")


@pytest.mark.parametrize("kind", ["async", "thread"])
@pytest.mark.parametrize(
    "error",
    [
        SystemExit(3), KeyboardInterrupt(), asyncio.CancelledError(), GeneratorExit(), MemoryError(), Unprintable(),
        ValueError("\ud800" + "x" * 1_000_000), ExceptionGroup("both", [KeyError(), OSError()]),
    ],
    ids=lambda error: type(error).__name__,
)  # fmt: skip
async def test_anything_at_all_that_a_handler_raises_fails_that_job_alone(app, start_worker, kind, error):
    def thread():
        raise error

    async def coroutine():
        raise error

    bad = await app.task(coroutine if kind == "async" else thread).adelay()
    good = await app.task(name="good")(lambda: 1).adelay()
    await start_worker(app)
    assert await good.aget(30) == 1
    info = await bad.ainfo()
    assert (info.state, info.error.type) == ("failure", type(error).__name__)
    assert len(info.error.message) < 5000


async def test_coroutines_run_on_the_loop_and_functions_in_threads_each_with_its_own_context(app, start_worker):
    leak = contextvars.ContextVar("leak", default="clean")

    def look():
        seen = leak.get()
        leak.set("dirty")
        return [threading.current_thread() is threading.main_thread(), seen]

    async def coroutine():
        return look()

    @functools.wraps(coroutine)
    def decorated():
        return coroutine()

    await start_worker(app)
    for name, function, on_loop in (("a", coroutine, True), ("b", look, False), ("c", decorated, True)):
        task = app.task(name=name)(function)
        assert [await (await task.adelay()).aget(30) for _ in range(2)] == [[on_loop, "clean"]] * 2


async def test_only_the_errors_in_retry_on_are_retried_and_retry_spends_one(app, start_worker):
    @app.task(retries=2, retry_on=OSError, backoff=Backoff.none())
    def fail(how: str):
        if how == "asks":
            try:
                raise KeyError("the real cause")
            except KeyError:
                raise Retry from None
        raise {"listed": ConnectionError, "other": ValueError}[how]

    await start_worker(app)
    jobs = [*await fail.adelay_many([("listed",), ("other",), ("asks",)]), await fail.using(retries=0).adelay("listed")]
    infos = [await reaches(job, "failure") for job in jobs]
    assert [(info.retries, info.reason, info.error.type) for info in infos] == [
        (2, Reason.RETRIES_EXHAUSTED, "ConnectionError"),
        (0, Reason.ERROR, "ValueError"),
        (2, Reason.RETRIES_EXHAUSTED, "KeyError"),
        (0, Reason.ERROR, "ConnectionError"),
    ]


async def test_the_soft_limit_is_a_flag_and_lets_the_handler_finish(app, start_worker):
    @app.task(soft_time_limit=0.05, time_limit=60)
    def tidy() -> str:
        while not current().soft_time_limit_exceeded:
            time.sleep(0.005)
        return "wrapped up"

    await start_worker(app)
    assert await (await tidy.adelay()).aget(30) == "wrapped up"


async def test_the_hard_limit_stops_a_coroutine_and_a_busy_thread_and_is_retried(app, start_worker):
    unwound = []

    @app.task(time_limit=0.05, retries=1, backoff=Backoff.none())
    async def sleeper():
        try:
            await asyncio.sleep(600)
        finally:
            unwound.append("sleeper")

    @app.task
    def spinner():
        try:
            while True:
                with contextlib.suppress(Exception):
                    time.sleep(0.001)
        finally:
            unwound.append("spinner")

    @app.task(time_limit=0.05)
    async def swallower():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(600)

    await start_worker(app)
    for task in (sleeper, spinner.using(time_limit=0.3), swallower):
        with pytest.raises(JobFailed, match="TimeLimitExceeded") as failure:
            await (await task.adelay()).aget(30)
        assert task is not sleeper or "in sleeper" in failure.value.traceback
    await auntil(lambda: unwound == ["sleeper", "sleeper", "spinner"])


async def test_blocked_threads_give_their_slots_back_and_are_not_retried_while_they_run(app, start_worker):
    unblock, attempts = threading.Event(), []

    @app.task(time_limit=0.2, retries=1, backoff=Backoff.none())
    def blocked(n: int):
        attempts.append((n, current().retries))
        unblock.wait(60)

    await start_worker(app, concurrency=2)
    jobs = await blocked.adelay_many((n,) for n in range(4))
    last_try = await blocked.using(retries=0).adelay(4)
    try:
        assert await (await app.task(name="quick")(lambda: 1).adelay()).aget(30) == 1
        assert (await reaches(last_try, "failure")).error.type == "TimeLimitExceeded"
        assert sorted(attempts) == [(n, 0) for n in range(5)]
        assert {(await job.ainfo()).state for job in jobs} == {"started"}
    finally:
        unblock.set()
    await auntil(lambda: sorted(attempts[5:]) == [(n, 1) for n in range(4)])


async def test_lifespan_wraps_the_worker_and_hands_its_value_to_handlers(make_app):
    story = []

    @contextlib.asynccontextmanager
    async def lifespan():
        story.append("open")
        yield "pool"
        story.append("close")

    app = make_app(url="memory://", lifespan=lifespan)
    await app.task(name="t")(lambda: story.append(current().resources)).adelay()
    await app.worker(burst=True).run()
    assert story == ["open", "pool", "close"]


async def test_a_second_run_does_nothing_and_a_stopped_worker_can_run_again(app):
    worker, task = app.worker(reserve_timeout=600), app.task(name="t")(lambda: 1)
    await worker.stop()
    for _ in range(2):
        running = asyncio.create_task(worker.run())
        assert await (await task.adelay()).aget(30) == 1
        await worker.run()
        assert worker.is_running
        assert not running.done()
        await asyncio.wait_for(worker.stop(), 30)
        await running
        assert not worker.is_running
    running = asyncio.create_task(worker.run())
    await worker.stop()
    await asyncio.wait_for(running, 30)


async def test_a_hook_or_handler_can_stop_its_own_worker(app):
    worker = app.worker()

    @app.task
    async def last(stop: bool):
        if stop:
            await worker.stop()

    job = await last.adelay(True)
    await asyncio.wait_for(worker.run(), 30)
    assert (await job.ainfo()).state == "success"
    worker.on_success(lambda message, result: worker.stop())
    await last.adelay(False)
    await asyncio.wait_for(worker.run(), 30)


async def test_cancelling_run_hands_running_jobs_back(app):
    began = asyncio.Event()

    @app.task
    async def forever():
        began.set()
        await asyncio.Event().wait()

    job, running = await forever.adelay(), asyncio.create_task(app.worker().run())
    await began.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert (await job.ainfo()).state == "pending"


async def test_a_worker_that_lost_a_lease_cancels_the_handler_and_its_outcome_is_refused(make_app, url, start_worker):
    app, story = make_app(url=url), []

    @app.task
    async def slow() -> int:
        story.append("began")
        try:
            await asyncio.sleep(0 if current().redeliveries else 600)
        except asyncio.CancelledError:
            story.append("cancelled")
        return current().redeliveries

    worker = await start_worker(app, visibility_timeout=0.6)
    job = await slow.adelay()
    await auntil(lambda: story)
    await app.backend.broker.reset_leases(["default"], worker.holder, 0)
    assert await job.aget(30) == 1
    assert (story, worker.counters["lost"]) == (["began", "cancelled", "began"], 1)


@pytest.mark.parametrize(("namespace", "warns"), [(None, True), ("bull", False)])
async def test_a_shared_server_without_a_namespace_gets_a_warning(
    make_app, redis_server, caplog, namespace, warns, tmp_path
):
    for url, expected in ((redis_server.url + "/9", warns), (f"sqlite:///{tmp_path}/q.db", False)):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            await make_app(url=url, namespace=namespace).worker(burst=True).run()
        assert ("No namespace is set" in caplog.text) is expected


@pytest.mark.parametrize(("base", "state"), [(Retry, "failure"), (Reject, "revoked")])
async def test_a_subclass_with_its_own_init_still_steers_the_job(app, start_worker, base, state):
    class Mine(base):
        def __init__(self, why):
            self.why = why

    @app.task(retries=1, backoff=Backoff.none())
    async def steer():
        raise Mine("because")

    await start_worker(app)
    assert (await reaches(await steer.adelay(), state)).retries == (base is Retry)


@pytest.mark.parametrize(
    ("error", "state", "retries"),
    [(Reject(), "revoked", 0), (Retry(0), "failure", 1), (ConnectionError(), "failure", 1), (KeyError(), "failure", 0)],
)
async def test_a_task_group_hides_nothing_that_is_raised_in_it(app, start_worker, error, state, retries):
    @app.task(retries=1, retry_on=ConnectionError, backoff=Backoff.none())
    async def grouped():
        async with asyncio.TaskGroup():
            raise error

    await start_worker(app)
    assert (await reaches(await grouped.adelay(), state)).retries == retries


async def test_asking_for_a_retry_without_any_names_the_option(app, start_worker):
    @app.task
    async def again():
        raise Retry()

    await start_worker(app)
    with pytest.raises(JobFailed, match="retries="):
        await (await again.adelay()).aget(10)


async def test_a_hook_that_raises_cancellederror_is_logged_and_the_next_one_fires(app, start_worker, caplog):
    worker, fired = await start_worker(app), []

    @worker.on_success
    async def first(message, result):
        raise asyncio.CancelledError

    worker.on_success(lambda message, result: fired.append(result.value))
    await app.task(name="one")(lambda: 1).adelay()
    await auntil(lambda: fired == [1])
    assert "The hook" in caplog.text


@pytest.mark.parametrize("decorate", [lambda function: function, contextlib.contextmanager])
async def test_a_lifespan_of_the_wrong_kind_names_the_fix(make_app, decorate):
    def lifespan():
        yield

    with pytest.raises(InvalidOption, match="asynccontextmanager"):
        await make_app(url="memory://", lifespan=decorate(lifespan)).worker().run()


async def test_any_parameter_can_be_a_limit_key(app, start_worker):
    unset = object()

    @app.task(max_concurrency=1, limit_key="who")
    async def defaulted(who=unset):
        return who is unset

    @app.task(max_concurrency=1, limit_key="who")
    async def starred(*who: str):
        return len(who)

    await start_worker(app)
    assert await (await defaulted.adelay()).aget(10) is True
    assert await (await starred.adelay()).aget(10) == 0


async def test_a_sync_wait_that_held_up_the_workers_loop_says_so(app, start_worker):
    await start_worker(app)
    with pytest.raises(TimeoutError, match="aget"):
        app.task(name="one")(lambda: 1).delay().get(0.01)


def test_a_worker_that_is_stopped_as_it_starts_leaves_no_warning():
    program = """
import asyncio, bullwork
app = bullwork.App("memory://")
app.task(name="limited", max_concurrency=1)(lambda: 1)

async def main():
    for steps in range(30):
        worker = app.worker()
        running = asyncio.create_task(worker.run())
        for _ in range(steps):
            await asyncio.sleep(0.0002)
        await worker.stop()
        await running

asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True).stderr == b""


def test_a_process_task_can_be_declared_while_its_worker_runs(tmp_path):
    (tmp_path / "shop.py").write_text("import bullwork\napp = bullwork.App()")
    (tmp_path / "late.py").write_text("from shop import app\n@app.task(executor='process')\ndef one(): return 1")
    program = """
import asyncio
from shop import app

async def main():
    worker = app.worker()
    running = asyncio.create_task(worker.run())
    while not worker.is_ready:
        await asyncio.sleep(0.01)
    from late import one
    print(await (await one.adelay()).aget(60))
    await worker.stop()

asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"1\n"


async def test_a_handler_that_stops_another_worker_waits_for_it(app, make_app, start_worker):
    other = await start_worker(make_app(url="memory://"))

    @app.task
    async def stop_other() -> bool:
        await other.stop()
        return other.is_running

    await start_worker(app)
    assert await (await stop_other.adelay()).aget(10) is False


async def test_a_handlers_forked_child_can_log_without_hanging(app, start_worker):
    @app.task
    def parent() -> int | None:
        child = multiprocessing.get_context("fork").Process(target=current().log, args=("line",), daemon=True)
        with current()._reporter._lock:
            child.start()
        child.join(20)
        return child.exitcode

    await start_worker(app)
    assert await (await parent.adelay()).aget(30) is not None


async def test_a_call_that_is_interrupted_before_it_has_a_thread_does_not_start():
    call = ThreadCall(lambda: pytest.fail("It ran."), contextvars.copy_context(), lambda: None)
    call.interrupt()
    call.run()
    with pytest.raises(ThreadInterrupted):
        call.result()


async def test_a_def_handler_that_returns_a_coroutine_has_it_awaited_under_its_time_limit(app, start_worker):
    async def inner(seconds):
        await asyncio.sleep(seconds)
        return current().task

    @app.task(name="hidden")
    def hidden(seconds):
        return inner(seconds)

    await start_worker(app)
    assert await (await hidden.adelay(0)).aget(30) == "hidden"
    with pytest.raises(JobFailed, match="TimeLimitExceeded"):
        await (await hidden.using(time_limit=0.2).adelay(3600)).aget(30)


@pytest.mark.parametrize("wraps", [False, True])
async def test_a_revoke_during_a_plain_decorator_cancels_the_coroutine_inside_it(app, start_worker, wraps):
    entered, proceed = threading.Event(), threading.Event()

    async def inner():
        await asyncio.Event().wait()

    def decorated():
        entered.set()
        proceed.wait(30)
        return inner()

    task = app.task(name="decorated")(functools.wraps(inner)(decorated) if wraps else decorated)
    worker = await start_worker(app)
    job = await task.adelay()
    await auntil(entered.is_set)
    await job.arevoke()
    await auntil(lambda: any(run.interruption for run in worker._session.pump.held))
    proceed.set()
    await reaches(job, "revoked")


async def test_a_job_that_gets_no_thread_fails_and_gives_its_slot_back(app, start_worker, monkeypatch):
    start = threading.Thread.start

    def refuse_job_threads(thread):
        if thread.name.startswith("bullwork-job"):
            raise RuntimeError("can't start new thread")
        start(thread)

    task = app.task(name="one")(lambda: 1)
    await start_worker(app)
    with monkeypatch.context() as patch, pytest.raises(JobFailed, match="can't start new thread"):
        patch.setattr(threading.Thread, "start", refuse_job_threads)
        await (await task.adelay()).aget(30)
    assert await (await task.adelay()).aget(30) == 1


async def test_a_thread_can_start_its_job_before_the_loop_has_moved_on(app, start_worker, monkeypatch):
    submit = Threads.submit

    def submit_and_stall(self, call):
        submit(self, call)
        until(lambda: call.value or call.error)

    monkeypatch.setattr(Threads, "submit", submit_and_stall)
    job = await app.task(name="quick")(lambda: current().task).adelay()
    await start_worker(app)
    assert await job.aget(30) == "quick"
