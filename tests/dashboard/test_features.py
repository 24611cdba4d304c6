"""Workflows, schedules, durable jobs and keys in the API: what is masked, and what a stale request gets."""

import json
from dataclasses import dataclass

import pytest

from bullwork import Signal, chain, current, group
from bullwork.dashboard.masking import MASK

SECRET = "hunter2-hunter2"


@dataclass
class Verdict:
    ok: bool


verdict = Signal("dashboard verdict", Verdict)


@pytest.fixture
def app(make_app, tmp_path):
    return make_app(f"sqlite:///{tmp_path}/jobs.db")


async def test_a_workflow_action_is_for_what_was_shown(app, tasks, drain, api):
    flow = await group(tasks.fail.s("a"), tasks.fail.s("b"), tasks.fail.using(queue="late").s("c")).adelay()
    await drain()
    seen = (await api.get("workflow", id=flow.id))["retry"]
    await drain(queues=["late"])
    assert (await api.post("workflow/retry", id=flow.id, **seen))["count"] == 2
    assert [job.queue for job in await app.adead_letters()] == ["late"]
    await api.post("workflow/retry", 409, id=flow.id, **seen)
    await drain()
    await api.post("workflow/retry", 409, id=flow.id, **seen)
    await api.post("workflow/revoke", 409, id=flow.id, state="started")
    await api.post("workflow/revoke", id=flow.id, state="failure")
    shown = await api.get("workflow", id=flow.id)
    assert (shown["state"], shown["retry"], shown["is_open"]) == ("revoked", None, False)


async def test_each_part_of_a_result_is_masked_by_its_own_job(tasks, drain, api):
    logins = [tasks.login.s("ada", f"{SECRET}-{number}", works=True) for number in range(110)]
    flow = await group(tasks.login.s("ada", SECRET), group(logins), allow_failures=True).adelay()
    single = await chain(tasks.add.s(1, 2), tasks.add.s(3)).adelay()
    await drain()
    reply = await api.get("workflow", id=flow.id)
    failed, members = reply["result"]["value"]
    assert failed == {"task": "login", "state": "failure", "error": "PermissionError"}
    assert members == [*[{"used": MASK}] * 97, "… 13 more"]
    assert reply["result"]["shortened"] and SECRET not in json.dumps(reply)
    assert (await api.get("workflow", id=single.id))["result"] == {"value": 6, "shortened": False}


async def test_a_schedule_action_is_for_what_was_shown(app, tasks, api):
    async def save(x):
        await app.asave_schedule("sum", tasks.add.s(x, 1), cron="0 0 29 2 *")

    async def shown():
        [schedule] = (await api.get("schedules"))["schedules"]
        return {"name": "sum", "version": schedule["version"]}

    await save(1)
    seen = await shown()
    await api.post("schedule/run", **seen, last_id=None)
    await api.post("schedule/run", 409, **seen, last_id=None)
    assert (await app.queue().acounts())["pending"] == 1
    await api.post("schedule/pause", **seen)
    await api.post("schedule/pause", 409, **seen)
    seen = await shown()
    await save(2)
    await api.post("schedule/delete", 409, **seen)
    seen = await shown()
    await api.post("schedule/delete", **seen)
    await api.post("schedule/resume", 409, **seen)


async def test_a_signal_answers_only_the_wait_that_was_shown(app, drain, api):
    @app.task(name="two reviews", durable=True)
    async def reviews() -> list[bool]:
        return [(await current().areceive(verdict)).ok for _ in range(2)]

    job = await reviews.adelay()
    await drain()
    shown = await api.get("job/history", id=job.id)
    assert shown["signal"] == {"name": verdict.name, "type": "Verdict", "fields": ["ok"]}
    wait = {"id": job.id, "name": verdict.name, "total": shown["total"]}
    assert "does not fit" in (await api.post("job/signal", 400, **wait, value={"ok": "yes"}))["message"]
    await api.post("job/signal", 409, **wait | {"name": "other"})
    await api.post("job/signal", **wait, value={"ok": True})
    await drain()
    same, other = [await api.post("job/signal", 409, **wait, value={"ok": ok}) for ok in (True, False)]
    assert same == other
    await drain()
    wait["total"] = (await api.get("job/history", id=job.id))["total"]
    await api.post("job/signal", **wait, value={"ok": False})
    await drain()
    assert await job.aget(0) == [True, False]


async def test_histories_headers_and_keys_are_masked(app, tasks, drain, api):
    @app.step(name="fetch_token")
    async def fetch_token() -> str:
        return "fetched-one"

    @app.step(name="use")
    async def use(text: str) -> str:
        raise ValueError(f"cannot use {text}")

    @app.task(name="sync", durable=True, fair_key="password")
    async def sync(password: str) -> None:
        await current().acall(tasks.login.si("ada", "of-the-child", works=True))
        await use(f"{await fetch_token()}, {password} or {current().headers['X-Api-Key']}")

    job = await sync.using(headers={"X-Api-Key": "in-a-header", "tenant": "acme"}).adelay(SECRET)
    while not (await job.ainfo()).state.is_final:
        await drain()
    long = await sync.adelay(SECRET * 20)
    await tasks.add.using(order_key="acme").adelay(1, 2)
    detail, keys = await api.get("job", id=job.id), await api.get("keys")
    history, last = await api.get("job/history", id=job.id), await api.get("job/history", id=job.id, limit=1)
    assert (detail["headers"], detail["options"]) == ({"X-Api-Key": MASK, "tenant": "acme"}, {"fair_key": MASK})
    assert last["entries"][0]["error"]["message"] == f"cannot use {MASK}, {MASK} or {MASK}"
    assert {(each["kind"], each["key"]) for each in keys["largest"]} == {("fair", MASK), ("order", "acme")}
    text = json.dumps([detail, history, last, keys, await api.get("job", id=long.id)])
    assert not [secret for secret in (SECRET, "fetched-one", "in-a-header", "of-the-child") if secret in text]
