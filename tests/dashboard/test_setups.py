"""Every set-up, damaged jobs, a broker that is down, and a broker without a store."""

import json

from bullwork.dashboard import endpoints
from tests.dashboard.support import declare_tasks
from tests.support.proxy import FaultProxy


async def test_a_garbled_job_spoils_no_listing(make_app, redis_server, namespace, api_of):
    app = make_app(redis_server.url)
    good, api = await app.asend("fine"), api_of(app)
    datas = [b"\xff{", b"9" * 5000, b'{"pin": ' + b"9" * 5000 + b"}", b'"\\ud800"', b"[" * 500 + b"]" * 500, b"1e999"]
    with redis_server.client() as client:
        for number, data in enumerate(datas):
            fields = {"name": b"bad\xff", "data": data, "progress": data, "returnvalue": data, "timestamp": 1000}
            for id, state in ((b"p\xff%d" % number, "wait"), (b"s%d" % number, "completed")):
                client.hset(f"{namespace}:default:".encode() + id, mapping=fields)
                key = f"{namespace}:default:{state}"
                client.lpush(key, id) if state == "wait" else client.zadd(key, {id: 1000})
    pending = (await api.get("jobs", queue="default", state="pending"))["jobs"]
    assert (len(pending), pending[0]["id"]) == (1 + len(datas), good.id)
    for number in range(len(datas)):
        assert (await api.get("job", id=f"s{number}"))["state"] == "success"


async def test_a_silent_broker(make_app, redis_server, api_of, monkeypatch):
    with FaultProxy(redis_server.port) as proxy:
        api = api_of(make_app(f"redis://default:hunter22@127.0.0.1:{proxy.port}"))
        proxy.swallow()
        monkeypatch.setattr(endpoints, "READ_TIMEOUT", 0.2)
        reply = await api.get("queues", 503)
        assert reply["error"] == "broker_unavailable"
        assert "hunter22" not in json.dumps([reply, await api.get("meta")])


async def test_rabbitmq_without_a_store(make_app, rabbit_server, api_of):
    app = make_app(rabbit_server.url)
    tasks, api = declare_tasks(app), api_of(app)
    await tasks.fail.adelay("no")
    await app.worker(burst=True).run()
    await api.post("enqueue", task="add", data={"x": 1, "y": 2})
    assert (await api.get("meta"))["has_store"] is False
    [queue] = (await api.get("queues"))["queues"]
    assert (queue["counts"]["pending"], queue["dead_letters"]) == (1, 1)
    [group] = (await api.get("dead", queue="default"))["groups"]
    assert await api.post("dead/replay", queue="default", seen=group["seen"]) == {"count": 1}
    assert (await api.get("workers", jobs="true"))["jobs"] is None
    for path, params in [("jobs", {"queue": "default", "state": "pending"}), ("stats", {}), ("job", {"id": "1"})]:
        assert (await api.get(path, 501, **params))["error"] == "unsupported"


async def test_awkward_names_on_every_set_up(make_app, setup, api_of):
    app, queue, id = make_app(**setup), "eu/mail #1 100% é+ü?", "a/b #1 %2F 日本+&=?"
    tasks, api = declare_tasks(app), api_of(app)
    await tasks.fail.using(queue=queue, id=id).adelay("no")
    await app.worker(burst=True, queues=[queue]).run()
    late = await api.post("enqueue", task="add", data={"x": 1, "y": 2}, queue=queue, countdown=600)

    [status] = [each for each in (await api.get("queues"))["queues"] if each["name"] == queue]
    assert status["dead_letters"] == 1
    job = await api.get("job", id=id)
    assert (job["queue"], job["error"]["message"], job["logs"]) == (queue, "no", ["about to say no"])
    assert [group["newest_ids"] for group in (await api.get("dead", queue=queue))["groups"]] == [[id]]
    assert [task["failure"] for task in (await api.get("stats", queue=queue))["tasks"]] == [1]
    assert [job["id"] for job in (await api.get("jobs", queue=queue, state="failure"))["jobs"]] == [id]
    for path in ("workers", "schedules", "workflows"):
        assert (await api.get(path))[path] == []
    await api.post("dead/delete", 400, queue=queue, seen=["nonsense"])

    await api.post("job/run-now", **late)
    await api.post("job/revoke", **late)
    await api.post("queue/pause", queue=queue)
    assert await api.post("job/retry", id=id) == {"id": id, "queue": queue}
    assert (await api.get("job", id=id))["state"] == "pending"
    await api.post("queue/resume", queue=queue)
    assert await api.post("queue/purge", queue=queue) == {"count": 1}
