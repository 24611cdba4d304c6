"""No script keeps Redis busy for long. Sizes and counts of commands stand in for time."""

import random
import time

import pytest

from bullwork.brokers.contracts import MAX_BATCH_BYTES, Report, Write
from bullwork.model.message import ErrorInfo, Message, Options, Reason, State
from bullwork.model.transitions import Finish
from tests.conformance.conftest import Bench

HALF_A_BATCH = b'"%s"' % (b"x" * (MAX_BATCH_BYTES // 2))


@pytest.fixture
async def bench(make_app, own_server):
    bench = Bench(make_app(own_server.url).backend)
    yield bench
    for taker in bench.takers:
        await taker.consumer.close()


@pytest.fixture
def key(namespace):
    return lambda name, queue="q": f"{namespace}:{queue}:{name}"


def overdue(ids, priorities, queue="q"):
    now = time.time()
    return [
        Message(id, "t", queue, b"{}", now - 20, Options(priority=priority), eta=now - 10)
        for id, priority in zip(ids, priorities, strict=True)
    ]


def fill_with_priorities(server, key, count, priorities):
    """Ids alone, which is all that placing another job looks at."""
    fill = """
        for i = 1, ARGV[1] + 0 do
          redis.call('LPUSH', KEYS[1], 'old' .. i)
          redis.call('ZADD', KEYS[2], math.ceil(i * ARGV[2] / ARGV[1]), 'old' .. i)
        end"""
    server.command("EVAL", fill, 2, key("wait"), key("priority"), count, priorities)


async def test_a_claim_that_stops_short_leaves_the_rest_as_it_was(bench, own_server, key):
    await bench.add("a", "b", "c", "d", data=HALF_A_BATCH, priority=1)
    await bench.add("later", queue="second")
    taker = await bench.taker("q", "second")
    result = await taker.consumer.exchange([], 50)
    assert ([each.id for each in result.deliveries], result.more) == (["a", "b"], True)
    assert own_server.command("ZRANGE", key("priority"), 0, -1) == ["c", "d"]
    assert own_server.command("LRANGE", key("wait"), 0, -1) == ["d", "c"]
    assert await taker.ids(3) == ["c", "d", "later"]


async def test_large_results_are_read_a_few_at_a_time(bench, calls):
    ids = list("abcdef")
    await bench.add(*ids, follow_up="flow")
    taker = await bench.taker()
    for message in await taker.claim(6):
        await taker.succeed(message, value=HALF_A_BATCH)
    await bench.record("a")
    with calls() as made:
        records = await bench.jobs.get("q", [*ids, "unknown"])
    assert [record and record.message.id for record in records] == [*ids, None]
    assert made["scripts"] == 4
    assert len(await bench.jobs.follow_ups("q", 0, 100)) == 2


@pytest.mark.parametrize("way", ["purge", "delete", "sweep"])
async def test_large_jobs_are_deleted_a_few_at_a_time(bench, own_server, key, calls, way):
    bench.broker.result_ttl = 0.001
    ids = list("abcdefgh")
    await bench.add(*ids)
    if way != "purge":
        taker = await bench.taker()
        await (taker.fail if way == "delete" else taker.succeed)(*await taker.claim(8))
    enlarge = "for _, key in ipairs(KEYS) do redis.call('HSET', key, 'data', string.rep(ARGV[1], 16000)) end"
    own_server.command("EVAL", enlarge, 8, *map(key, ids), "x" * 1000)
    with calls() as made:
        if way == "sweep":
            assert await bench.jobs.sweep("q", 600)
            assert await bench.counts() == {"success": 2}
            assert not await bench.jobs.sweep("q", 600)
        else:
            assert await (bench.broker.purge("q") if way == "purge" else bench.broker.delete("q", ids)) == 8
    # Two slices, besides the checks of the queue's kind and counts.
    assert made["scripts"] == (4 if way == "purge" else 3)
    assert own_server.command("EXISTS", *map(key, ids)) == 0


async def test_large_tracebacks_and_logs_are_stored_a_few_at_a_time(bench, calls):
    await bench.add(*"abcdef")
    taker = await bench.taker()
    messages = await taker.claim(6)
    lines = [f"{number}{'x' * 1_100_000}" for number in range(8)]
    with calls() as made:
        await bench.jobs.report([Report(messages[0], b"1", lines)])
    assert (made["rpush"], made["scripts"], await bench.jobs.logs("q", "a") == lines) == (2, 2, True)
    error = ErrorInfo("Error", "", HALF_A_BATCH.decode())
    with calls() as made:
        await taker.settle(*(Finish(each, State.FAILURE, error=error, reason=Reason.ERROR) for each in messages))
    assert (made["scripts"], await bench.counts()) == (3, {"failure": 6})


async def test_large_values_of_the_ledger_stay_out_of_its_scripts(make_app, own_server, calls):
    ledger = make_app(own_server.url).backend.ledger
    values = {f"key{number}": HALF_A_BATCH + b"%d" % number for number in range(24)} | {"small": b"1"}
    for name, value in values.items():
        await ledger.write([Write("group", {name: value})])
    with calls() as made:
        assert await ledger.get("group", *values, "absent") == [*values.values(), None]
    assert (made["hget"], made["hmget"]) == (4, 11)
    assert len((await ledger.scan("group", None, 1000)).items) < len(values)
    assert await ledger.items("group") == values


async def test_many_priorities_fall_due_in_one_pass_over_the_line(bench, own_server, key, calls):
    fill_with_priorities(own_server, key, 20_000, 1000)
    await bench.broker.enqueue(overdue([f"new{n}" for n in range(1, 1001)], range(1, 1001)))
    await bench.broker.set_paused("q", True)
    taker = await bench.taker()
    with calls() as made:
        await taker.consumer.exchange([], 1)
    assert made["lpop"] + made["rpop"] <= 3  # One for each end of the line, and the claim's.
    assert made["linsert"] < 100
    line = own_server.command("LRANGE", key("paused"), 0, -1)[::-1]
    assert line == [id for n in range(1, 1001) for id in (*(f"old{20 * n - 19 + i}" for i in range(20)), f"new{n}")]


async def test_a_line_too_long_to_lift_takes_jobs_a_few_at_a_time(bench, own_server, key, calls):
    await bench.add("dead", *(ids := [f"new{n}" for n in range(99)]), priority=1)
    taker = await bench.taker()
    await taker.fail(*await taker.claim(100))
    fill_with_priorities(own_server, key, 260_000, 2)
    await bench.broker.set_paused("q", True)
    await bench.broker.enqueue(overdue([f"due{n}" for n in range(1000)], [1] * 1000))
    assert (await taker.consumer.exchange([], 1)).more
    assert 950 < own_server.command("ZCARD", key("delayed")) < 1000
    with calls() as made:
        assert await bench.broker.replay("q", ids) == 99
    assert made["scripts"] == 1 + 4  # The check for BullMQ, then four slices.


async def test_one_claim_promotes_a_thousand_jobs_of_all_its_queues_together(bench):
    for queue in "ab":
        await bench.broker.enqueue(overdue([f"job{n}" for n in range(800)], [0] * 800, queue))
    result = await (await bench.taker("a", "b")).consumer.exchange([], 1)
    assert (result.more, await bench.counts("b")) == (True, {"pending": 200, "scheduled": 600})


@pytest.mark.parametrize("seed", range(4))
async def test_batches_of_mixed_priorities_line_up_as_single_adds_would(bench, own_server, key, seed):
    rng, line = random.Random(seed), []
    for batch in range(30):
        kinds = [Options(priority=rng.randrange(9), lifo=rng.random() < 0.3) for _ in range(rng.choice([1, 2, 12]))]
        jobs = [(f"j{batch}-{n}", rng.choice(kinds)) for n in range(rng.choice([1, 3, 200]))]
        await bench.broker.enqueue([Message(id, "t", "q", b"{}", 1.0, options) for id, options in jobs])
        for id, options in jobs:
            line.append((options.priority or 99, -len(line) if options.lifo else len(line), id))
    assert own_server.command("LRANGE", key("wait"), 0, -1)[::-1] == [id for _, _, id in sorted(line)]


async def test_a_holders_jobs_leave_a_long_active_list_in_few_passes(bench, calls):
    await bench.add(*(f"job{n}" for n in range(1000)))
    await bench.add(*(f"job{n}" for n in range(1000, 1200)))
    dead, alive, held = await bench.taker(), await bench.taker(), []
    for _ in range(6):
        held += await dead.ids(100)
        await alive.claim(100)
    with calls() as made:
        await bench.broker.reset_leases(["q"], dead.holder, 0)
    assert (made["lrem"], await bench.counts()) == (3, {"pending": 600, "started": 600})
    assert sorted(await alive.ids(600)) == sorted(held)


async def test_the_endings_of_one_batch_share_their_trimming(bench, own_server, key):
    await bench.add(*"abcd", native={"removeOnComplete": 1})
    own_server.command("ZADD", key("completed"), *(part for n in range(5000) for part in (n, f"old{n}")))
    taker = await bench.taker()
    await taker.succeed(*await taker.claim(4))
    assert 3900 < own_server.command("ZCARD", key("completed")) < 4010


async def test_two_long_lines_are_folded_in_slices(bench, own_server, key, calls):
    await bench.broker.set_paused("q", True)
    for name in ("wait", "paused"):
        own_server.command("LPUSH", key(name), *(f"{name}{n}" for n in range(15_000)))
    with calls() as made:
        await bench.broker.set_paused("q", False)
    assert (made["rename"], own_server.command("LLEN", key("wait"))) == (1, 30_000)
    assert (made["del"], (await bench.broker.status("q")).paused) == (3, False)


async def test_a_page_of_large_jobs_in_bulls_old_sets_ends_early(bench, own_server, key):
    own_server.command("SADD", key("completed"), "gone")
    await bench.add(*"abc", data=HALF_A_BATCH)
    taker = await bench.taker()
    await taker.succeed(*await taker.claim(3))
    pages = [await bench.jobs.page("q", State.SUCCESS, None, 100)]
    while pages[-1].cursor:
        pages.append(await bench.jobs.page("q", State.SUCCESS, pages[-1].cursor, 100))
    assert sorted([each.message.id for each in page.items] for page in pages if page.items) == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize("list_name", ["wait", "paused"])
async def test_a_revoke_searches_from_the_nearer_end_and_finds_a_job_at_the_other(bench, own_server, key, list_name):
    await bench.add("urgent", priority=1)
    await bench.add(*(f"n{number}" for number in range(9)))
    await bench.add("newest-but-first", lifo=True)
    if list_name == "paused":
        own_server.command("RENAME", key("wait"), key("paused"))
    revoked = {"urgent": -1, "n1": -1, "n7": 1, "newest-but-first": 1}
    with own_server.client(decode_responses=True) as client:
        with client.monitor() as monitor:
            for id, direction in revoked.items():
                assert await bench.jobs.revoke("q", id) is State.PENDING
                commands = (seen["command"] for seen in monitor.listen())
                search = next(each for each in commands if each.startswith(f"LREM {key(list_name)}"))
                assert search.split()[2:] == [str(direction), id]
        assert client.lrange(key(list_name), 0, -1) == [f"n{number}" for number in (8, 6, 5, 4, 3, 2, 0)]
