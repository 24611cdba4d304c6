"""What the API shows."""

import json
import time

import pytest

from bullwork import chain, chord
from tests.support.waiting import auntil

pytestmark = pytest.mark.parametrize("url", ["sqlite", "redis"], indirect=True)


async def test_it_shows_what_ran_before_it_started(app, tasks, drain, api_of):
    await tasks.add.adelay_many([(1, 2)] * 3)
    await tasks.fail.using(retries=1).adelay("no")
    await drain()
    before = time.time()
    await tasks.add.adelay(1, 1)
    await tasks.add.using(countdown=60).adelay(1, 1)
    api = api_of(app)

    [queue] = (await api.get("queues"))["queues"]
    assert queue["name"] == "default"
    assert {state: count for state, count in queue["counts"].items() if count} == {
        "pending": 1, "scheduled": 1, "success": 3, "failure": 1,
    }  # fmt: skip
    assert queue["dead_letters"] == 1
    assert before - 0.01 <= queue["waiting_since"] <= time.time()
    for window in ("hour", "day"):
        stats = await api.get("stats", window=window)
        assert [sum(point[name] for point in stats["points"]) for name in ("success", "retry", "failure")] == [3, 1, 1]
        assert [(each["task"], each["runs"], each["failure_rate"]) for each in stats["tasks"]] == [
            ("add", 3, 0),
            ("fail", 2, 1),
        ]
    metrics = (await api.client.get("/metrics")).text
    assert "bullwork_broker_up 1" in metrics
    assert 'queue="default"' in metrics


async def test_jobs_come_in_pages_by_state_and_task(tasks, api):
    added = await tasks.add.adelay_many([(number, 0) for number in range(7)])
    other = await tasks.fail.adelay("x")
    seen, cursor = [], ""
    while cursor is not None:
        page = await api.get("jobs", queue="default", state=" Pending ", task="add", limit=3, cursor=cursor)
        assert len(page["jobs"]) <= 3
        seen, cursor = seen + [job["id"] for job in page["jobs"]], page["cursor"]
    assert seen == [job.id for job in added]
    [found] = (await api.get("jobs", queue="default", state="pending", task="fail"))["jobs"]
    assert (found["id"], found["data"]) == (other.id, {"message": "x"})


async def test_a_job_has_its_attempts_logs_and_result(tasks, drain, api):
    failed, done = await tasks.fail.using(retries=2).adelay("boom"), await tasks.echo.adelay({"big": 2**62 + 1})
    await drain(id="w1")
    job = await api.get("job", id=f" {failed.id} ")
    assert (job["state"], job["reason"], job["dead_letter_queue"]) == ("failure", "retries_exhausted", "dead_letter")
    assert [(each["type"], each["message"], each["worker"]) for each in job["attempts"]] == [
        ("ValueError", "boom", "w1")
    ] * 3
    assert "in fail" in job["attempts"][0]["traceback"]
    assert job["logs"] == ["about to say boom"] * 3
    job = await api.get("job", id=done.id)
    assert job["data"] == job["value"] == job["progress"] == {"big": 2**62 + 1}
    assert job["shortened"] == []


async def test_an_id_is_missing_or_in_several_queues(tasks, api):
    assert (await api.get("job", 404, id="nothing"))["error"] == "not_found"
    for queue in ("a", "b"):
        await tasks.add.using(queue=queue, id="x/y?z").adelay(1, 2)
    assert (await api.get("job", 409, id="x/y?z"))["queues"] == ["a", "b"]
    assert (await api.get("job", id="x/y?z", queue="b"))["queue"] == "b"


async def test_large_data_is_shortened(tasks, api):
    job = await tasks.echo.adelay({"text": "x" * 3_000_000, "rows": list(range(100_000)), "last": 1})
    assert len(json.dumps(await api.get("jobs", queue="default", state="pending"))) < 1500
    detail = await api.get("job", id=job.id)
    assert len(json.dumps(detail)) < 100_000
    assert detail["shortened"] == ["data"]
    assert detail["data"]["rows"][:2] == [0, 1]


async def test_workers_come_with_their_running_jobs(app, tasks, api, start_worker):
    await start_worker(app, id="w1", concurrency=2)
    job = await tasks.hang.adelay()

    async def reported():
        reply = await api.get("workers", jobs="true")
        return reply["workers"] and reply["jobs"] and reply["jobs"][0]["progress"] and reply

    reply = await auntil(reported)
    [worker], [running] = reply["workers"], reply["jobs"]
    assert (worker["id"], running["id"], running["holder"]) == ("w1", job.id, worker["holder"])
    assert (await api.get("job", id=job.id))["worker"] == "w1"
    await job.arevoke()


async def test_schedules_and_workflows(app, tasks, drain, api):
    await tasks.add.using(queue="other").adelay(0, 0)
    flow = await chord([tasks.add.s(1, 2), tasks.fail.s("no")], tasks.total.s()).adelay()
    await drain()
    [listed] = (await api.get("workflows"))["workflows"]
    assert (listed["id"], listed["state"], listed["error"]) == (flow.id, "failure", {"type": "ValueError"})
    graph = await api.get("workflow", id=flow.id)
    assert [(step["task"], step["state"]) for step in graph["steps"]] == [
        ("add", "success"), ("fail", "failure"), ("total", "revoked"),
    ]  # fmt: skip
    assert (len(graph["joins"]), len(graph["edges"]), graph["cause"]["error"]["message"]) == (1, 3, "no")
    for step in graph["steps"]:
        assert (await api.get("job", id=step["id"]))["workflow"] == flow.id

    waiting = await chain(tasks.add.s(1, 2), tasks.add.s(3)).adelay()
    await api.post("workflow/revoke", id=waiting.id)
    assert (await waiting.ainfo()).state == "revoked"
    await api.post("workflow/revoke", 409, id=waiting.id)

    app.schedule("hourly", tasks.add.s(1, 1), cron="0 * * * *")
    [schedule] = (await api.get("schedules"))["schedules"]
    assert (schedule["name"], schedule["next_run"] % 3600) == ("hourly", 0)


async def test_bad_queries_name_their_cause(api):
    for path, params, cause in [
        ("jobs", {"since": "yesterday"}, "since"),
        ("jobs", {"queue": "q", "state": "sucess"}, "Did you mean 'success'"),
        ("jobs", {"queue": "q", "state": "pending", "limit": "many"}, "limit"),
        ("jobs", {"queue": "q", "state": "pending", "limit": 5000}, "200"),
        ("jobs", {"queue": "q", "state": "pending", "cursor": "?"}, "cursor"),
        ("jobs", {"queue": "q", "state": "pending", "taks": "x"}, "taks"),
        ("stats", {"window": "week"}, "'hour' or 'day'"),
        ("job", {}, "id"),
    ]:
        assert cause in (await api.get(path, 400, **params))["message"]
    await api.get("nothing", 404)
    await api.get("enqueue", 405)
