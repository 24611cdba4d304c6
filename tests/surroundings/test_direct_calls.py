import contextlib
import functools

import pytest

from bullwork import NoCurrentJob, current
from bullwork.testing import Sandbox


@pytest.fixture
def app(make_app):
    return make_app("memory://")


def report() -> list:
    job = current()
    job.progress(50)
    job.log("half-way")
    return [job.task, job.queue, job.retries, job.is_last_attempt, job.revoked, dict(job.headers), job.resources]


async def areport() -> list:
    return report()


async def test_a_task_that_reports_can_be_called(app):
    declare, expected = functools.partial(app.task, queue="q", retries=3), ["q", 0, True, False, {}, None]
    assert declare(name="a")(report)() == ["a", *expected]
    assert await declare(name="b")(areport)() == ["b", *expected]
    assert await declare(name="c")(functools.wraps(areport)(lambda: areport()))() == ["c", *expected]
    with pytest.raises(NoCurrentJob):
        current()


def test_each_call_has_an_id_of_its_own(app):
    ids = app.task(name="ids")(lambda: {current().id, current().id})
    assert len(ids() | ids()) == 2


def test_a_call_from_a_job_reports_to_that_job(app):
    inner = app.task(report)
    with Sandbox(app) as sandbox:
        job = app.task(name="outer", retries=1)(lambda: inner()).delay()
        sandbox.drain()
        assert (job.get(0)[:4], job.info().progress, job.logs()) == (["outer", "default", 0, False], 50, ["half-way"])


def test_only_a_worker_has_the_lifespans_resources(make_app):
    with pytest.raises(NoCurrentJob, match="called directly"):
        make_app("memory://", lifespan=contextlib.nullcontext()).task(report)()
