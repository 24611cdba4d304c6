"""Node's workers and ours on one queue."""

import asyncio
import json
import sys
import time

import pytest

from bullwork import InvalidOption
from bullwork.brokers.contracts import Subscriber
from tests.interop.node import Node
from tests.support.processes import ROOT, Process, run_cli
from tests.support.waiting import auntil

DOOMED_WORKER = """
import asyncio, sys
from bullwork import App

app = App(sys.argv[1], namespace=sys.argv[2], visibility_timeout=0.5)

@app.task(name="work", raw=True)
async def work(data):
    print("working", flush=True)
    await asyncio.sleep(600)

asyncio.run(app.worker().run())
"""
EAGER_STALL_CHECKS = {"stalledInterval": 50, "lockDuration": 10_000}


async def test_each_job_runs_once_and_both_sides_get_work(node, app, start_worker, starts):
    await node.work(8)
    await start_worker(app, concurrency=8)
    data = {"sleep": 0.005}
    by_node, by_python = await asyncio.gather(
        node("return (await q.addBulk(Array(500).fill({name: 'work', data}))).map((job) => job.id)", data=data),
        app.asend_many("work", [data] * 500),
    )
    await node.until_idle()
    in_node = await node.starts()
    assert sorted(start["id"] for start in in_node + starts) == sorted(by_node + [job.id for job in by_python])
    assert min(len(in_node), len(starts)) >= 50
    assert (await node.counts())["completed"] == (await app.queue().acounts())["success"] == 1000


@pytest.mark.parametrize("pauses", ["node", "python"])
async def test_a_pause_from_either_side_stops_both(node, app, start_worker, starts, pauses):
    await node.work()
    await start_worker(app)
    await (node("await q.pause()") if pauses == "node" else app.queue().apause())
    assert await node("return q.isPaused()")
    assert (await app.queue().astatus()).paused
    await app.asend("work")
    await app.asend("work", priority=1, countdown=0.1)
    await node.add({})
    await node.add({}, delay=100)

    async def all_promoted():
        return (await node.counts())["paused"] == 4

    await auntil(all_promoted)
    assert await node.starts() == starts == []
    await (app.queue().aresume() if pauses == "node" else node("await q.resume()"))
    await node.until_idle()
    assert (await node.counts())["completed"] == 4
    assert not await node("return q.isPaused()")


async def test_node_recovers_the_job_of_a_killed_python_worker(node, app, redis_server, namespace):
    job = await app.asend("work", {"value": "by node"})
    with Process(sys.executable, "-c", DOOMED_WORKER, redis_server.url, namespace, cwd=ROOT) as python:
        python.wait_for_output("working")
    await node.begin(redis_server, namespace, settings=EAGER_STALL_CHECKS)
    await node.work()
    assert await job.aget(30) == "by node"
    assert (await job.ainfo()).redeliveries == 1


async def test_python_recovers_the_job_of_a_killed_node_worker(
    node, app, start_worker, redis_server, redis, base, namespace
):
    id = await node.add({"value": "by python"})
    with Node(node.version) as doomed:
        await doomed.begin(redis_server, namespace, settings={"lockDuration": 500})
        await doomed("q.process('*', () => new Promise(() => {}))")
        await auntil(lambda: redis.exists(f"{base}{id}:lock"))
    await start_worker(app, visibility_timeout=0.6)
    assert await node("return (await q.getJob(id)).finished()", id=id) == "by python"
    assert (await app.job(id).ainfo()).redeliveries == 1


async def test_neither_side_takes_the_others_long_job(node, app, start_worker, starts, redis_server, namespace):
    await app.asend("work", {"sleep": 2})
    await start_worker(app, visibility_timeout=1.5)
    await auntil(lambda: starts)
    await node.begin(redis_server, namespace, settings=EAGER_STALL_CHECKS)
    await node.work()
    await node.add({"sleep": 2})
    await node.until_idle()
    assert (len(starts), len(await node.starts())) == (1, 1)


async def test_a_shared_limiter_has_one_budget(node, app, start_worker, starts, redis, base, redis_server, namespace):
    limiter = {"max": 5, "duration": 200}
    await node.begin(redis_server, namespace, limiter=limiter)
    await node.work()
    await start_worker(app, bull_limiter=limiter)
    began = time.time() * 1000
    jobs = await app.asend_many("work", [{"sleep": 0.06}] * 30)
    await node.until_idle()
    in_node = await node.starts()
    both = sorted(in_node + starts, key=lambda start: start["at"])
    assert sorted(start["id"] for start in both) == sorted(job.id for job in jobs)
    assert in_node
    assert starts
    assert all(start["at"] - began >= index // 5 * 199 for index, start in enumerate(both))
    assert not redis.exists(base + "limiter:limited", base + "limiter:index")


async def test_each_side_sees_what_the_other_spent(node, worker, app, start_worker, redis_server, namespace):
    limiter = {"max": 3, "duration": 3_600_000}

    async def run_two(side):
        ids = [await node.add({}), await node.add({})]
        if side == "python":
            python = await start_worker(app, bull_limiter=limiter)
        else:
            await node("globalThis.limited = open('default', {...options, limiter}); limited.process('*', work)",
                       options=node.options, limiter=limiter)  # fmt: skip
        states = [(await node.until_state(id, "completed", "delayed"))["state"] for id in ids]
        await (python.stop() if side == "python" else node("await limited.close(true)"))
        return states

    assert await run_two(worker.name) == ["completed", "completed"]
    assert await run_two("node" if worker.name == "python" else "python") == ["completed", "delayed"]


async def test_limiter_groups_have_a_budget_each(node4, app, start_worker, redis, base, redis_server, namespace):
    limiter = {"max": 1, "duration": 3_600_000, "groupKey": "user"}
    await node4.begin(redis_server, namespace, limiter=limiter)
    ids = [await node4.add({"user": user}) for user in ("ann", "ann", "bob")]
    await start_worker(app, bull_limiter=limiter)
    states = [(await node4.until_state(id, "completed", "delayed"))["state"] for id in ids]
    assert states == ["completed", "delayed", "completed"]
    assert redis.smembers(base + "limiter:ann:limited") == {ids[1]}
    await app.job(ids[1]).arevoke()
    assert not redis.exists(base + "limiter:ann:limited", base + "limiter:index")


@pytest.mark.parametrize(
    "limiter", [{"max": 5}, {"max": 0, "duration": 1}, {"max": 1, "duration": 1, "bounceBack": True}, "5/s"]
)
async def test_a_bad_limiter_is_refused(app, limiter):
    with pytest.raises(InvalidOption, match="bull_limiter"):
        await app.worker(bull_limiter=limiter).run()


async def test_status_finds_queues_that_only_node_has_touched(node, redis_server, namespace):
    await node("await open('video:hd', options).add({})", options=node.options)
    result = run_cli("status", "--discover", "--url", redis_server.url, "--namespace", namespace, "--json")
    assert result.returncode == 0, result.stderr
    [queue] = json.loads(result.stdout)["queues"]
    assert (queue["name"], queue["counts"]["pending"]) == ("video:hd", 1)


@pytest.mark.parametrize(("prefix", "name"), [("{%s}", "mail"), ("%s", "{mail}")])
async def test_queues_with_braces_on_a_cluster(node, redis_cluster, make_app, start_worker, namespace, prefix, name):
    app = make_app(redis_cluster.url, namespace=prefix % namespace, default_queue=name)

    @app.task(name="double")
    async def double(x: int) -> int:
        return 2 * x

    await node(
        """
        const { Cluster } = require('ioredis');
        const createClient = () => {
          const client = new Cluster([{ host: '127.0.0.1', port }], { enableReadyCheck: false });
          onReset(async () => { await sleep(50); client.disconnect(); });
          return client;
        };
        begin(name, { prefix, createClient });
        """,
        port=redis_cluster.port,
        prefix=prefix % namespace,
        name=name,
    )
    id = await node.add({"x": 4}, "double")
    assert [queue.name for queue in await app.aqueues()] == ["mail"]
    python = await start_worker(app)
    assert await node("return (await q.getJob(id)).finished()", id=id) == 8
    await python.stop()
    await node.work()
    assert await (await app.asend("work", {"value": 1})).aget(20) == 1


async def test_node_hears_our_adds_pauses_and_recoveries(node, app):
    await node("await listen(['waiting', 'paused', 'resumed', 'stalled'], (event) => seen.push(event))")
    broker = app.backend.broker
    await app.asend("work")
    await app.queue().apause()
    await app.queue().aresume()
    consumer = broker.consumer(Subscriber(("default",), "dead", 60))
    await consumer.exchange([], 1)
    await consumer.close()
    await broker.reset_leases(["default"], "dead", 0)
    await auntil(lambda: node("return seen.length === 5"))
    assert await node.starts() == ["waiting", "paused", "resumed", "stalled", "waiting"]
