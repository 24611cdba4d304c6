"""A secret in a step's value or a signal is masked wherever its job repeats it."""

import json

import pytest

from bullwork import Signal, chain, current
from bullwork.brokers.contracts import MAX_BATCH_BYTES
from bullwork.dashboard import job_masks
from bullwork.dashboard.masking import MASK

otp = Signal("dashboard otp", str)
MESSAGE = f"cannot use {MASK}, {MASK} or {MASK}"


@pytest.fixture
def app(make_app, setup):
    return make_app(**setup)


@pytest.fixture
def sync(app):
    @app.step(name="pad")
    async def pad(size: int) -> str:
        return "x" * size

    @app.step(name="fetch_token")
    async def fetch_token() -> str:
        return "hidden-one"

    @app.step(name="log_in")
    async def log_in() -> dict[str, str]:
        return {"user": "ada", "password": "hidden-two"}

    @app.task(name="sync", durable=True)
    async def sync(pads: int = 0, works: bool = False) -> str:
        for _ in range(pads):
            await pad(MAX_BATCH_BYTES // 8)
        text = f"cannot use {await fetch_token()}, {(await log_in())['password']} or {await current().areceive(otp)}"
        current().log(text)
        current().progress(text)
        if not works:
            raise PermissionError(text)
        return text

    return sync


@pytest.mark.parametrize("setup", ["sqlite", "redis", "postgres", "rabbitmq"], indirect=True)
async def test_no_page_or_search_shows_them(app, sync, tasks, drain, api):
    job, flow = await sync.adelay(), await chain(sync.si(works=True)).adelay()
    for each in (job, app.job((await flow.asteps())[0].id)):
        await each.asignal(otp, "hidden-three")
    await drain()
    replies = [
        await api.get("job", id=job.id),
        await api.get("jobs", q="cannot use"),
        await api.get("dead"),
        await api.get("workflow", id=flow.id),
    ]
    detail, found, dead, workflow = replies
    assert detail["error"]["message"] == found["jobs"][0]["error"]["message"] == MESSAGE
    assert dead["groups"][0]["messages"][0]["text"] == workflow["result"]["value"] == MESSAGE
    assert "hidden-" not in json.dumps([*replies, await api.get("jobs")])
    assert await api.get("jobs", q="hidden-t", limit=1) == await api.get("jobs", q="absent", limit=1)
    assert (await api.get("dead", error="hidden-t"))["count"] == 0


@pytest.mark.parametrize("setup", ["sqlite"], indirect=True)
async def test_a_list_leaves_out_what_it_had_no_time_to_mask(sync, drain, api, monkeypatch):
    monkeypatch.setattr(job_masks, "_MOST_WORK", 1)
    for job in await sync.adelay_many([(9,)] * 2):
        await job.asignal(otp, "hidden-three")
    await drain()
    listed = (await api.get("jobs"))["jobs"]
    assert [job["error"]["message"] for job in listed] == [MESSAGE, "(the job's page has the message)"]
    assert [job["progress"] for job in listed] == [MESSAGE, None]
    assert (await api.get("dead"))["groups"][0]["messages"] == [{"text": MESSAGE, "count": 2}]
