"""What the API changes."""

import pytest

from bullwork.dashboard.application import ACTIONS
from tests.support.waiting import auntil

pytestmark = pytest.mark.parametrize("url", ["sqlite", "redis"], indirect=True)


async def test_enqueue(app, tasks, api):
    job = await api.post(
        "enqueue", task=" add ", data={"x": 1, "y": 2}, queue="q", new_queue=True, countdown=60, priority=2
    )
    info = await app.job(**job).ainfo()
    assert (info.task, info.queue, info.state, info.priority) == ("add", "q", "scheduled", 2)
    assert info.data == {"x": 1, "y": 2}
    assert "Did you mean 'add'" in (await api.post("enqueue", 400, task="Add"))["message"]
    assert "`y`" in (await api.post("enqueue", 400, task="add", data={"x": 1}))["message"]
    forced = await api.post("enqueue", task="elsewhere", force=True)
    assert (await app.job(**forced).ainfo()).data == {}


async def test_bad_bodies_change_nothing(app, tasks, api):
    json = {"content-type": "application/json"}
    for content, headers, status in [
        (b"{", json, 400),
        (b'{"task": "\xff"}', json, 400),
        (b'{"task": "echo", "data": ' + b"[" * 100_000, json, 400),
        (b'{"task": "echo", "countdown": -1}', json, 400),
        (b'{"task": "echo"}', {"content-type": "text/plain"}, 415),
        (b" " * (17 << 20), json, 413),
    ]:
        assert (await api.client.post("/api/enqueue", content=content, headers=headers)).status_code == status
    assert not any((await app.queue().acounts()).values())


async def test_run_now_and_revoke(tasks, api):
    job = await tasks.add.using(countdown=60).adelay(1, 2)
    await api.post("job/retry", 409, id=job.id)
    await api.post("job/run-now", id=job.id)
    assert (await job.ainfo()).state == "pending"
    await api.post("job/run-now", 409, id=job.id)
    await api.post("job/revoke", id=job.id)
    assert (await job.ainfo()).state == "revoked"
    await api.post("job/revoke", 409, id=job.id)


async def test_retry_replays_a_dead_letter_and_run_again_copies_other_jobs_unmasked(app, tasks, drain, api):
    dead, done = await tasks.fail.adelay("no"), await tasks.login.adelay("ada", "hunter22", works=True)
    await drain()
    assert "run-again" in (await api.post("job/retry", 409, id=done.id))["message"]
    assert "Replay" in (await api.post("job/run-again", 409, id=dead.id))["message"]
    assert (await api.post("job/retry", id=dead.id))["id"] == dead.id
    assert (await dead.ainfo()).state == "pending"
    copy = await app.job(**await api.post("job/run-again", id=done.id)).ainfo()
    assert (copy.id != done.id, copy.state, copy.data["password"]) == (True, "pending", "hunter22")


async def test_pause_resume_and_purge(app, tasks, api):
    await tasks.add.adelay_many([(1, 2)] * 3)
    await api.post("queue/pause", queue="default")
    assert (await app.queue().astatus()).paused
    await api.post("queue/resume", queue="default")
    assert not (await app.queue().astatus()).paused
    assert "Did you mean 'default'" in (await api.post("queue/pause", 404, queue="defualt"))["message"]
    assert await api.post("queue/purge", queue="default") == {"count": 3}
    assert (await app.queue().acounts())["pending"] == 0


async def test_dead_letters_in_bulk(app, tasks, drain, api):
    ids = [job.id for job in await tasks.fail.adelay_many([("no",)] * 6)]
    await drain()
    await api.post("dead/delete", 400, queue="default")
    assert await api.post("dead/delete", queue="default", ids=[]) == {"count": 0}
    assert await api.post("dead/replay", queue="default", ids=ids[:2]) == {"count": 2}
    assert await api.post("dead/delete", queue="default", ids=ids[1:3]) == {"count": 1}
    assert {job.id for job in await app.adead_letters()} == set(ids[3:])
    assert await api.post("dead/replay", queue="default", all=True) == {"count": 3}
    assert (await app.queue().acounts())["pending"] == 5


async def test_drain_stops_one_worker(app, api, start_worker):
    first, second = await start_worker(app, id="first"), await start_worker(app, id="second")

    async def both_checked_in():
        return len(await app.aworkers()) == 2

    await auntil(both_checked_in)
    await api.post("worker/drain", 404, id="third")
    await api.post("worker/drain", id="first")
    await auntil(lambda: not first.is_running)
    assert second.is_running


async def test_read_only_refuses_every_action(app, tasks, api_of):
    job, api = await tasks.add.adelay(1, 2), api_of(app, read_only=True)
    for path in ACTIONS:
        assert (await api.post(path.removeprefix("/api/"), 403, queue="default"))["error"] == "read_only"
    assert (await api.get("job", id=job.id))["state"] == "pending"
    assert (await api.get("meta"))["read_only"] is True


async def test_a_job_runs_again_with_the_very_data_it_had(app, api, start_worker):
    @app.task
    async def kind_of(x: float) -> str:
        return type(x).__name__

    await start_worker(app)
    job = await kind_of.adelay(1)
    first = await job.aget(20)
    assert await app.job(**await api.post("job/run-again", id=job.id)).aget(20) == first == "int"


async def test_a_job_runs_again_under_the_keys_it_had(app, api):
    job = await app.asend("elsewhere", fair_key="a", order_key="b")
    await job.arevoke()
    info = await app.job(**await api.post("job/run-again", id=job.id)).ainfo()
    assert (info.id != job.id, info.fair_key, info.order_key) == (True, "a", "b")


async def test_run_now_says_so_when_the_wait_cannot_be_skipped(app, api, start_worker):
    @app.task(name="sync", rate_limit="1/hour")
    async def sync(): ...

    await start_worker(app)
    await (await sync.adelay()).aget(30)
    limited = await sync.adelay()
    _, blocked = await sync.using(queue="idle", order_key="k").adelay_many([(), ()])
    await auntil(lambda: limited.info().state == "scheduled")
    for job, cause in ((limited, "rate_limit"), (blocked, "order key")):
        assert cause in (await api.post("job/run-now", 409, id=job.id))["message"]
