"""Bull 0.x and 1.x, their Go port bullion, and BullMQ."""

import json
import time

import pytest

from bullwork import IncompatibleStore, JobFailed
from tests.support.waiting import auntil, until


@pytest.fixture
def add_as_bullion(redis, base):
    def add(data, *, end="LPUSH", due=None, **fields):
        id = redis.incr(base + "id")
        stored = {"data": json.dumps(data), "opts": "{}", "progress": 0, "timestamp": int(time.time() * 1000)}
        redis.hset(f"{base}{id}", mapping=stored | {"delay": "undefined", "attemptsMade": 0} | fields)
        if due:
            redis.zadd(base + "delayed", {id: due * 0x1000 + (id & 0xFFF)})
            redis.publish(base + "delayed", due)
        else:
            redis.execute_command(end, base + "wait", id)
        return str(id)

    return add


async def test_jobs_from_bull_1(node_of, app, start_worker, starts, redis_server, namespace):
    node = node_of("1.1.3")
    ids = await node(
        """
        const old = Queue('default', port, '127.0.0.1', { keyPrefix: prefix });
        onReset(() => old.close());
        const ids = [];
        for (const [data, opts] of jobs) ids.push(String((await old.add(data, opts)).jobId));
        return ids;
        """,
        port=redis_server.port,
        prefix=namespace,
        jobs=[
            [{"value": 0}, {}],
            [{"value": 1}, {"lifo": True}],
            [{"value": 2}, {"delay": 200}],
            [{"value": 3, "failures": 2}, {"attempts": 3, "backoff": 20}],
        ],
    )
    assert await node("return reset()") == []
    await start_worker(app)
    assert [await app.job(id, "default").aget(20) for id in ids] == [0, 1, 2, 3]
    assert [start["id"] for start in starts if start["id"] in ids[:2]] == [ids[1], ids[0]]
    assert len(starts) == 6


async def test_jobs_from_bullion_at_either_end_and_delayed(app, start_worker, starts, add_as_bullion):
    back, front = add_as_bullion({}), add_as_bullion({}, end="RPUSH")
    await start_worker(app)
    await app.job(back, "default").aget(20)
    due = int(time.time() * 1000) + 200
    delayed = add_as_bullion({"value": 1}, due=due)
    assert await app.job(delayed, "default").aget(20) == 1
    assert [start["id"] for start in starts] == [front, back, delayed]
    assert 0 <= starts[-1]["at"] - due < 4000


@pytest.mark.parametrize(("backoff", "hours"), [("none", []), ("fixed", [1, 1]), ("exponential", [1, 3])])
async def test_attempts_and_backoff_in_fields_of_their_own(
    app, start_worker, starts, add_as_bullion, redis, base, backoff, hours
):
    id = add_as_bullion({"failures": 9}, attempts=3, backoff=backoff, backoffDelay=3_600_000)
    await start_worker(app)
    for wait in hours:
        score = await auntil(lambda: redis.zscore(base + "delayed", id))
        assert score / 0x1000 / 1000 == pytest.approx(time.time() + 3600 * wait, abs=30)
        await app.job(id, "default").arun_now()
    with pytest.raises(JobFailed, match="failure 3"):
        await app.job(id, "default").aget(20)
    assert len(starts) == 3


def test_our_adds_wake_old_listeners(app, redis, base):
    with redis.pubsub() as listener:
        listener.subscribe(base + "jobs", base + "delayed")
        for _ in range(2):
            assert until(listener.get_message)["type"] == "subscribe"
        ready, later = app.send("work"), app.send("work", countdown=60)
        heard = [until(listener.get_message) for _ in range(2)]
    due = int(redis.zscore(base + "delayed", later.id)) // 0x1000
    assert [(each["channel"], each["data"]) for each in heard] == [
        (base + "jobs", ready.id),
        (base + "delayed", str(due)),
    ]


@pytest.mark.parametrize("existing", [["completed", "failed"], ["completed"], ["failed"]])
async def test_plain_sets_stay_sets(app, start_worker, add_as_bullion, redis, base, existing):
    for name in existing:
        redis.sadd(base + name, f"old-{name}")
        redis.hset(f"{base}old-{name}", mapping={"data": "{}", "returnvalue": "undefined"})
    good, bad = add_as_bullion({"value": 1}), add_as_bullion({"failures": 1})
    ours = await app.asend("work", bull={"removeOnComplete": {"age": 60, "count": 5}})
    revoked = await app.asend("work")
    await revoked.arevoke()
    python = await start_worker(app)
    await ours.aget(20)
    await python.stop()
    assert redis.smembers(base + "completed") - {"old-completed"} == {good, ours.id}
    assert redis.smembers(base + "failed") - {"old-failed"} == {bad, revoked.id}
    assert await app.job(good).aget(0) == 1
    assert {good, ours.id} <= {job.id for job in await app.queue().ajobs("success")}
    assert await app.areplay_dead_letters(bad) == 1
    # Without the promise of a day, as if Node had ended them.
    redis.delete(base + "bw:promises", base + "bw:ttl")
    await app.backend.jobs.sweep("default", 0)
    assert redis.smembers(base + "completed") - {"old-completed"} == {good}
    assert (await app.queue().acounts())["revoked"] == 0


async def test_a_queue_of_bullmqs_is_refused_and_left_alone(node4, app, redis, base, redis_server, namespace):
    await node4(
        """
        const queue = new (require('bullmq').Queue)('default', { prefix, connection: { host: '127.0.0.1', port } });
        await queue.add('work', {});
        await queue.close();
        """,
        prefix=namespace,
        port=redis_server.port,
    )
    before = {key: redis.execute_command("DUMP", key, NEVER_DECODE=True) for key in redis.keys(base + "*")}
    for use in (app.worker().run, lambda: app.asend("work"), app.queue().apause, app.queue().apurge):
        with pytest.raises(IncompatibleStore, match="BullMQ"):
            await use()
    assert await app.aqueues() == []
    assert {key: redis.execute_command("DUMP", key, NEVER_DECODE=True) for key in redis.keys(base + "*")} == before
