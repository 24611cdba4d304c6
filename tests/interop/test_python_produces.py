"""Python adds the jobs, and only Node works."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from bullwork import Backoff, InvalidOption, JobFailed, JobNotFound
from bullwork.brokers.contracts import Subscriber
from tests.interop.test_node_produces import MESSAGE, VALUES
from tests.support.waiting import auntil


@pytest.fixture
def app(make_app, redis_server):
    return make_app(redis_server.url)


async def test_get_returns_nodes_value_or_raises_its_failure_at_once(node, app):
    await node.work(len(VALUES) + 1)
    began = time.monotonic()
    jobs = await app.asend_many("work", [{"value": value, "sleep": 0.2} for value in VALUES])
    failing = await app.asend("work", {"failures": 1, "message": MESSAGE, "sleep": 0.2})
    assert await asyncio.gather(*(job.aget(20) for job in jobs)) == VALUES
    with pytest.raises(JobFailed) as raised:
        await failing.aget(20)
    assert time.monotonic() - began < 4.5, "it was settled by the 5 s look at the store"
    assert (raised.value.type, raised.value.message) == ("Error", MESSAGE)
    assert "driver.js" in raised.value.traceback
    assert [(dead.id, dead.reason, dead.retries) for dead in await app.adead_letters()] == [(failing.id, "error", 0)]


async def test_what_node_reads_of_data(node, app):
    await node("q.process('*', async (job) => JSON.stringify(job.data))")
    for data, read in [
        ("text", '"text"'), ([], "[]"), ({"a": [None, 1.5]}, '{"a":[null,1.5]}'), (7, "7"),
        (0, "0"), (None, "null"), (False, "false"), ("", '""'),
        # JavaScript has no exact integers beyond this, as docs/bull.md warns.
        (2**53 + 1, str(2**53)),
    ]:  # fmt: skip
        assert await (await app.asend("any", data)).aget(20) == read


async def test_progress_logs_and_odd_values_from_node(node, app):
    await node(
        "q.process('*', async (job) => { await job.progress(40); await job.log('é'); return '😀😀'.slice(0, 3) })"
    )
    job = await app.asend("any")
    assert await job.aget(20) == "😀\ufffd"
    assert ((await job.ainfo()).progress, await job.alogs()) == (40, ["é"])


async def test_priority_lifo_and_ids_set_the_order(node, app):
    for id, options in {
        "plain-1": {}, "p3": {"priority": 3}, "plain-2": {}, "lifo": {"lifo": True}, "p1-a": {"priority": 1},
    }.items():  # fmt: skip
        await app.asend("work", id=id, **options)
    await node.add({}, jobId="p2", priority=2)
    await app.asend("work", id="p1-b", priority=1)
    await node.add({"value": "a duplicate"}, jobId="lifo")
    numbered = [(await app.asend("work", numbered=True)).id, await node.add({})]
    await node.work()
    await node.until_idle()
    expected = ["p1-a", "p1-b", "p2", "p3", "lifo", "plain-1", "plain-2", *numbered]
    assert [start["id"] for start in await node.starts()] == expected
    assert int(numbered[0]) < int(numbered[1])


async def test_a_sleeping_node_worker_runs_a_delayed_job_on_time(node, app):
    await node.work()
    await (await app.asend("work")).aget(20)
    added = time.time() * 1000
    await (await app.asend("work", countdown=0.3)).aget(20)
    assert 299 <= (await node.starts())[-1]["at"] - added < 3000


async def test_retries_backoff_and_time_limit(node, app, redis, base):
    await node.work(3)
    recovers = await app.asend("work", {"failures": 2, "value": 1}, retries=2, backoff=Backoff.fixed(0.05))
    times_out = await app.asend("work", {"sleep": 60}, time_limit=0.05, retries=1, backoff=Backoff.none())
    waits = await app.asend("work", {"failures": 9}, retries=5, backoff=Backoff.exponential(3600))
    assert await recovers.aget(20) == 1
    assert [attempt.message for attempt in (await recovers.ainfo()).attempts] == ["failure 1", "failure 2"]
    with pytest.raises(JobFailed, match="timed out after 50 milliseconds"):
        await times_out.aget(20)
    info = await times_out.ainfo()
    assert (info.reason, info.retries) == ("retries_exhausted", 1)
    score = await auntil(lambda: redis.zscore(base + "delayed", waits.id))
    assert score / 4096 / 1000 == pytest.approx(time.time() + 3600, abs=30)


@pytest.mark.parametrize("finished_first", [False, True])
async def test_get_on_a_job_that_is_removed_as_it_finishes(node, app, finished_first):
    await node.work(2)
    removal, sleep = {"removeOnComplete": True, "removeOnFail": True}, 0 if finished_first else 0.2
    good = await app.asend("work", {"value": [1], "sleep": sleep}, bull=removal)
    bad = await app.asend("work", {"failures": 1, "sleep": sleep}, bull=removal)
    if finished_first:
        await node.until_idle()
    value, error = await asyncio.gather(good.aget(20), bad.aget(20), return_exceptions=True)
    assert (value, type(error), error.message) == ([1], JobFailed, "failure 1")
    with pytest.raises(JobNotFound):
        await good.ainfo()


async def test_another_process_that_is_waiting_hears_a_removed_jobs_value(node, app, redis, base):
    id = await node.add({"value": 5}, removeOnComplete=True)
    waiting = asyncio.create_task(app.job(id, "default").aget(20))
    await auntil(lambda: redis.pubsub_numsub(base + "completed")[0][1])
    await node.work()
    assert await waiting == 5


async def test_removal_counts_and_stack_trace_limit(node, app):
    await node.work()
    await app.asend_many("work", [{}] * 4, bull={"removeOnComplete": 2})
    failing = await app.asend("work", {"failures": 9}, retries=3, bull={"stackTraceLimit": 2})
    assert (await node.until_state(failing.id, "failed"))["traces"] == 2
    assert (await node.counts())["completed"] == 2


async def test_debounce_and_dedupe_keys_are_shared_with_node(node4, app):
    first = await app.asend("work", bull={"debounce": {"id": "a"}})
    assert await node4.add({}, debounce={"id": "a"}) == first.id
    second = await node4.add({}, debounce={"id": "b"})
    assert (await app.asend("work", dedupe_key="b")).id == second
    await node4.work()
    await node4.until_idle()
    assert (await app.asend("work", dedupe_key="a")).id != first.id


async def test_no_option_of_ours_breaks_node(node, app):
    await node("await listen(['waiting', 'active', 'completed', 'failed'], () => {})")
    year = timedelta(days=365)
    every_option = [
        {}, {"retries": 0}, {"retries": 1, "backoff": Backoff.exponential(0.001, cap=1, jitter=False)},
        {"retries": 1, "backoff": Backoff.none()}, {"backoff": Backoff.fixed(0.0001)}, {"time_limit": year},
        {"priority": 2**21, "lifo": True}, {"countdown": 0.0001}, {"expires": year}, {"headers": {"id": "é"}},
        {"dedupe_key": "k", "dedupe_window": 0.001}, {"id": "ünï: {côde} '1'"},
        {"bull": {"removeOnComplete": False, "removeOnFail": {}}},
        {"bull": {"removeOnComplete": {"age": 2**31, "count": 2**31}, "removeOnFail": 2**31}},
    ]  # fmt: skip
    far = await app.asend("work", eta=datetime.now(UTC) + 90 * year)
    await node.work(4)

    async def run(options):
        assert await (await app.asend("work", {"value": 1, "sleep": 0.01}, **options)).aget(20) == 1, options
        again = {key: "again " + value if key in ("id", "dedupe_key") else value for key, value in options.items()}
        with pytest.raises(JobFailed, match="failure"):
            await (await app.asend("work", {"failures": 9}, **again)).aget(20)

    await asyncio.gather(*map(run, every_option))
    states = ["completed", "failed", "delayed", "waiting", "active"]
    listed = await node("return (await q.getJobs(states)).map((job) => job.toJSON().id)", states=states)
    assert len(set(listed)) == 2 * len(every_option) + 1
    assert (await node.report(far.id))["state"] == "delayed"


@pytest.mark.parametrize(
    ("bull", "named"),
    [
        ({"removeOnComplete": None}, "removeOnComplete"), ({"removeOnFail": 10**30}, "removeOnFail"),
        ({"removeOnFail": {"count": None}}, "count"), ({"removeoncomplete": True}, "Did you mean"),
        ({"attempts": 3}, "retries="), ({"debounce": {"ttl": 5}}, "id"), ({"repeat": {}}, "every"),
        ({"repeat": {"every": 5, "cron": "* * * * *"}}, "either"), ({"repeat": {"cron": "61 * * * *"}}, "minute"),
        ({"repeat": {"cron": "* * * * *", "tz": "Mars/Base"}}, "time zone"),
        ({"repeat": {"every": 5, "endDate": 1}}, "never run"),
        ({"repeat": {"every": 5, "endDate": datetime.fromisoformat("2100-01-01")}}, "timezone"),
    ],
)  # fmt: skip
async def test_options_that_would_break_node_are_refused(app, redis, base, bull, named):
    with pytest.raises(InvalidOption, match=named):
        await app.asend("work", bull=bull)
    assert redis.keys(base + "*") == []


async def test_producers_expire_our_results_but_not_nodes_or_dead_letters(node, make_app, redis_server):
    app = make_app(redis_server.url, result_ttl=0.2)
    ours, dead = await app.asend("work"), await app.asend("work", {"failures": 1})
    nodes = await node.add({})
    await node.work()
    await node.until_idle()

    async def expired():
        await app.asend("work")
        return await node.report(ours.id) is None

    await auntil(expired)
    assert [(await node.report(id))["state"] for id in (nodes, dead.id)] == ["completed", "failed"]


async def test_producers_keep_results_as_long_as_any_python_worker_does(node4, make_app, redis_server):
    worker = make_app(redis_server.url).backend
    worker.broker.consumer(Subscriber(("default",), "worker", 60))
    await worker.jobs.sweep("default", 3600)
    await node4.work()
    job = await make_app(redis_server.url).asend("work")
    await job.aget(20)
    finished = time.monotonic()
    await auntil(lambda: time.monotonic() > finished + 0.05)
    await make_app(redis_server.url, result_ttl=0.01).asend("work")
    assert (await job.ainfo()).state == "success"
