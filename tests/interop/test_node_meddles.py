"""Node and Bull Board retry, remove and take jobs behind our back. What we stored beside them must not mislead."""

import asyncio
import json
import urllib.request

import pytest

from bullwork import Backoff
from bullwork.brokers.contracts import Subscriber
from bullwork.model.message import State
from bullwork.model.transitions import Finish
from tests.support.waiting import auntil

BOARD = """
const { createBullBoard } = require('@bull-board/api');
const { BullAdapter } = require('@bull-board/api/bullAdapter');
const { ExpressAdapter } = require('@bull-board/express');
const serverAdapter = new ExpressAdapter();
createBullBoard({ queues: [new BullAdapter(q)], serverAdapter });
const server = require('express')().use(serverAdapter.getRouter()).listen(0, '127.0.0.1');
onReset(() => { server.close(); server.closeAllConnections(); });
await require('events').once(server, 'listening');
return server.address().port;
"""


@pytest.fixture
async def board(node4):
    port = await node4(BOARD)

    def ask(path, method="GET"):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/api/{path}", method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
            return json.loads(response.read() or "null")

    return lambda *request: asyncio.to_thread(ask, *request)


@pytest.fixture
async def consumer(app):
    """A worker's hands, so that a test can stop between a claim and its outcome."""
    consumer = app.backend.broker.consumer(Subscriber(("default",), "holder", 60))
    yield consumer
    await consumer.close()


async def retry(node, id):
    await node("await (await q.getJob(id)).retry()", id=id)


async def test_bull_board_lists_our_jobs_results_and_failures(board, node4, app, start_worker):
    good, bad = await app.asend("work", {"value": {"é": [1]}}), await app.asend("work", {"failures": 1})
    later = await app.asend("work", countdown=3600)
    await start_worker(app)
    await node4.until_state(bad.id, "failed")

    async def listed(status):
        [queue] = (await board(f"queues?activeQueue=default&status={status}"))["queues"]
        [job] = queue["jobs"]
        return job

    completed, failed = await listed("completed"), await listed("failed")
    assert (completed["id"], completed["name"], completed["returnValue"]) == (good.id, "work", {"é": [1]})
    assert (failed["id"], failed["data"], failed["failedReason"]) == (bad.id, {"failures": 1}, "failure 1")
    assert "RuntimeError: failure 1" in failed["stacktrace"][0]
    assert (await listed("delayed"))["id"] == later.id


async def test_a_job_retried_in_bull_board_runs_once_and_is_no_dead_letter(board, app, start_worker, starts):
    job = await app.asend("work", {"failures": 1, "value": "at last"})
    python = await start_worker(app)
    await auntil(app.adead_letters)
    await python.stop()
    await board(f"queues/default/{job.id}/retry", "PUT")
    assert await app.adead_letters() == []
    assert await app.areplay_dead_letters() == 0
    await start_worker(app)
    assert await job.aget(20) == "at last"
    assert [start["id"] for start in starts] == [job.id, job.id]


async def test_a_retry_runs_a_job_that_had_too_many_redeliveries(node, app, start_worker, redis, base):
    job = await app.asend("work", {"value": 1})
    redis.hset(base + job.id, "stalledCounter", 6)
    await start_worker(app)
    assert [dead.reason for dead in await auntil(app.adead_letters)] == ["too_many_redeliveries"]
    await retry(node, job.id)
    assert await job.aget(20) == 1


async def test_a_revoked_job_that_node_retries_and_fails_is_a_dead_letter(node, app):
    job = await app.asend("work", {"failures": 1, "sleep": 0.005})
    await job.arevoke()
    assert (await node.report(job.id))["state"] == "failed"
    await retry(node, job.id)
    await node.work()
    await node.until_state(job.id, "failed")
    info = await job.ainfo()
    assert (info.state, info.reason, str(info.error)) == ("failure", "error", "Error: failure 1")
    await app.backend.jobs.sweep("default", 0)
    assert [dead.id for dead in await app.adead_letters()] == [job.id]
    status = await app.queue().astatus()
    assert (status.counts["failure"], status.counts["revoked"], status.dead_letters) == (1, 0, 1)


async def test_counts_follow_what_node_removes_and_promotes(node, app, start_worker):
    revoked = await app.asend("work")
    await revoked.arevoke()
    await app.asend("work", {"failures": 1})
    await app.asend("work", countdown=7200)
    waiting = await app.asend("work", {"failures": 1}, retries=1, backoff=Backoff.fixed(3600))
    python = await start_worker(app)
    await node.until_state(waiting.id, "delayed")
    await python.stop()
    await node("await (await q.getJob(a)).remove(); await (await q.getJob(b)).promote()", a=revoked.id, b=waiting.id)
    counts = await app.queue().acounts()
    assert {state: count for state, count in counts.items() if count} == {"pending": 1, "scheduled": 1, "failure": 1}


async def test_a_revoke_that_node_did_not_heed_ends_with_that_run(node, app, start_worker):
    job = await app.asend("work", {"value": 1})
    await node("globalThis.taken = await q.getNextJob()")
    assert await job.arevoke()
    await node("await taken.moveToFailed(new Error('no'))")
    await retry(node, job.id)
    await start_worker(app)
    assert await job.aget(20) == 1


@pytest.mark.parametrize("stalls_allowed", [1, 0])
async def test_our_outcome_is_refused_after_nodes_stall_check_took_the_job(
    node, app, consumer, redis, base, redis_server, namespace, stalls_allowed
):
    job = await app.asend("work", {"value": "by node"})
    [message] = (await consumer.exchange([], 1)).deliveries
    redis.delete(f"{base}{job.id}:lock")
    await node.begin(redis_server, namespace, settings={"stalledInterval": 20, "maxStalledCount": stalls_allowed})
    await node.work()
    await node.until_state(job.id, "completed", "failed")
    late = Finish(message, State.SUCCESS, b'"too late"')
    assert (await consumer.renew([message])).lost == [message]
    assert (await consumer.exchange([late], 0)).refused == [late]
    info = await job.ainfo()
    expected = ("success", "by node", None) if stalls_allowed else ("failure", None, "too_many_redeliveries")
    assert (info.state, info.value, info.reason) == expected


async def test_a_job_that_a_late_node_limiter_puts_off_while_we_run_it_does_not_run_again(app, consumer, redis, base):
    job = await app.asend("work")
    [message] = (await consumer.exchange([], 1)).deliveries
    redis.lrem(base + "active", 0, job.id)
    redis.zadd(base + "delayed", {job.id: 1})
    redis.sadd(base + "limiter:limited", job.id)
    redis.hset(base + "limiter:index", job.id, base + "limiter:limited")
    result = await consumer.exchange([Finish(message, State.SUCCESS)], 1)
    assert (result.deliveries, list(result.refused), (await job.ainfo()).state) == ([], [], "success")
    assert not redis.exists(base + "limiter:limited", base + "limiter:index")


async def test_a_dead_letter_of_nodes_is_replayed_with_all_its_attempts(node, app):
    id = await node.add({"failures": 9}, attempts=2)
    await node.work()
    await node.until_state(id, "failed")
    assert await app.areplay_dead_letters(queue="default") == 1
    assert (await node.until_state(id, "failed"))["attemptsMade"] == 2
    assert len(await node.starts()) == 4
