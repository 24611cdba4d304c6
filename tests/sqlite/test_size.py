"""Large payloads, and workers on many queues."""

import contextlib
import sqlite3

import pytest

from bullwork.model.message import State
from bullwork.model.transitions import Delay, Finish, Hold
from tests.conformance.conftest import Bench
from tests.conformance.test_keys import LINE

LARGE, OTHER, SMALL = (b'"%s"' % text for text in (b"a" * 1_000_000, b"b" * 5000, b"c"))


@pytest.fixture
def bench(make_app, tmp_path):
    return Bench(make_app(url=f"sqlite:///{tmp_path / 'q.db'}").backend)


@pytest.fixture
def db(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "q.db", isolation_level=None, timeout=30)) as db:
        yield db


async def test_a_change_of_state_does_not_write_the_payload_again(bench, db, tmp_path):
    taker = await bench.taker()
    await bench.add("a", data=LARGE)
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    await taker.fail(*await taker.claim(1))
    await bench.broker.replay("q", ["a"])
    [message] = await taker.claim(1)
    await taker.succeed(message)
    assert message.data == (await bench.record("a")).message.data == LARGE
    assert (tmp_path / "q.db-wal").stat().st_size < len(LARGE) / 4


@pytest.mark.parametrize("first", [LARGE, SMALL], ids=["large", "small"])
async def test_a_repeated_id_keeps_its_first_payload(bench, db, first):
    await bench.add("a", data=first)
    await bench.add("a", "b", "b", data=OTHER)
    assert [(await bench.record(id)).message.data for id in "ab"] == [first, OTHER]
    assert db.execute("SELECT count(*) FROM bullwork_payloads").fetchall() == [(1 + (first is LARGE),)]


async def test_a_debounced_job_has_only_its_latest_payload(bench, db):
    for id, data in enumerate([SMALL, LARGE, OTHER, SMALL]):
        await bench.add(str(id), data=data, delay=600, dedupe_key="k", debounce=600, debounce_max=6000)
        assert (await bench.record("0")).message.data == data
    assert db.execute("SELECT count(*) FROM bullwork_payloads").fetchall() == [(0,)]


async def test_a_payload_goes_with_its_job_even_when_that_is_deleted_by_hand(bench, db):
    await bench.add("a", data=LARGE)
    db.execute("DELETE FROM bullwork_jobs")
    await bench.add("b", data=OTHER)
    assert (await bench.record("b")).message.data == OTHER
    await bench.broker.purge("q")
    assert db.execute("SELECT count(*) FROM bullwork_payloads").fetchall() == [(0,)]


async def test_a_worker_on_many_queues_finds_each_kind_of_work_in_its_own_order(bench, make_app, tmp_path):
    names = [f"q{n}" for n in range(30)]
    await bench.taker(*names)
    taker = await bench.taker(*names[:0:-1])
    for id, queue in (("held", "q20"), ("retry", "q15")):
        await bench.add(id, queue=queue)
    held, retry = await taker.claim(2)
    await taker.settle(Hold(held, LINE, 0), Delay(retry, State.RETRY, 0))
    await bench.add("delayed", queue="q10", delay=-1)
    await bench.add("first", queue="q29")
    await bench.add("last", queue="q1")
    await bench.add("not its queue", queue="q0")
    await Bench(make_app(url=f"sqlite:///{tmp_path / 'q.db'}", namespace="other").backend).add("theirs", queue="q5")
    assert await taker.ids(5) == ["first", "held", "retry", "delayed", "last"]
    assert await taker.finds_nothing()


async def test_results_of_any_size_from_several_claims_are_each_stored_with_their_own_job(bench):
    taker = await bench.taker()
    values = {"a": SMALL, "b": LARGE, "7": b"0", 'd"é': '"né"'.encode(), "e": OTHER}
    await bench.add(*values)
    first, second = await taker.claim(2), await taker.claim(3)
    mixed = [second[2], first[1], second[0], first[0], second[1]]
    assert await taker.settle(*(Finish(each, State.SUCCESS, values[each.id]) for each in mixed)) == []
    assert {id: (await bench.record(id)).value for id in values} == values


async def test_settling_a_batch_costs_the_same_behind_a_long_backlog(bench):
    taker = await bench.taker()

    async def steps_of_a_round(name, count):
        await bench.add(*(f"{name}{n}" for n in range(count)))
        steps, db = [], bench.broker._database._writer.db
        db.set_progress_handler(lambda: steps.append(1), 1)
        await taker.succeed(*await taker.claim(50))
        db.set_progress_handler(None, 1)
        return len(steps)

    few = await steps_of_a_round("few", 50)
    assert await steps_of_a_round("many", 2000) < few * 1.5
