"""What follows a step commits with it where it can, and is done in batches where it cannot."""

from collections import Counter

import pytest
import redis
from redis.crc import key_slot

from bullwork import BrokerUnavailable, JobRevoked, Reason, State, chain, chord, group
from bullwork.brokers.contracts import Write
from bullwork.workflow import pages, service, store
from bullwork.workflow.store import StoredWorkflow
from tests.support.servers import RedisServer
from tests.support.waiting import auntil

with_effects = pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis"], indirect=True)


@pytest.fixture
def deferred(monkeypatch):
    """The keys of the steps that workers followed up after their ending."""
    keys, follow_up = [], service.follow_up

    def noted(app, records):
        keys.extend(record.message.id.partition(".")[2] for record in records)
        return follow_up(app, records)

    monkeypatch.setattr(service, "follow_up", noted)
    return keys


@pytest.fixture
def count_calls(app, monkeypatch):
    def count_calls():
        calls, ledger = Counter(), app.backend.ledger
        read, write, enqueue = ledger.read, ledger.write, app.backend.broker.enqueue

        def note(kind, groups):
            calls[kind] += any(group.startswith("wf1-") for group in groups)

        monkeypatch.setattr(ledger, "read", lambda some: note("read", (each[0] for each in some)) or read(some))
        monkeypatch.setattr(ledger, "write", lambda some: note("write", (each.group for each in some)) or write(some))
        monkeypatch.setattr(app.backend.broker, "enqueue", lambda jobs: calls.update(["enqueue"]) or enqueue(jobs))
        return calls

    return count_calls


@with_effects
async def test_a_long_chain_takes_no_calls_but_the_exchanges_and_a_read_for_each_page(app, t, count_calls):
    workflow = await chain(t.add.s(0, 1), *[t.add.s(1)] * 149).adelay()
    calls = count_calls()
    await app.worker(burst=True).run()
    assert +calls == {"read": 3}
    assert await workflow.aget(0) == 150
    assert await app.aworkflows() == []
    assert await app.backend.jobs.follow_ups("default", 0, 1) == []


@with_effects
async def test_a_claim_of_many_workflows_takes_one_read(app, t, count_calls):
    workflows = [await chain(t.add.s(n, 1), t.add.s(1)).adelay() for n in range(50)]
    calls = count_calls()
    await app.worker(burst=True, concurrency=200).run()
    assert +calls == {"read": 1}
    assert [await each.aget(0) for each in workflows] == list(range(2, 52))


@with_effects
async def test_only_what_cannot_commit_with_a_step_is_deferred(app, t, deferred):
    flows = {
        "3": (t.add.s(0, 1) | chord([t.add.s(1)] * 3, t.total.s()), 6),
        "0": (t.add.s(0, 1) | group([t.add.s(1)] * 17) | t.echo.si(1), 1),
        "1": (t.echo.s(1) | t.echo.si("x") | t.echo.si("x" * 5000) | t.echo.si(2), 2),
    }
    for key, (flow, result) in flows.items():
        deferred.clear()
        workflow = await flow.adelay()
        await app.worker(burst=True, concurrency=1).run()
        assert await workflow.aget(0) == result
        assert deferred == (["0", "17"] if key == "0" else [key])


@pytest.mark.parametrize("setup", ["split"], indirect=True)
async def test_deferred_follow_ups_are_done_for_many_workflows_at_once(app, t, count_calls):
    workflows = [await chord([t.add.s(n, 1)] * 2, t.total.s()).adelay() for n in range(100)]
    calls = count_calls()
    await app.worker(burst=True, concurrency=400).run()
    assert calls.total() < 100
    assert [await each.aget(0) for each in workflows] == list(range(2, 202, 2))


@with_effects
@pytest.mark.parametrize("revoked", ["workflow", "step", "step, by the first release"])
async def test_a_revoke_after_the_read_ahead_stops_the_next_step(app, t, start_worker, revoked):
    workflow = await chain(t.held.s(1), t.echo.s()).adelay()
    worker = await start_worker(app)
    await auntil(lambda: t.runs["held"])
    if revoked == "workflow":
        # Only the mark, as when the running step ends before the revoke reaches it.
        await app.backend.ledger.write([Write(workflow.id, {store.REVOKED: b"1"})])
    else:
        await app.job(f"{workflow.id}.1").arevoke()
        if revoked != "step":
            await app.backend.ledger.write([Write(workflow.id, {store.INTACT: b"1"})])
    t.gate.set()
    await auntil(lambda: workflow.info().done == 1)
    await worker.stop()
    with pytest.raises(JobRevoked):
        await workflow.aget(0)
    assert await app.backend.jobs.get("default", [f"{workflow.id}.1"]) == [None]


@pytest.mark.parametrize("setup", ["memory"], indirect=True)
async def test_the_cache_is_bounded(app, t, monkeypatch):
    monkeypatch.setattr(pages, "_CACHE_BYTES", 3_500_000)
    monkeypatch.setattr(pages, "_OVERHEAD", 1_000_000)
    ids = [((await chain(t.add.s(1, 1)).adelay()).id, 0) for _ in range(5)]
    cache = pages.PageCache(app.backend.ledger)
    await cache.read(ids[:3])
    assert cache.lacks([ids[0], *ids[3:]]) == ids[3:]
    await cache.read(ids[3:])
    assert cache.lacks(ids) == ids[1:3]


@pytest.mark.parametrize("setup", ["memory"], indirect=True)
async def test_a_large_workflow_ends_when_the_last_step_beside_its_failure_does(app, t, start_worker):
    workflow = await chord([t.refuse.s(), t.held.s(1), *[t.add.s(1, 1)] * 120], t.total.s()).adelay()
    await start_worker(app, concurrency=50)
    await auntil(lambda: workflow.info().done == 120)
    assert [info.state for info in await app.aworkflows()] == [State.REVOKED]
    t.gate.set()
    await auntil(lambda: not app.workflows())
    assert workflow.steps(offset=122)[0].reason is Reason.SKIPPED


@pytest.mark.parametrize("setup", ["cluster"], indirect=True)
async def test_workflows_are_spread_over_the_slots_of_a_cluster(app, t, start_worker):
    workflows = [await chord([t.add.s(n, 1)], t.total.s()).adelay() for n in range(40)]
    assert all(each.id.startswith("wf2-") for each in workflows)
    assert len({key_slot(StoredWorkflow(app, each.id).done.encode()) for each in workflows}) > 4
    await start_worker(app, concurrency=40)
    assert [await each.aget(30) for each in workflows] == list(range(1, 41))


async def test_a_full_redis_refuses_a_new_workflow_and_lets_a_stored_chain_finish(make_app, define, start_worker):
    with RedisServer() as server, redis.Redis.from_url(server.url) as client:
        app = make_app(server.url)
        t = define(app)
        worker = await start_worker(app)
        workflow = await chain(t.held.s(1), t.add.s(1), t.add.s(1)).adelay()
        await auntil(lambda: t.runs["held"])
        client.config_set("maxmemory", 1)
        with pytest.raises(BrokerUnavailable, match="maxmemory") as raised:
            await chain(t.add.s(1, 1)).adelay()
        assert not raised.value.enqueued
        t.gate.set()
        assert await workflow.aget(30) == 3
        client.config_set("maxmemory", 0)
        await worker.stop()


async def test_a_join_that_a_full_redis_holds_up_goes_on_when_there_is_room(make_app, define, start_worker, caplog):
    with RedisServer() as server, redis.Redis.from_url(server.url) as client:
        app = make_app(server.url)
        t = define(app)
        worker = await start_worker(app, concurrency=2)
        workflow = await chord([t.held.s(1), t.held.s(2)], t.total.s()).adelay()
        await auntil(lambda: t.runs["held"] == 2)
        client.config_set("maxmemory", 1)
        t.gate.set()
        await auntil(lambda: "maxmemory" in caplog.text)
        client.config_set("maxmemory", 0)
        assert await workflow.aget(30) == 3
        assert t.runs["total"] == 1
        await worker.stop()
