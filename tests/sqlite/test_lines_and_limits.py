"""What lines and permits cost, and leave behind, in the file."""

import contextlib
import sqlite3

import pytest

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Wake
from bullwork.brokers.contracts.permits import Change, Request, Return, Rule
from bullwork.model.message import Line, Message, Options
from bullwork.model.transitions import Hold
from tests.conformance.conftest import Bench
from tests.support.waiting import auntil

HOUR = 3600
LINE = Line("t", "a")
ONE = Rule(concurrency=1)


@pytest.fixture
def backend(make_app, tmp_path):
    return make_app(url=f"sqlite:///{tmp_path / 'q.db'}", namespace="n").backend


@pytest.fixture
def bench(backend):
    return Bench(backend)


@pytest.fixture
def db(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "q.db", isolation_level=None, timeout=30)) as db:
        yield db


async def hold(bench, taker, ids, **job):
    for id in ids:
        await bench.add(id, **job)
    await taker.settle(*(Hold(each, LINE, HOUR, "one", 1) for each in await taker.claim(len(ids))))


def ask(key, rule=ONE):
    return Change("t", key, rule, (), [Request("a", "token", "line")])


async def test_the_work_of_a_call_does_not_grow_with_the_lines_their_length_or_the_limits(backend, bench, db):
    taker = await bench.taker(lease=HOUR)
    await hold(bench, taker, ["a", "b", "c"])

    async def steps_of_a_round(name):
        steps = []
        await bench.record("a")
        for connection in bench.broker._database._connections[:2]:
            connection.db.set_progress_handler(lambda: steps.append(1), 1)
        await bench.add(f"newcomer {name}", line=LINE)
        await bench.broker.wake([Wake("q", LINE, 1, HOUR)])
        [message] = (await taker.consumer.exchange([], 5)).deliveries
        await backend.permits.change([ask(name)], HOUR)
        await taker.settle(Hold(message, LINE, HOUR, "one", 1))
        assert (await bench.record("c")).message.eta
        await bench.jobs.sweep("q", HOUR)
        return len(steps)

    few = await steps_of_a_round("few")
    numbers = "WITH RECURSIVE n(i) AS (SELECT 10 UNION ALL SELECT i + 1 FROM n WHERE i < 5000)"
    db.executescript(f"""
        {numbers} INSERT INTO bullwork_lines (queue, grp, name, deadline, due_at) SELECT 1, 't', i, 1e12, 1e12 FROM n;
        {numbers} INSERT INTO bullwork_limits SELECT 'n', 't', i, 1e12, '{{}}' FROM n;
        {numbers}
        INSERT INTO bullwork_jobs (queue, id, state, rank, position, priority, task, enqueued_at, options, data)
        SELECT 1, i, 'scheduled', 1, i, 0, 't', 0, '{{}}', '{{}}' FROM n;
    """)
    assert await steps_of_a_round("many") < few * 1.5


async def test_a_turn_costs_the_same_with_many_fair_keys_and_behind_a_long_backlog(bench):
    taker = await bench.taker(lease=HOUR)
    await hold(bench, taker, ["plain1", "plain2"])

    async def steps_of_a_round(name, count):
        await bench.add(*(f"{name}{n}" for n in range(count)), line=LINE, fair_key="big")
        await bench.broker.enqueue(
            [Message(f"{name}-{n}", "t", "q", b"{}", 0, Options(fair_key=str(n), line=LINE)) for n in range(count)]
        )
        while (await taker.consumer.exchange([], 1)).more:
            pass
        steps = []
        bench.broker._database._writer.db.set_progress_handler(lambda: steps.append(1), 1)
        await bench.broker.wake([Wake("q", LINE, 3, HOUR)])
        await taker.settle(*(Hold(each, LINE, HOUR) for each in await taker.claim(3)))
        bench.broker._database._writer.db.set_progress_handler(None, 1)
        return len(steps)

    few = await steps_of_a_round("few", 3)
    assert await steps_of_a_round("many", 1000) < few * 1.5


async def test_more_lines_than_one_slice_are_reopened_and_then_deleted(bench, db):
    taker, count = await bench.taker(), MAX_BATCH + 5
    await bench.broker.wake([Wake("q", Line("t", str(n)), 1, HOUR) for n in range(count)])
    await bench.broker.reopen_lines("q", "t", "new")
    results = [await taker.consumer.exchange([], 1) for _ in range(2)]
    assert [(each.more, dict(each.rules)) for each in results] == [(True, {("q", "t"): "new"}), (False, {})]
    assert db.execute("SELECT 1 FROM bullwork_lines UNION SELECT 1 FROM bullwork_line_rules").fetchall() == []


async def test_large_jobs_are_let_out_a_few_at_a_time_and_keep_the_credit(bench):
    taker = await bench.taker()
    await hold(bench, taker, "abc", data=b"0" * (MAX_BATCH_BYTES // 2))
    await bench.broker.wake([Wake("q", LINE, 3, HOUR)])
    results = [await taker.consumer.exchange([], 5) for _ in range(2)]
    assert [([each.id for each in result.deliveries], result.more) for result in results] == [
        (["a", "b"], True),
        (["c"], False),
    ]


async def test_a_limit_that_nobody_uses_is_deleted(backend, bench, db):
    await backend.permits.change([ask("returned"), ask("rate", rule=Rule(starts=1, period=HOUR))], HOUR)
    await backend.permits.change([ask("lapsed")], 0.05)
    await backend.permits.change([Change("t", key, Rule(), [Return("a", "token")]) for key in ("returned", "rate")], 1)

    async def only_the_rate_is_left():
        await bench.jobs.sweep("q", HOUR)
        return db.execute("SELECT key FROM bullwork_limits").fetchall() == [("rate",)]

    await auntil(only_the_rate_is_left)


async def test_a_job_is_synced_to_disk_after_a_permit_that_was_not(backend, bench):
    def level():
        return bench.broker._database._writer.db.execute("PRAGMA synchronous").fetchone()[0]

    await backend.permits.change([ask("k")], HOUR)
    assert level() == 1
    await bench.add("a")
    assert level() == 2


async def test_lines_are_let_out_in_the_order_in_which_they_were_woken(bench):
    taker = await bench.taker()
    await bench.add(*"abc")
    await taker.settle(*(Hold(each, Line("t", each.id), HOUR) for each in await taker.claim(3)))
    await bench.broker.wake([Wake("q", Line("t", id), 1, HOUR) for id in "cab"])
    assert [await taker.ids(1) for _ in range(3)] == [["c"], ["a"], ["b"]]


async def test_holds_under_different_rules_leave_no_rule_until_the_lines_are_reopened(bench):
    taker = await bench.taker()
    await bench.add(*"abc")
    for message, rule in zip(await taker.claim(3), ("old", "new", "new"), strict=True):
        await taker.settle(Hold(message, LINE, HOUR, rule))
    assert (await taker.consumer.exchange([], 1)).rules == {("q", "t"): ""}
    await bench.broker.reopen_lines("q", "t", "new")
    assert (await taker.consumer.exchange([], 1)).rules == {("q", "t"): "new"}


async def test_a_turn_that_is_not_the_last_shows_that_its_line_is_waiting(backend):
    requests = [Request("a", "token", "line", has_turn=True), Request("newcomer", "token", "line")]
    [answer] = await backend.permits.change([Change("t", "k", Rule(concurrency=5), (), requests)], HOUR)
    assert (answer.granted, answer.waiting) == ([True, False], ["line"])
