"""What lines, permits and effects store in Redis, and what they cost it. tests/conformance has their rules."""

import time

import msgspec
import pytest

from bullwork.brokers.contracts import Wake, Write
from bullwork.brokers.contracts.permits import Change, Request, Return, Rule
from bullwork.model.effects import Effects
from bullwork.model.message import Line, Message, Options, State
from bullwork.model.transitions import Finish, Hold
from tests.conformance.conftest import Bench
from tests.support.waiting import auntil

LINE, HOUR, ONE = Line('a "task"', "{k}]"), 3600, Rule(concurrency=1)


@pytest.fixture
def app(make_app, own_server):
    return make_app(own_server.url)


@pytest.fixture
def bench(app):
    return Bench(app.backend)


@pytest.fixture
async def taker(bench):
    taker = await bench.taker(lease=HOUR)
    yield taker
    await taker.consumer.close()


def ask(job, token="me:1", key="k", rule=ONE):
    return Change("t", key, rule, (), [Request(job, token, "line")])


async def test_the_stored_format(app, bench, taker, own_server, namespace):
    line, base = Line("t", "k"), f"{namespace}:q:"
    await bench.add("j", line=line)
    await taker.settle(Hold(*await taker.claim(1), line, 60, "rule", 2))
    await app.backend.permits.change([ask("j", rule=Rule(1, 5, 10))], 30)
    with own_server.client(protocol=2) as redis:
        marker, held = redis.hmget(base + "j", "bw", "bw:held")
        place, name = held.decode().split(" ")
        assert (marker, name) == (b'{"v":1,"line":["t","k"]}', '["t","k"]')
        assert redis.zscore(base + "delayed", "j") == redis.zscore(f"{base}bw:line:{name}", "j") == float(place + "00")
        due = redis.zscore(base + "bw:lines", name)
        assert redis.hget(base + "bw:line-states", name) == b"".join(
            map(msgspec.msgpack.encode, (1, 0, int(due), 2000, int(due)))
        )
        assert redis.hgetall(base + "bw:line-groups") == {b"t": b"1 rule"}
        stored = redis.hgetall(f"{namespace}:@bullwork:1:t:k:permits")
        token, lapse, start = msgspec.msgpack.decode(b"\x93" + stored[b"j"])
        assert (token, lapse - start) == ("me:1", 30_000)
        assert msgspec.msgpack.decode(b"\x96" + stored[b""]) == [1, 1, lapse, start + 10_000, [[start, 1]], []]


async def test_many_lines_take_bounded_steps_and_leave_nothing(app, bench, taker, own_server, calls):
    await bench.add("job", line=LINE)
    await taker.settle(Hold(*await taker.claim(1), LINE, HOUR, "rule"))
    await bench.broker.wake([Wake("q", Line(LINE.group, str(n)), 1, HOUR) for n in range(5000)])
    await bench.broker.reopen_lines("q", LINE.group, "new")
    assert own_server.command("ZCARD", f"{app.namespace}:q:bw:lines") == 1
    await taker.succeed(*await taker.claim(1))
    await bench.broker.wake(
        [Wake("q", Line(LINE.group, str(n)), 1, 0.5) for n in range(5000)] + [Wake("q", LINE, 0, 0)]
    )

    async def is_all_gone():
        with calls() as made:
            await taker.consumer.exchange([], 1)
        assert made["zpopmin"] <= 2000
        return not own_server.command("KEYS", "*line*")

    await auntil(is_all_gone)
    await app.backend.permits.change([ask("job"), Change("t", "k", ONE, [Return("job", "me:1")])], HOUR)
    assert own_server.command("KEYS", "*permits*") == []


async def test_a_full_server_holds_wakes_and_counts(app, bench, taker, own_server):
    await bench.add("a", "b", "c", line=LINE)
    own_server.command("CONFIG", "SET", "maxmemory", 1)
    await taker.settle(Hold(*await taker.claim(1), LINE, HOUR))
    assert await taker.finds_nothing()
    await bench.broker.wake([Wake("q", LINE, 2, HOUR)])
    assert await taker.ids(2) == ["a", "b"]
    await bench.broker.reopen_lines("q", LINE.group, "new")
    assert await taker.ids(1) == ["c"]
    answers = await app.backend.permits.change([ask("a"), ask("b")], HOUR)
    assert [answer.granted for answer in answers] == [[True], [False]]
    await app.backend.permits.renew_all("me", HOUR)


async def test_a_waiting_line_is_remembered_for_a_lease_after_its_rate_reopens(app, own_server):
    await app.backend.permits.change([ask(job, rule=Rule(starts=1, period=HOUR)) for job in "ab"], 600)
    assert own_server.command("TTL", f"{app.namespace}:@bullwork:1:t:k:permits") == pytest.approx(HOUR + 600, abs=60)


async def test_permits_are_extended_for_a_holder_unless_they_had_lapsed(app):
    permits = app.backend.permits

    async def rooms():
        return [each.room for each in await permits.change([Change("t", key, ONE) for key in "abc"], 0.01)]

    await permits.change([ask("lapsed", key="a")], 0.01)
    began = await app.backend.ledger.now()

    async def has_lapsed():
        return await app.backend.ledger.now() > began + 0.02

    await auntil(has_lapsed)
    await permits.change([ask("extended", key="b"), ask("another's", "me2:1", key="c")], 1)
    await permits.renew_all("me", HOUR)
    await permits.renew_all("me", 0.01)

    async def settled():
        return (found := await rooms())[2] and found

    assert await auntil(settled) == [1, 0, 1]


async def test_effects_that_need_more_than_one_step_are_owed(app, bench, taker):
    def job(id, **options):
        return Message(id, "t", "q", b"{}", time.time(), Options(**options))

    await bench.add("a", "b", "c", follow_up="flow")
    following = [[job(f"n{n}") for n in range(1001)], [job("17")], [job("d", native={"removeOnFail": True})]]
    outcomes = [
        Finish(message, State.SUCCESS, effects=Effects([Write("done", {"k": b"1"})], jobs))
        for message, jobs in zip(await taker.claim(3), following, strict=True)
    ]
    assert (await taker.consumer.exchange(outcomes, 0)).owed == outcomes
    assert (await bench.counts(), await app.backend.ledger.items("done")) == ({"success": 3}, {})


async def test_endings_that_add_many_jobs_are_stored_a_batch_at_a_time(bench, taker):
    await bench.add(*"abcdefghij", follow_up="flow")
    outcomes = [
        Finish(each, state, effects=Effects((), [Message(f"{each.id}{n}", "t", "r", b"{}", 1.0) for n in range(900)]))
        for each, state in zip(await taker.claim(10), [State.SUCCESS, State.FAILURE] * 5, strict=True)
    ]
    assert not (await taker.consumer.exchange(outcomes, 0)).owed
    assert (await bench.counts("r"), await bench.jobs.follow_ups("q", 0, 10)) == ({"pending": 9000}, [])
