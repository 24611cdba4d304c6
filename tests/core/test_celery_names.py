"""What someone who comes from Celery writes first gets an error that names the fix."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pydantic
import pytest
from click.testing import CliRunner

from bullwork import App, InvalidArguments, InvalidOption, JobNotFound, JobTimeout, chain, current
from bullwork.cli import main
from bullwork.cli import worker as worker_command
from bullwork.testing import Sandbox


@pytest.fixture
def app():
    app = App("memory://")
    yield app
    app.close()


@pytest.fixture
def one(app):
    return app.task(name="one")(lambda: 1)


def test_options_name_their_replacement(app, one):
    for call, keyword, text in [
        (App, "broker", r"App\(url\)"),
        (App, "backend", "results="),
        (app.task, "autoretry_for", "retry_on= together with retries="),
        (app.task, "ignore_result", "opposite sense"),
        (app.task, "bind", r"current\(\)"),
        (app.task, "acks_late", "always acknowledged"),
        (app.task, "max_retries", "use retries="),
        (lambda **given: App(task_defaults=given), "max_retries", "use retries="),
        (one.using, "task_id", "use id="),
        (chain(one.si()).using, "task_id", "use id="),
    ]:
        with pytest.raises(InvalidOption, match=text):
            call(**{keyword: 1})


def test_attributes_name_their_replacement(app, one):
    for owner, name, text in [
        (app.job("a"), "ready", "is_final"),
        (app.job("a"), "state", r"info\(\).state"),
        (app.job("a"), "result", r"info\(\).value"),
        (one, "retry", "raise Retry"),
        (one.s(), "apply_async", r"delay\(\)"),
        (chain(one.si()), "apply_async", r"delay\(\)"),
        (app, "send_task", r"app.send\("),
    ]:
        with pytest.raises(AttributeError, match=text):
            getattr(owner, name)
        assert not hasattr(type(owner), "__getattr__")
        assert not hasattr(type(owner), name)
    with Sandbox(app) as sandbox, pytest.raises(AttributeError, match=r"current\(\).id"):
        app.task(name="bound")(lambda: current().request).delay()
        sandbox.drain()
    app.conf = "the user's own"
    assert app.conf == "the user's own"


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("-A tasks worker", "bullwork worker tasks:app"),
        ("worker tasks -Q a", "use -q"),
        ("worker tasks -l info", "use --log-level"),
        ("beat", "every worker fires"),
    ],
)
def test_the_command_line_names_the_replacement(line, text):
    result = CliRunner().invoke(main, line.split())
    assert (result.exit_code, text in result.output) == (2, True)


@pytest.mark.parametrize(("given", "warns"), [("16000000", True), ("16000000MB", False), ("64", False)])
def test_a_memory_limit_that_looks_like_kilobytes_gets_a_warning(given, warns, caplog):
    worker_command._warn_if_meant_as_kilobytes(worker_command.memory_limit(given))
    assert ("means megabytes" in caplog.text) == warns


# This has a process of its own, since any other thread, such as one that pytest has, might be about to drain.
WAITS_ALONE = """
import asyncio
from bullwork import App, JobTimeout, chain
from bullwork.testing import Sandbox

app = App("memory://")
one = app.task(name="one")(lambda: 1)
with Sandbox(app) as sandbox:
    for _ in range(2):
        job, flow = one.delay(), chain(one.si(), one.si()).delay()
        waits = job.get, flow.get, lambda: app.get_many([job]), lambda: list(job.watch())
        for wait in *waits, lambda: asyncio.run(job.aget()):
            try:
                wait()
            except JobTimeout as error:
                print("sandbox.drain()" in str(error))
        for info in job.watch():
            sandbox.drain()
        assert (info.value, job.get(), flow.get(), app.get_many([job])) == (1, 1, 1, [1])

    async def drained_by_another_task():
        job = await one.adelay()
        draining = asyncio.create_task(sandbox.adrain())
        assert await job.aget() == 1
        await draining

    asyncio.run(drained_by_another_task())
"""


def test_a_wait_that_nothing_can_end_fails_at_once_in_a_sandbox():
    assert subprocess.check_output([sys.executable, "-c", WAITS_ALONE], text=True, timeout=60).split() == ["True"] * 10


def test_a_wait_in_a_sandbox_lasts_while_another_thread_may_drain(app, one):
    with Sandbox(app) as sandbox, ThreadPoolExecutor(1) as thread:
        job = one.delay()
        with pytest.raises(JobTimeout, match=r"after 0.05 s.*sandbox.drain\(\)"):
            thread.submit(job.get, 0.05).result()
        waiting = thread.submit(job.get, 60)
        sandbox.drain()
        assert waiting.result() == 1


class Order(pydantic.BaseModel):
    n: int


@dataclass
class Line:
    n: int


def test_a_dict_for_a_model_is_told_to_be_the_model(app):
    @app.task
    def ship(order: Order | None = None, line: Line | None = None): ...

    for name in ("Order", "Line"):
        with pytest.raises(InvalidArguments, match=rf"Give {name}\(...\) itself"):
            ship.delay(**{name.lower(): {"n": 1}})


def test_a_workflows_id_given_for_a_job_names_app_workflow(app, one):
    flow = chain(one.si(), one.si()).delay()
    with pytest.raises(JobNotFound, match=r"use app\.workflow\("):
        app.job(flow.id).get(5)


async def test_a_stop_requested_before_the_first_run_ends_only_that_run(app, one):
    job, worker = await one.adelay(), app.worker()
    worker.request_stop(0)
    await asyncio.wait_for(worker.run(), 60)
    assert (await job.ainfo()).state == "pending"
    worker.request_stop(0)
    running = asyncio.create_task(worker.run())
    assert await job.aget(60) == 1
    await worker.stop()
    await running
