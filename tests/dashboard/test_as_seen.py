"""Actions on one job or queue apply to it as it was shown, and a job that is run again is the same call."""

import sys
from functools import partial

import pytest
from msgspec.structs import replace

from bullwork import Backoff, JobConflict, chain, current
from tests.dashboard.support import declare_tasks
from tests.support.waiting import auntil

pytestmark = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


async def shown(api, job):
    summary = await api.get("job", id=job.id)
    seen = {name: summary[name] for name in ("state", "enqueued_at", "finished_at", "eta", "retries")}
    return {"id": job.id, "queue": summary["queue"], "seen": seen}


async def refusal(api, path, target):
    return (await api.post(f"job/{path}", 409, **target))["message"]


async def stored(app, job):
    return (await app.backend.jobs.get(job.queue, [job.id]))[0].message


async def test_a_dead_letter_that_has_changed_is_left_alone(app, tasks, drain, api):
    job = await tasks.fail.adelay("no")
    await drain()
    first = await shown(api, job)
    await api.post("job/retry", **first)
    assert "is now pending" in await refusal(api, "retry", first)
    await drain()
    for path in ("retry", "delete"):
        assert "has run again, and failed with ValueError" in await refusal(api, path, first)
    second = await shown(api, job)
    await api.post("job/delete", **second)
    assert "no longer stored" in await refusal(api, "retry", second)


async def test_a_job_that_starts_after_the_check_is_not_revoked(app, tasks, api, start_worker, monkeypatch):
    job = await tasks.hang.adelay()
    target, before_ending = await shown(api, job), app.job_owner.before_ending

    async def has_started():
        return (await job.ainfo()).state == "started"

    async def overtaken(*args):
        await start_worker(app)
        await auntil(has_started)
        await before_ending(*args)

    with monkeypatch.context() as patch:
        patch.setattr(app.job_owner, "before_ending", overtaken)
        assert "is now running" in await refusal(api, "revoke", target)
    assert not (await stored(app, job)).revoked
    await api.post("job/revoke", **await shown(api, job))


async def test_run_now_ends_only_the_wait_that_was_shown(app, tasks, api, start_worker):
    @app.task(durable=True)
    async def naps() -> None:
        await current().asleep(600)
        await current().asleep(1200)

    async def waits(job, after):
        target = await shown(api, job)
        return target["seen"]["state"] in ("scheduled", "retry") and target != after and target

    await start_worker(app)
    for job in (await naps.adelay(), await tasks.fail.using(retries=3, backoff=Backoff.fixed(600)).adelay("no")):
        first = await auntil(partial(waits, job, None))
        await api.post("job/run-now", **first)
        await auntil(partial(waits, job, first))
        assert "is waiting again" in await refusal(api, "run-now", first)


async def test_a_step_is_not_copied_and_one_that_waits_can_be_revoked(app, tasks, drain, api):
    flow = await chain(tasks.add.s(1, 2), tasks.add.s(1).using(queue="unserved"), tasks.add.s(1)).adelay()
    await drain(queues=["default"])
    done, _, waiting = (await flow.agraph()).steps
    assert f"step of workflow {flow.id}" in await refusal(api, "run-again", await shown(api, done))
    await api.post("job/revoke", **await shown(api, waiting))


async def test_a_copy_has_the_options_of_its_job(url, make_app, setup):
    app = make_app(**setup)
    if app.backend.jobs is None:
        pytest.skip("needs a store")
    tasks = declare_tasks(app)
    charge = app.task(name="charge", on_error=tasks.echo.name)(tasks.add.function)
    options = {"retries": 4, "backoff": Backoff.fixed(7), "time_limit": 9, "headers": {"tenant": "a"}}
    job = await charge.using(queue="q", order_key="k", dedupe_key="d", expires=600, **options).adelay(1, 2)
    await job.arevoke()
    copy = await app.arun_again(job.id)
    old, new = await stored(app, job), await stored(app, copy)
    assert (new.task, new.queue, new.data) == (old.task, old.queue, old.data)
    assert replace(new.options, expires_at=old.options.expires_at) == old.options
    assert new.options.expires_at - new.enqueued_at == pytest.approx(600, abs=0.01)
    with pytest.raises(JobConflict, match=f"{copy.id}' has the same dedupe key"):
        await app.arun_again(job.id)


async def test_a_copy_is_not_swallowed_by_a_window_nor_merged_into_a_newer_call(app, tasks):
    windowed = await tasks.add.using(dedupe_key="w", dedupe_window=600).adelay(1, 2)
    await windowed.arevoke()
    assert (await (await app.arun_again(windowed.id)).ainfo()).state == "pending"

    debounced = tasks.add.using(dedupe_key="d", debounce=600)
    old = await debounced.adelay(1, 1)
    await old.arevoke()
    new = await debounced.adelay(2, 2)
    with pytest.raises(JobConflict):
        await app.arun_again(old.id)
    assert (await new.ainfo()).data == {"x": 2, "y": 2}


async def test_a_purge_takes_neither_newer_jobs_nor_replayed_ones(app, tasks, drain, api):
    await tasks.fail.adelay("no")
    await drain()
    await tasks.add.adelay(1, 1)
    seen = await api.get("queue/backlog", queue="default")
    newer = await tasks.add.adelay(2, 2)
    assert await api.post("queue/purge", queue="default", seen=seen) == {"count": 1}
    assert [job.id for job in await app.queue().ajobs("pending")] == [newer.id]

    seen = await api.get("queue/backlog", queue="default")
    # The count of waiting jobs ends where it was.
    await newer.arevoke()
    await app.areplay_dead_letters()
    assert "have been replayed" in (await api.post("queue/purge", 409, queue="default", seen=seen))["message"]


async def test_without_a_store_a_queue_that_has_grown_is_not_purged(url, make_app, rabbit_server, api_of):
    app = make_app(rabbit_server.url)
    api = api_of(app)
    await app.asend("ping")
    seen = await api.get("queue/backlog", queue="default")
    await app.asend("ping")
    assert "from 1 to 2" in (await api.post("queue/purge", 409, queue="default", seen=seen))["message"]
    seen = await api.get("queue/backlog", queue="default")
    assert await api.post("queue/purge", queue="default", seen=seen) == {"count": 2}


async def test_enqueue_knows_the_tasks_of_include(url, make_app, api_of, tmp_path, monkeypatch):
    app = make_app(url, include=["included_tasks"])
    api = api_of(app)
    assert (await api.get("meta"))["tasks"] == []
    assert "could not be imported" in (await api.post("enqueue", 500, task="mail"))["message"]

    source = "from the_app import app\n@app.task(name='mail', queue='emails')\ndef mail(to: str): ...\n"
    (tmp_path / "included_tasks.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "the_app", type("Module", (), {"app": app}))
    try:
        await api.post("enqueue", 400, task="mail", data={"too": "a"})
        assert (await api.post("enqueue", task="mail", data={"to": "a"}))["queue"] == "emails"
    finally:
        sys.modules.pop("included_tasks", None)
