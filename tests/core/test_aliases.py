"""Every filter by task also finds the jobs that were stored under the task's former names."""

import pytest

from bullwork import JobFailed
from bullwork.testing import Sandbox


@pytest.fixture
def app(make_app):
    return make_app(url="memory://")


@pytest.fixture
def charge(app):
    @app.task(name="charge", aliases=["bill"])
    async def charge():
        raise ValueError("declined")

    return charge


def ids(jobs):
    return {job.id for job in jobs}


def test_listings_searches_and_events(app, charge):
    old, new, other = app.send("bill"), charge.delay(), app.send("other")
    for task in (charge, "charge", " charge "):
        assert ids(app.queue().jobs("pending", task=task)) == {old.id, new.id}
    for task in (charge, "CHAR", [charge]):
        assert ids(app.find_jobs(task=task)) == {old.id, new.id}
    assert ids(app.queue().jobs("pending", task="bill")) == ids(app.find_jobs(task=["bill"])) == {old.id}
    with app.events(task="charge") as stream:
        for job in (other, old, new):
            job.revoke()
        assert [next(stream).id, next(stream).id] == [old.id, new.id]


async def test_dead_letters(app, charge, start_worker):
    jobs = [await app.asend("bill"), await charge.adelay()]
    await start_worker(app)
    assert [type(each) for each in await app.aget_many(jobs, 30, return_exceptions=True)] == [JobFailed] * 2
    assert ids(await app.adead_letters(task="charge")) == ids(await app.adead_letters(task=charge)) == ids(jobs)
    assert ids(await app.adead_letters(task="bill")) == {jobs[0].id}
    assert sum(group.count for group in await app.adead_letter_groups(task="charge")) == 2
    assert await app.adelete_dead_letters(task="charge") == 2


def test_the_sandbox(app, charge):
    with Sandbox(app) as sandbox:
        app.send("bill")
        for task in (charge, "charge", "bill"):
            sandbox.assert_enqueued_once(task)
