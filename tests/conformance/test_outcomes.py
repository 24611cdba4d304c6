"""Settling, leases and dead letters."""

import asyncio
import time

from msgspec.structs import replace

from bullwork.brokers.contracts import Feature
from bullwork.model.message import ErrorInfo, FailedAttempt, Reason, State
from bullwork.model.transitions import Delay, Finish, Requeue
from tests.support.waiting import auntil


async def test_one_exchange_settles_and_claims(bench):
    await bench.add("a", "b", "c")
    taker = await bench.taker()
    a, b = await taker.claim(2)
    assert await bench.state("c") is State.PENDING
    result = await taker.consumer.exchange([Finish(a, State.SUCCESS, b'{"ok":[]}'), Finish(b, State.SUCCESS)], 5)
    assert not result.refused
    assert [message.id for message in result.deliveries or await taker.claim(1)] == ["c"]
    records = await bench.jobs.get("q", ["a", "b", "c", "nobody"])
    assert [record and (record.state, record.value) for record in records] == [
        (State.SUCCESS, b'{"ok":[]}'), (State.SUCCESS, b"null"), (State.STARTED, None), None,
    ]  # fmt: skip
    assert records[0].started_at <= records[0].finished_at <= time.time() + 1


async def test_a_repeated_outcome_changes_nothing_and_is_not_refused(bench):
    await bench.add("done", "broken", "later")
    taker = await bench.taker()
    done, failed, later = await taker.claim(3)
    for _ in range(2):
        assert await taker.succeed(done) == []
        assert await taker.fail(failed) == []
        assert await taker.settle(Delay(later, State.RETRY, delay=60)) == []
    assert [await bench.state(id) for id in ("done", "broken", "later")] == ["success", "failure", "retry"]
    assert len(await bench.dead()) == 1
    assert await taker.finds_nothing()


async def test_a_job_put_back_keeps_its_counters_and_history(bench):
    await bench.add("a")
    taker = await bench.taker()
    [first] = await taker.claim(1)
    history = (FailedAttempt(ErrorInfo("KeyError", "'é'", "line 1\nline 2"), 1.5, 2.5, "w:1"),)
    began = time.time()
    await taker.settle(Delay(replace(first, retries=1, requeues=2, history=history), State.RETRY, delay=0.3))
    [second] = await taker.claim(1)
    assert time.time() >= began + 0.29
    assert (second.retries, second.requeues, second.redeliveries, second.history) == (1, 2, 0, history)
    assert second.token != first.token
    await taker.succeed(second)
    assert (await bench.record("a")).message.history == history


async def test_a_job_put_back_goes_to_the_end_it_asked_for(bench, needs):
    needs(Feature.LIFO)
    await bench.add("back", "front1", "front2", "waiting")
    taker = await bench.taker()
    back, *fronts = await taker.claim(3)
    await taker.settle(Requeue(back), *(Requeue(each, front=True) for each in fronts))
    assert await taker.ids(4) == ["front1", "front2", "waiting", "back"]


async def test_the_jobs_of_a_consumer_that_is_gone_are_delivered_again(bench):
    await bench.add("a")
    gone = await bench.taker(lease=0.1)
    await gone.claim(1)
    await gone.consumer.close()
    message = await (await bench.taker()).take_over()
    assert (message.id, message.redeliveries, message.retries) == ("a", 1, 0)


async def test_a_stale_token_is_refused_for_every_kind_of_outcome(bench, needs):
    needs(Feature.TIMED_LEASES)
    await bench.add("a")
    slow, other = await bench.taker(lease=0.05), await bench.taker()
    [stale] = await slow.claim(1)
    fresh = await other.take_over()
    assert (await slow.renew(stale)).lost == [stale]
    assert await slow.fail(stale) == ["a"]
    assert await slow.settle(Requeue(stale)) == ["a"]
    assert await slow.succeed(stale, value=b'"stale"') == ["a"]
    assert await other.succeed(fresh, value=b'"fresh"') == []
    assert await slow.succeed(stale, value=b'"stale"') == ["a"]
    assert (await bench.record("a")).value == b'"fresh"'
    assert await bench.counts() == {"success": 1}


async def test_a_recovered_job_refuses_its_old_owner_even_before_it_is_claimed_again(bench, needs):
    needs(Feature.TIMED_LEASES)
    await bench.add("a")
    taker = await bench.taker(lease=0.05)
    [stale] = await taker.claim(1)

    async def recovered():
        await taker.recover()
        return await bench.counts() == {"pending": 1}

    await auntil(recovered)
    assert await taker.succeed(stale) == ["a"]


async def test_an_owner_that_was_only_cut_off_carries_on(bench, needs):
    needs(Feature.TIMED_LEASES)
    await bench.add("renews", "settles")
    taker = await bench.taker(lease=0.05)
    renews, settles = await taker.claim(2)

    async def both_suspected():
        return await taker.recover(grace=600) == 2

    await auntil(both_suspected)
    assert (await taker.renew(renews)).lost == []
    assert await taker.succeed(settles, renews) == []
    assert await bench.counts() == {"success": 2}


async def test_a_live_lease_is_never_recovered(bench):
    await bench.add("a")
    owner, other = await bench.taker(), await bench.taker("other", "q")
    await other.consumer.close()
    [message] = await owner.claim(1)
    assert [await owner.recover(), await owner.recover()] == [0, 0]
    assert (await owner.renew(message)).lost == []
    assert await owner.finds_nothing()


async def test_a_stand_in_renews_or_gives_up_only_its_holders_leases(bench, needs):
    needs(Feature.TIMED_LEASES)
    await bench.add("kept", "dropped", "bystander")
    kept, dropped, bystander = await bench.taker(lease=0.05), await bench.taker(), await bench.taker()
    for taker in (kept, dropped, bystander):
        await taker.claim(1)
    await bench.broker.reset_leases(["q"], kept.holder, 600)
    await bench.broker.reset_leases(["q"], dropped.holder, 0)
    await asyncio.sleep(0.1)
    assert [await kept.recover(), await kept.recover()] == [0, 0]
    [message] = await bystander.claim(1)
    assert (message.id, message.redeliveries) == ("dropped", 1)
    assert await bystander.finds_nothing()


async def test_recovery_takes_more_jobs_than_one_slice(bench, needs):
    needs(Feature.TIMED_LEASES)
    gone, other = await bench.taker(lease=0.05), await bench.taker()
    for batch in "ab":
        await bench.add(*(f"{batch}{n}" for n in range(600)))
        await gone.claim(600)

    async def all_back():
        await other.recover(grace=0.001)
        return await bench.counts() == {"pending": 1200}

    await auntil(all_back)


async def test_a_dead_letter_keeps_its_bytes_reason_and_home(bench):
    await bench.add("a", data=b'{"x":"kept"}')
    taker = await bench.taker()
    await taker.fail(*await taker.claim(1), dead_letter="graveyard")
    for record in (*await bench.dead(), await bench.record("a")):
        assert (record.message.id, record.message.queue, record.message.data) == ("a", "q", b'{"x":"kept"}')
        assert (record.state, record.reason, record.dead_letter) == (State.FAILURE, Reason.ERROR, "graveyard")
        assert record.error == ErrorInfo("ValueError", 'it "broke": né', "Traceback…")
    assert (await bench.broker.status("q")).dead_letters == 1


async def test_failures_without_a_dead_letter_queue_and_revokes_are_no_dead_letters(bench):
    await bench.add("dropped", "revoked")
    taker = await bench.taker()
    dropped, revoked = await taker.claim(2)
    await taker.fail(dropped, dead_letter=None)
    await taker.settle(Finish(revoked, State.REVOKED, error=ErrorInfo("JobRevoked", "no"), reason=Reason.EXPIRED))
    assert await bench.dead() == []
    assert (await bench.broker.status("q")).dead_letters == 0
    assert await bench.broker.replay("q", ["dropped", "revoked"]) == 0
    assert [await bench.state("dropped"), await bench.state("revoked")] == ["failure", "revoked"]
    assert (await bench.record("revoked")).reason is Reason.EXPIRED


async def test_replay_keeps_the_id_resets_counters_and_runs_once(bench):
    await bench.add("a", "b")
    taker = await bench.taker()
    history = (FailedAttempt(ErrorInfo("E", "m", "t")),)
    await taker.fail(*(replace(each, retries=2, requeues=3, history=history) for each in await taker.claim(2)))
    counts = await asyncio.gather(*(bench.broker.replay("q", ["a", "a", "nobody"]) for _ in range(3)))
    assert sum(counts) == 1
    assert (await bench.record("a")).error is None
    [again] = await taker.claim(1)
    assert (again.id, again.retries, again.requeues, again.redeliveries, again.history) == ("a", 0, 0, 0, ())
    assert await taker.finds_nothing()
    assert [record.message.id for record in await bench.dead()] == ["b"]
    assert await taker.succeed(again) == []


async def test_deleting_takes_only_dead_letters(bench):
    await bench.add("dead", "done")
    taker = await bench.taker()
    dead, done = await taker.claim(2)
    await taker.fail(dead)
    await taker.succeed(done)
    assert await bench.broker.delete("q", ["dead", "done"]) == 1
    assert await bench.dead() == []
    assert [await bench.state("dead"), await bench.state("done")] == [None, "success"]
