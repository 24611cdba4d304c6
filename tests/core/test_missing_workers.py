"""Waiting for a job that no worker will run."""

import asyncio

import pytest

from bullwork import JobTimeout
from bullwork.client import missing_workers
from tests.support.waiting import auntil


@pytest.fixture(autouse=True)
def warn_soon(monkeypatch):
    monkeypatch.setattr(missing_workers, "WARN_AFTER", 0.05)


async def test_waiters_say_once_which_queue_and_store_have_no_worker(
    make_app, tmp_path, monkeypatch, caplog, start_worker
):
    monkeypatch.chdir(tmp_path)
    app = make_app("sqlite:///jobs.db")
    one = app.task("one", queue="mail")(lambda: 1)
    await start_worker(app)
    waiting = asyncio.gather(*(job.aget(30) for job in await one.adelay_many([()] * 20)))

    def warnings():
        return [record.getMessage() for record in caplog.records if record.name == "bullwork"]

    await auntil(warnings)
    with pytest.raises(JobTimeout) as timeout:
        await (await one.adelay()).aget(0.3)
    await start_worker(app, queues="mail")
    assert await waiting == [1] * 20
    [warning] = warnings()
    for text in (warning, str(timeout.value)):
        assert "'mail'" in text
        assert str(tmp_path / "jobs.db") in text


async def test_nothing_is_said_while_a_worker_serves_the_queue(app, caplog, start_worker):
    worker = await start_worker(app)
    await auntil(lambda: worker.is_ready)
    job = await app.task("one")(lambda: 1).using(countdown=600).adelay()
    caplog.clear()
    with pytest.raises(JobTimeout, match=r"still scheduled after 0\.3 s\.$"):
        await job.aget(0.3)
    assert not [record for record in caplog.records if record.name == "bullwork"]


def test_the_timeout_shows_the_url_without_its_password(make_app, redis_server):
    # Redis's default user takes any password while it has none.
    app = make_app(redis_server.url.replace("://", "://default:hunter2@"))
    with pytest.raises(JobTimeout, match=r"'default'.*redis://default:\*\*\*@127"):
        app.send("one").get(0)
