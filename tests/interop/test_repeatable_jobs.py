import json
import time
from datetime import UTC, datetime

import pytest

from bullwork import InvalidOption
from tests.support.waiting import auntil

HOUR = 3_600_000


def times(ids):
    return [int(id.rpartition(":")[2]) for id in ids]


async def test_every_repeats_up_to_its_limit_with_nodes_ids(node, worker):
    await worker.start()
    first = await node.add({"value": 1}, repeat={"every": 100, "limit": 4}, jobId="mine", priority=2)
    await auntil(lambda: _completed(node, 4))
    await node.until_idle()
    ids = await worker.order()
    assert len(set(ids)) == len(ids) == 4
    assert {id.rpartition(":")[0] for id in ids} == {first.rpartition(":")[0]}
    assert all(time % 100 == 0 for time in times(ids))
    jobs = await node("return Promise.all(ids.map((id) => q.getJob(id)))", ids=ids)
    assert [
        (job["data"], job["opts"]["priority"], job["opts"]["repeat"]["count"], job["opts"]["jobId"]) for job in jobs
    ] == [({"value": 1}, 2, count, id) for count, id in enumerate(ids, start=1)]
    assert [job["opts"]["prevMillis"] for job in jobs] == times(ids)


async def _completed(node, count):
    return (await node.counts())["completed"] >= count


@pytest.mark.parametrize("producer", ["node", "python"])
async def test_a_mixed_fleet_neither_stops_nor_doubles_a_schedule(node, app, start_worker, starts, producer):
    """The two languages take turns, so each continues from an occurrence that the other added."""
    repeat = {"every": HOUR, "limit": 4}
    if producer == "node":
        await node.add({}, repeat=repeat)
    else:
        await app.asend("work", bull={"repeat": repeat})
    await node.work()
    for turn in range(4):
        python = await start_worker(app) if turn % 2 else None
        await node("await (python ? q.pause(true, true) : q.resume(true))", python=bool(python))
        if python:
            # Node's blocked pop would outlast its local pause.
            await node("await q.close(true); begin('default', options)", options=node.options)
        [due] = await node("return (await q.getDelayed()).map((job) => job.id)")
        await node("await (await q.getJob(id)).promote()", id=due)
        await node.until_state(due, "completed")
        if python:
            await python.stop()
            await node.work()
    ids = [start["id"] for start in sorted(await node.starts() + starts, key=lambda start: start["at"])]
    assert [start["id"] for start in starts] == ids[1::2]
    assert times(ids) == [times(ids)[0] + HOUR * turn for turn in range(4)]
    assert (await node.counts())["delayed"] == 0


CRONS = [
    ("*/15 * * * *", "UTC", "2040-01-01T00:07:00Z"),
    ("10,40 30 9 * * MON-FRI", "Asia/Kolkata", "2040-01-06T00:00:00Z"),
    ("*/20 * * * * *", None, "2040-01-01T00:00:05Z"),
    ("0 8 * * *", None, "2040-01-01T00:00:05Z"),
    ("0 0 13 * 5", "UTC", "2040-03-01T00:00:00Z"),
    ("0 0 */10 * 1", "UTC", "2040-03-01T00:00:00Z"),
    ("0 0 L * ?", "UTC", "2040-01-15T00:00:00Z"),
    ("0 12 * * 7", "Europe/Paris", "2040-03-15T00:00:00Z"),
    ("@weekly", "UTC", "2040-01-04T00:00:00Z"),
    ("30 1 * * *", "America/New_York", "2040-11-03T00:00:00Z"),
    ("0 * * * *", "America/New_York", "2040-11-04T04:30:00Z"),
]


async def test_cron_gives_the_same_occurrences_as_node(node, app, start_worker, redis, base):
    async def chains():
        for cron, tz, start in CRONS:
            await node.add({}, repeat={"cron": cron, "startDate": start, "limit": 4} | ({"tz": tz} if tz else {}))
        ids = []
        for _ in range(4):
            ids += sorted(redis.zrange(base + "delayed", 0, -1))
            await node("for (const job of await q.getDelayed()) await job.promote()")
            await auntil(lambda ids=ids: redis.zcard(base + "completed") == len(ids))
        redis.delete(base + "completed", base + "repeat", *(base + id for id in ids))
        return ids

    python = await start_worker(app)
    ours = await chains()
    await python.stop()
    await node.work()
    assert ours == await chains()
    assert len(ours) == 4 * len(CRONS)


async def test_end_date_ends_a_cron_schedule(node, worker):
    dates = {"startDate": "2040-01-01T00:30:00Z", "endDate": "2040-01-01T02:30:00Z"}
    await node.add({}, repeat={"cron": "0 * * * *", "tz": "UTC", **dates})
    await worker.start()
    for count in (1, 2):
        await node("for (const job of await q.getDelayed()) await job.promote()")
        await auntil(lambda count=count: _completed(node, count))
    assert (await node.counts())["delayed"] == 0


async def test_a_removed_schedule_is_not_continued(node, worker):
    id = await node.add({}, repeat={"every": HOUR})
    await node("await (await q.getJob(id)).promote(); await q.removeRepeatable('work', {every})", id=id, every=HOUR)
    await worker.start()
    await node.until_state(id, "completed")
    assert (await node.counts())["delayed"] == 0


async def test_a_retry_does_not_fork_the_chain(node4, app, start_worker, redis, base):
    await start_worker(app)
    await node4.add({"failures": 1}, repeat={"every": 50, "limit": 2}, attempts=2, backoff=300, removeOnFail=True)
    await auntil(lambda: _completed(node4, 2))
    await node4.until_idle()
    assert redis.zcard(base + "completed") == 2


@pytest.mark.parametrize(
    "repeat",
    [
        {"every": 1000 * HOUR},
        {"cron": "5 4 3 * * *", "tz": "Europe/Berlin", "startDate": 2**41, "endDate": datetime(2050, 1, 1, tzinfo=UTC)},
    ],
)
@pytest.mark.parametrize("id", [None, "custom"])
async def test_python_and_node_start_the_same_schedule(node, app, repeat, id):
    job = await app.asend("work", id=id, bull={"repeat": repeat})
    as_json = json.loads(json.dumps(repeat, default=datetime.isoformat))
    assert await node.add({}, repeat=as_json, **({"jobId": id} if id else {})) == job.id
    [schedule] = await node("return q.getRepeatableJobs()")
    assert [schedule["next"]] == times([job.id])
    await node("await q.removeRepeatableByKey(key)", key=schedule["key"])
    assert (await node.counts())["delayed"] == 0


async def test_revoking_the_next_occurrence_ends_a_schedule_until_it_is_started_again(node4, app):
    def start():
        return app.asend("work", bull={"repeat": {"every": 1000 * HOUR}})

    assert await (await start()).arevoke()
    assert await node4("return q.getRepeatableJobs()") == []
    assert (await (await start()).ainfo()).state == "scheduled"
    assert await app.queue().apurge() == 1
    assert await node4("return q.getRepeatableJobs()") == []
    with pytest.raises(InvalidOption, match="startDate"):
        await app.asend("work", countdown=5, bull={"repeat": {"every": 5}})


async def test_results_of_a_schedule_that_python_started_expire(node4, app):
    await node4.work()
    await app.asend("work", bull={"repeat": {"every": 20, "limit": 3}})
    await auntil(lambda: _completed(node4, 3))
    finished = time.monotonic()
    await auntil(lambda: time.monotonic() > finished + 0.01)
    await app.backend.jobs.sweep("default", 0.001)
    assert (await node4.counts())["completed"] == 0


@pytest.mark.parametrize("repeat", [{"every": 1e300}, {"every": -5}, {"cron": "nonsense"}, {"cron": 5}, "daily"])
async def test_an_unreadable_repeat_ends_its_schedule_and_harms_no_job(app, start_worker, redis, base, caplog, repeat):
    id = "repeat:abc:1000"
    redis.hset(base + id, mapping={"name": "work", "data": '{"value":1}', "opts": json.dumps({"repeat": repeat})})
    redis.lpush(base + "wait", id)
    await start_worker(app)
    assert await app.job(id, "default").aget(20) == 1
    assert await (await app.asend("work", {"value": 2})).aget(20) == 2
    assert "its repeat cannot be read" in caplog.text
