"""Jobs by id: uniqueness, revoking, listing, reports, follow-ups and expiry."""

import asyncio

import pytest

from bullwork import InvalidOption
from bullwork.brokers.contracts import MAX_LOG_LINES, Feature, Report
from bullwork.model.message import Reason, State
from bullwork.model.transitions import Delay, Requeue
from tests.support.waiting import auntil


async def test_an_id_is_stored_once_whatever_its_state(bench):
    await bench.add("a", "a", data=b'"first"')
    await bench.add("a", "b", data=b'"second"')
    taker = await bench.taker()
    a, b = await taker.claim(2)
    assert (a.data, b.id) == (b'"first"', "b")
    await taker.succeed(a)
    await bench.add("a", "b")
    assert await taker.finds_nothing()


async def test_a_dedupe_key_is_taken_until_its_job_ends(bench):
    assert await bench.add("a", "b", dedupe_key="k") == {"b": "a"}
    assert await bench.add("a", dedupe_key="k") == {}
    assert await bench.add("other", dedupe_key="k2", delay=600) == {}
    taker = await bench.taker()
    [a] = await taker.claim(1)
    assert await bench.add("c", dedupe_key="k") == {"c": "a"}
    await taker.settle(Requeue(a))
    assert await bench.add("d", dedupe_key="k") == {"d": "a"}
    await taker.succeed(*await taker.claim(1))
    assert await bench.add("e", dedupe_key="k") == {}
    await taker.fail(*await taker.claim(1))
    assert await bench.add("f", dedupe_key="k") == {}
    await bench.jobs.revoke("q", "f")
    assert await bench.add("g", dedupe_key="k") == {}
    await bench.broker.purge("q")
    assert await bench.add("h", dedupe_key="k") == {}


async def test_one_of_many_racing_producers_takes_a_dedupe_key(bench):
    answers = await asyncio.gather(*(bench.add(f"j{n}", dedupe_key="k") for n in range(20)))
    [winner] = await (await bench.taker()).ids(1)
    assert [id for answer in answers for id in answer.values()] == [winner] * 19


async def test_a_dedupe_window_outlasts_the_job_and_the_job_outlasts_its_window(bench):
    taker = await bench.taker()
    await bench.add("long", dedupe_key="long", dedupe_window=600)
    await taker.succeed(*await taker.claim(1))
    assert await bench.add("again", dedupe_key="long") == {"again": "long"}
    await bench.add("short", dedupe_key="short", dedupe_window=0.05)
    [short] = await taker.claim(1)
    await asyncio.sleep(0.1)
    assert await bench.add("again", dedupe_key="short") == {"again": "short"}
    await taker.succeed(short)
    assert await bench.add("again", dedupe_key="short") == {}


async def test_revoking_ends_a_waiting_job_at_once(bench):
    await bench.add("ready", "kept")
    await bench.add("later", delay=0.05)
    assert await bench.jobs.revoke("q", "ready") is State.PENDING
    assert await bench.jobs.revoke("q", "later") in (State.SCHEDULED, State.PENDING)
    assert await bench.jobs.revoke("q", "later") is State.REVOKED
    assert await bench.jobs.revoke("q", "nobody") is None
    record = await bench.record("ready")
    assert (record.state, record.reason) == (State.REVOKED, Reason.REVOKED)
    taker = await bench.taker()
    assert await taker.ids(1) == ["kept"]
    assert await taker.finds_nothing()


async def test_revoking_a_started_job_reaches_its_owner_and_its_next_delivery(bench):
    await bench.add("a", "b")
    taker = await bench.taker()
    a, b = await taker.claim(2)
    assert await bench.jobs.revoke("q", "a") is State.STARTED
    renewal = await taker.renew(a, b)
    assert (renewal.revoked, renewal.lost) == ([a], [])
    await taker.succeed(b)
    await bench.broker.reset_leases(["q"], taker.holder, 0)
    await taker.consumer.close()
    assert (await (await bench.taker()).take_over()).revoked
    assert await bench.jobs.revoke("q", "b") is State.SUCCESS
    assert await bench.state("b") is State.SUCCESS


async def test_run_now_ends_a_wait_once(bench):
    await bench.add("a", "b", "c", delay=600)
    assert await bench.jobs.run_now("q", ["b", "a", "nobody"]) == 2
    assert await bench.jobs.run_now("q", ["b"]) == 0
    taker = await bench.taker()
    assert await taker.ids(2) == ["b", "a"]
    assert await bench.state("c") is State.SCHEDULED
    assert await taker.finds_nothing()


async def test_a_watch_is_set_by_every_way_to_finish(bench):
    await bench.add("succeeds", "fails")
    await bench.add("revoked", delay=600)
    taker = await bench.taker()
    succeeds, fails = await taker.claim(2)
    endings = {
        "succeeds": lambda: taker.succeed(succeeds),
        "fails": lambda: taker.fail(fails),
        "revoked": lambda: bench.jobs.revoke("q", "revoked"),
    }
    for id, end in endings.items():
        with bench.jobs.watch("q", id) as watch:
            await asyncio.sleep(0.05)
            watch.clear()
            await end()
            await asyncio.wait_for(watch.wait(), 30)
            assert (await bench.state(id)).is_final


async def test_reports_are_stored_while_the_delivery_owns_the_job(bench):
    await bench.add("a")
    taker = await bench.taker()
    [a] = await taker.claim(1)
    await bench.jobs.report([Report(a, b'{"done":1}', ["one", "twö"])])
    await bench.jobs.report([Report(a, None, ["three"])])
    assert await bench.jobs.logs("q", "a") == ["one", "twö", "three"]
    many = [str(n) for n in range(MAX_LOG_LINES + 5)]
    await bench.jobs.report([Report(a, None, many)])
    await taker.succeed(a)
    await bench.jobs.report([Report(a, b"0", ["too late"])])
    assert await bench.jobs.logs("q", "a") == many[5:]
    assert (await bench.record("a")).progress == b'{"done":1}'


async def fill_every_state(bench):
    await bench.add("success", "failure", "retry", "started", "revoked", "pending1", "pending2")
    await bench.add("scheduled", delay=600)
    taker = await bench.taker(concurrency=4)
    success, failure, retry, _ = await taker.claim(4)
    await bench.jobs.revoke("q", "revoked")
    await taker.succeed(success)
    await taker.fail(failure)
    await taker.settle(Delay(retry, State.RETRY, delay=600))


async def test_counts_and_pages_agree_for_every_state(bench, needs):
    needs(Feature.LISTING)
    await fill_every_state(bench)
    assert await bench.counts() == {**dict.fromkeys(State, 1), State.PENDING: 2}
    for state in State:
        page = await bench.jobs.page("q", state, None, 10)
        expected = ["pending1", "pending2"] if state is State.PENDING else [state.value]
        assert ([record.message.id for record in page.items], page.cursor) == (expected, None)
        assert {record.state for record in page.items} == {state}
    oldest = (await bench.record("pending1")).message.enqueued_at
    assert (await bench.broker.status("q")).waiting_since == pytest.approx(oldest, abs=0.002)


async def test_pages_cover_a_state_once_and_filter_by_task(bench, needs):
    needs(Feature.LISTING)
    for n in range(25):
        await bench.add(f"j{n}", task="rare" if n % 10 == 0 else "common")

    async def listed(*tasks):
        ids, cursor = [], None
        while True:
            page = await bench.jobs.page("q", State.PENDING, cursor, 2, tasks)
            assert len(page.items) <= 2
            ids += [record.message.id for record in page.items]
            if (cursor := page.cursor) is None:
                return ids

    assert await listed() == await listed("common", "rare") == [f"j{n}" for n in range(25)]
    assert await listed("rare") == ["j0", "j10", "j20"]
    with pytest.raises(InvalidOption, match="not a cursor"):
        await bench.jobs.page("q", State.PENDING, "'; drop", 2)


async def test_purge_takes_waiting_jobs_only(bench, needs):
    needs(Feature.LISTING)
    await fill_every_state(bench)
    assert await bench.broker.purge("q") == 4
    assert await bench.counts() == {"success": 1, "failure": 1, "started": 1, "revoked": 1}
    assert await bench.jobs.get("q", ["pending1", "scheduled", "retry"]) == [None] * 3


async def test_purge_goes_through_more_than_one_slice(bench):
    for batch in "ab":
        await bench.add(*(f"{batch}{n}" for n in range(600)))
    await bench.add("later", delay=0.3)
    assert await bench.broker.purge("q") == 1201
    await asyncio.sleep(0.3)
    assert await (await bench.taker()).finds_nothing()
    assert await bench.jobs.get("q", ["a0", "b599", "later"]) == [None] * 3


async def test_every_final_state_lists_a_follow_up_until_it_is_cleared(bench):
    await bench.add("succeeds", "fails", follow_up="flow")
    await bench.add("plain")
    bench.broker.result_ttl = 0.001
    await bench.add("revoked", "purged", follow_up="flow", delay=600)
    taker = await bench.taker()
    succeeds, fails, plain = await taker.claim(3)
    await taker.succeed(succeeds, plain, value=b"7")
    await taker.fail(fails)
    await bench.jobs.revoke("q", "revoked")
    await bench.broker.purge("q")

    async def listed():
        return {record.message.id: record.state for record in await bench.jobs.follow_ups("q", 0, 10)}

    ended = {"succeeds": "success", "fails": "failure", "revoked": "revoked", "purged": "revoked"}
    assert await listed() == ended
    assert await bench.jobs.follow_ups("q", 600, 10) == []
    await asyncio.sleep(0.02)
    await bench.jobs.sweep("q", 0.001)
    assert (await bench.record("succeeds")).value == b"7"
    await bench.jobs.clear_follow_ups("q", [("succeeds", State.SUCCESS), ("fails", State.SUCCESS)])
    assert (await listed()).keys() == ended.keys() - {"succeeds"}


async def test_results_expire_but_unfinished_jobs_and_dead_letters_do_not(bench):
    bench.broker.result_ttl = 0.001
    await fill_every_state(bench)

    async def expired():
        await bench.jobs.sweep("q", 0.001)
        return await bench.jobs.get("q", ["success", "revoked"]) == [None, None]

    await auntil(expired)
    kept = ["failure", "retry", "started", "scheduled", "pending1"]
    assert None not in await bench.jobs.get("q", kept)
    assert len(await bench.dead()) == 1


async def test_a_discarded_job_leaves_nothing_on_success_but_is_kept_on_failure(bench):
    await bench.add("succeeds", "fails", discard=True)
    taker = await bench.taker()
    succeeds, fails = await taker.claim(2)
    assert await taker.succeed(succeeds) == []
    await taker.fail(fails)
    assert await bench.record("succeeds") is None
    assert [record.message.id for record in await bench.dead()] == ["fails"]


async def test_a_page_of_large_jobs_ends_early(bench, needs):
    needs(Feature.LISTING)
    await bench.add("a", "b", "c", data=b'"%s"' % (b"x" * 3_000_000))
    first = await bench.jobs.page("q", State.PENDING, None, 100)
    second = await bench.jobs.page("q", State.PENDING, first.cursor, 100)
    assert [[record.message.id for record in page.items] for page in (first, second)] == [["a"], ["b"]]
