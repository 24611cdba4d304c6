"""No call that only reads needs SQLite's write lock."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from bullwork import JobFailed, JobNotFound, chord, stats
from tests.support.waiting import auntil


@pytest.fixture(params=["alone", "beside redis", "beside rabbitmq"])
def setup(request, tmp_path):
    file = f"sqlite:///{tmp_path / 'bullwork.db'}"
    if request.param == "alone":
        return {"url": file}
    server = "redis_server" if "redis" in request.param else "rabbit_server"
    return {"url": request.getfixturevalue(server).url, "results": file}


async def test_every_read_answers_while_another_connection_writes(app, t, setup, make_app, start_worker, tmp_path):
    app.schedule("often", t.add.s(0, 0) | t.add.s(0), every=0.05)
    worker = await start_worker(app)
    idle = t.add.using(queue="idle")
    succeeded = await (t.add.s(1, 1) | t.add.s(1)).adelay()
    failed = await (t.flaky.s(1) | t.add.s(1)).adelay()
    running = await chord([t.add.s(1, 1), idle.s(1, 1)], t.total.s()).adelay()
    done, pending = await t.add.adelay(1, 2), await idle.adelay(1, 2)
    await succeeded.aget(20), await done.aget(20)
    await auntil(lambda: failed.info().failed and running.info().done and app.schedules()[0].last_id)
    await worker.stop()

    async def read_everything(app):
        flows = [app.workflow(each.id) for each in (succeeded, failed, running)]
        assert [(await each.ainfo()).done for each in flows] == [2, 0, 1]
        assert [len(await each.asteps()) for each in flows] == [2, 2, 3]
        assert [len((await each.agraph()).steps) for each in flows] == [2, 2, 3]
        assert {failed.id, running.id} <= {info.id for info in await app.aworkflows()}
        assert (await flows[0].aget(0), await app.job(done.id).aget(0)) == (3, 3)
        with pytest.raises(JobFailed):
            await flows[1].aget(0)
        for unfinished in (flows[2], app.job(pending.id), app.job(f"{running.id}.2")):
            for timeout in (0, 0.05):
                with pytest.raises(TimeoutError, match="still"):
                    await unfinished.aget(timeout)
        steps = [app.job(id) for id in (f"{running.id}.0", f"{running.id}.2", f"{failed.id}.1", pending.id)]
        assert [(await each.ainfo()).state for each in steps] == ["success", "scheduled", "revoked", "pending"]
        assert await app.job(done.id).alogs() == []
        with pytest.raises(JobNotFound):
            await app.job("unknown").ainfo()
        assert [info.id for info in await app.adead_letters()] == [f"{failed.id}.0"]
        assert [queue.name for queue in await app.aqueues()] == ["default", "idle"]
        assert (await app.queue("idle").acounts())["pending"] == 2
        assert not (await app.queue("never used").astatus()).paused
        if not setup["url"].startswith("amqp"):
            assert len(list(await app.queue("idle").ajobs("pending"))) == 2
        assert [info.name for info in await app.aschedules()] == ["often"]
        assert await app.aworkers() == []
        assert await stats.atasks(app) and (await stats.aseries(app)).points

    with closing(sqlite3.connect(tmp_path / "bullwork.db", timeout=20, isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        async with asyncio.timeout(20):
            await read_everything(app)
            # It has yet to connect, like a command that an operator runs.
            await read_everything(make_app(**setup))
