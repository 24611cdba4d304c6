"""Jobs and queues of real Node Bull's."""

import json

import pytest

from tests.interop.node import Node
from tests.support.redis_servers import RedisServer
from tests.support.waiting import auntil


@pytest.fixture(scope="module")
def node_process():
    with Node("4.16.5") as node:
        yield node


@pytest.fixture(scope="module")
def redis_server():
    """A small store, in which the dashboard's first search finds every queue."""
    with RedisServer() as server:
        yield server


@pytest.fixture
async def node(node_process, redis_server, namespace):
    await node_process.begin(redis_server, namespace, "video")
    yield node_process
    assert await node_process("return reset()") == [], "Bull raised errors"


@pytest.fixture
def app(make_app, redis_server):
    return make_app(redis_server.url)


async def found_queues(api):
    async def queues():
        return (await api.get("queues"))["queues"]

    return {each["name"]: each for each in await auntil(queues)}


async def test_nodes_jobs_are_shown_and_operated(node, api):
    done = await node.add({"value": {"frames": 3}})
    data = {"failures": 9, "password": "hunter22", "message": "hunter22: refused"}
    failed = await node.add(data, attempts=2)
    late = await node.add({"value": 1}, delay=600_000, jobId="a/b #1 100% é")
    await node.work()
    await node.until_state(failed, "failed")
    counts = (await found_queues(api))["video"]["counts"]
    assert (counts["success"], counts["failure"], counts["scheduled"]) == (1, 1, 1)
    assert (await api.get("job", id=done))["value"] == {"frames": 3}
    job = await api.get("job", id=failed)
    assert [attempt["message"] for attempt in job["attempts"]] == ["********: refused"] * 2
    assert "driver.js" in job["error"]["traceback"]
    assert [group["newest_ids"] for group in (await api.get("dead", queue="video"))["groups"]] == [[failed]]
    assert "hunter22" not in json.dumps([job, await api.get("jobs", queue="video", state="failure")])

    await api.post("job/run-now", id=late)
    await node.until_state(late, "completed")
    await node.until_state((await api.post("job/run-again", id=late))["id"], "completed")
    listing = await api.get("dead")
    assert listing["groups"][0]["raised_at"].startswith("driver.js:")
    assert await api.post("dead/replay", seen=listing["seen"]) == {"count": 1}
    await node.until_state(failed, "failed")
    await api.post("dead/delete", 409, seen=listing["seen"])
    await api.post("queue/pause", queue="video")
    assert await node("return q.isPaused()")
    assert (await api.post("job/retry", id=failed))["id"] == failed
    assert (await node.report(failed))["state"] == "paused"


async def test_a_queue_name_that_only_node_allows_spoils_nothing(node, api):
    await node.add({})
    names = [" video ", "a,b", "dead_letter", "tab\there", "x" * 2000]
    await node("for (const name of names) await open(name, options).add({})", names=names, options=node.options)
    assert list(await found_queues(api)) == ["video"]
    assert (await api.get("queues"))["unusable"] == names
    await api.get("workers", jobs="true")
    await api.get("job", 404, id="nothing")
    assert 'queue="video"' in (await api.client.get("/metrics")).text
