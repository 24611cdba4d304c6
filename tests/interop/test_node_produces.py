"""Node adds the jobs. Tests that take `worker` run with Node's worker and with ours, and expect the same."""

import time

import pytest

from bullwork import Backoff, Failure, current
from tests.support.waiting import auntil

VALUES = ["text", 'quotes " \\ é 😀 \u2028', "", [], {}, [1, [2, {"a": None}]], 0, -1.5, 2**53 - 1, True, False, None]
MESSAGE = 'it said "no" \\ naïve 😀\nsecond line'


async def test_named_and_unnamed_jobs(node, worker):
    named = await node.add({"value": 1})
    unnamed = await node("return (await q.add({value: 2})).id")
    await worker.start()
    for id, name, value in ((named, "work", 1), (unnamed, "__default__", 2)):
        assert await node.until_state(id, "completed") == {
            "state": "completed", "name": name, "data": {"value": value}, "value": value, "attemptsMade": 0,
            "failedReason": None, "traces": 0, "processed": True, "finished": True,
        }  # fmt: skip


async def test_finished_settles_at_once_with_an_equal_value(node, worker):
    await worker.start(len(VALUES) + 1)
    began = time.monotonic()
    results = await node(
        """
        const finished = async (data) => (await q.add('work', {...data, sleep: 0.2})).finished();
        const failure = finished({failures: 1, message}).catch((error) => error.message);
        return Promise.all([...values.map((value) => finished({value})), failure]);
        """,
        values=VALUES,
        message=MESSAGE,
    )
    assert results == [*VALUES, MESSAGE]
    assert time.monotonic() - began < 4.5, "it was settled by Bull's 5 s poll"


async def test_a_job_from_node_gets_its_tasks_error_handler(node, app, start_worker):
    failures = []

    @app.task
    async def cleanup(failure: Failure) -> None:
        failures.append((failure.job_id, failure.data, failure.error.type))

    @app.task(name="divide", on_error=cleanup)
    async def divide(by: int) -> float:
        return 1 / by

    id = await node("return (await q.add('divide', {by: 0}, {removeOnFail: true})).id")
    await start_worker(app)
    assert await auntil(lambda: failures) == [(id, {"by": 0}, "ZeroDivisionError")]


async def test_any_json_arrives_as_data(node, app, start_worker):
    @app.task(name="echo", raw=True)
    async def echo(data):
        return data

    await start_worker(app)
    for value in VALUES:
        id = await node.add(value, "echo")
        # Bull itself stores falsy data as {}.
        expected = value if value or value == [] else {}
        assert await app.job(id, "default").aget(20) == expected
        assert (await node.report(id))["value"] == expected


async def test_half_an_emoji_arrives_as_a_replacement_character(node, app, start_worker):
    await start_worker(app)
    id = await node(r"return (await q.add('work', {value: '😀😀'.slice(0, 3) + '\\ud83d'})).id")
    assert await app.job(id, "default").aget(20) == "😀\ufffd\\ud83d"


async def test_typed_arguments_and_bad_ones(node, app, start_worker):
    @app.task(name="add")
    async def add(x: int, y: int) -> int:
        return x + y

    @app.task(name="nan")
    async def nan():
        return float("nan")

    good, bad = await node.add({"x": 2, "y": 3}, "add"), await node.add({"x": "2"}, "add")
    unstorable = await node.add({}, "nan")
    await start_worker(app)
    assert (await node.until_state(good, "completed"))["value"] == 5
    assert "Invalid arguments for add" in (await node.until_state(bad, "failed"))["failedReason"]
    assert "NaN" in (await node.until_state(unstorable, "failed"))["failedReason"]


async def test_priority_lifo_and_custom_ids_set_the_order(node, worker):
    for id, opts in {
        "plain-1": {}, "plain-2": {}, "lifo": {"lifo": True},
    }.items():  # fmt: skip
        await node.add({}, jobId=id, **opts)
    for id, priority in {"p3": 3, "p1-a": 1, "p2": 2, "p1-b": 1}.items():
        await node.add({}, jobId=id, priority=priority)
    await node.add({"value": "a duplicate"}, jobId="plain-1")
    await worker.start()
    await node.until_idle()
    assert await worker.order() == ["p1-a", "p1-b", "p2", "p3", "lifo", "plain-1", "plain-2"]
    assert (await node.report("plain-1"))["value"] is None
    assert await node("return q.client.zcard(q.toKey('priority'))") == 0


async def test_delay(node, worker):
    await worker.start()
    added = time.time() * 1000
    id = await node.add({}, delay=400.5)
    await node.until_state(id, "completed")
    [start] = await worker.starts()
    assert 399 <= start["at"] - added < 4000
    assert await node("return (await q.getJob(id)).delay", id=id) == 0


async def test_attempts_and_stack_trace_limit(node, worker):
    recovers = await node.add({"failures": 2, "value": "ok"}, attempts=3)
    gives_up = await node.add({"failures": 9}, attempts=4, stackTraceLimit=2)
    one_try = await node.add({"failures": 9, "message": MESSAGE})
    await worker.start()
    await node.until_idle()
    reports = [await node.report(id) for id in (recovers, gives_up, one_try)]
    assert [(each["state"], each["attemptsMade"], each["failedReason"], each["traces"]) for each in reports] == [
        ("completed", 2, "failure 2", 2),
        ("failed", 4, "failure 4", 2),
        ("failed", 1, MESSAGE, 1),
    ]


@pytest.mark.parametrize(
    ("backoff", "hours"),
    [
        (3_600_000, [1, 1, 1]),
        ({"type": "fixed", "delay": 3_600_000}, [1, 1, 1]),
        ({"type": "exponential", "delay": 3_600_000}, [1, 3, 7]),
    ],
)
async def test_backoff_formulas(node, worker, redis, base, backoff, hours):
    id = await node.add({"failures": 9}, attempts=4, backoff=backoff)
    await worker.start()
    waits = []
    for _ in hours:
        score = await auntil(lambda: redis.zscore(base + "delayed", id))
        waits.append((score / 4096 / 1000 - time.time()) / 3600)
        await node("await (await q.getJob(id)).promote()", id=id)
    assert waits == pytest.approx(hours, abs=0.01)
    assert (await node.until_state(id, "failed"))["attemptsMade"] == 4


async def test_a_backoff_that_only_node_knows_is_replaced_by_the_tasks(node, app, start_worker):
    @app.task(name="fails", backoff=Backoff.fixed(3600))
    async def fails():
        raise RuntimeError

    id = await node.add({}, "fails", attempts=2, backoff={"type": "jitter"})
    await start_worker(app)
    await node.until_state(id, "delayed")
    info = await app.job(id, "default").ainfo()
    assert (info.state, info.eta.timestamp()) == ("retry", pytest.approx(time.time() + 3600, abs=30))


async def test_timeout(node, worker):
    id = await node.add({"sleep": 60}, timeout=50, attempts=2)
    await worker.start(2)
    report = await node.until_state(id, "failed")
    assert report["attemptsMade"] == 2
    assert ("timed out after 50" if worker.name == "node" else "time limit of 0.05 s") in report["failedReason"]


RULES = [(True, 0), (False, 4), (0, 0), (2, 2), (-1, 4), ({}, 4), ({"count": 0}, 0), ({"count": 3}, 3)]
RULES += [({"age": 3600}, 4), ({"age": 3600, "count": 1}, 1), ({"age": 60}, 3)]


@pytest.mark.parametrize(("option", "state"), [("removeOnComplete", "completed"), ("removeOnFail", "failed")])
async def test_every_form_of_removal(node, worker, redis, base, option, state):
    data = {"failures": int(state == "failed")}
    await worker.start()
    for number, (rule, kept) in enumerate(RULES):
        if isinstance(rule, dict) and (node.version, worker.name) == ("3.29.3", "node"):
            kept = 4  # Bull 3 does not know the object form.
        ids = [f"job-{number}-{index}" for index in range(4)]
        for id in ids:
            await node.add(data, jobId=id, **{option: rule})
            await auntil(lambda: not redis.exists(base + "wait", base + "active"), interval=0.002)
            # Distinct finish times, and the first two minutes ago.
            redis.zadd(base + state, {id: time.time() * 1000 - (120_000 if id == ids[0] else 5)}, xx=True)
        assert redis.zrange(base + state, 0, -1) == ids[4 - kept :], rule
        assert [id for id in ids if redis.exists(base + id)] == ids[4 - kept :], rule
        redis.delete(base + state)


async def test_debounce_is_released_by_a_final_outcome_unless_it_has_a_ttl(node4, app, start_worker):
    cases = [({}, {"id": "ok"}), ({"failures": 1}, {"id": "fails"}), ({}, {"id": "window", "ttl": 60_000})]

    async def add_all():
        return [await node4.add(data, debounce=debounce) for data, debounce in cases]

    first = await add_all()
    assert await add_all() == first
    await start_worker(app)
    await node4.until_idle()
    assert [new == old for new, old in zip(await add_all(), first, strict=True)] == [False, False, True]


async def test_global_events_and_counts(node, worker):
    await node(
        """
        globalThis.heard = [];
        const events = ['active', 'completed', 'failed', 'drained'];
        await listen(events, (event, id, value) => heard.push([event, id, value]));
        """
    )
    ok, bad = await node.add({"value": {"a": 1}}), await node.add({"failures": 2}, attempts=2)
    await node.add({}, delay=3_600_000)
    await worker.start()

    async def heard_all():
        heard = await node("return heard")
        return {"failed", "drained"} <= {event for event, _, _ in heard} and heard

    heard = await auntil(heard_all)
    assert [id for event, id, _ in heard if event == "active"] == [ok, bad, bad]
    assert [each for each in heard if each[0] in ("completed", "failed")] == [
        ["completed", ok, '{"a":1}'],
        ["failed", bad, "failure 2"],
    ]
    expected = {"waiting": 0, "active": 0, "completed": 1, "failed": 1, "delayed": 1, "paused": 0}
    assert await node.counts() == expected


async def test_progress_logs_and_workers(node, app, start_worker):
    @app.task(name="reports")
    async def reports():
        current().progress({"done": 50})
        current().log('a "line" é')

    await node("await listen(['progress'], (_, ...event) => seen.push(event))")
    id = await node.add({}, "reports")
    await start_worker(app)
    await node.until_state(id, "completed")
    assert await auntil(node.starts) == [[id, {"done": 50}]]
    assert await node("return (await q.getJob(id)).progress()", id=id) == {"done": 50}
    assert await node("return q.getJobLogs(id)", id=id) == {"logs": ['a "line" é'], "count": 1}
    await auntil(lambda: node("return (await q.getWorkers()).some((worker) => worker.cmd === 'blmove')"))
