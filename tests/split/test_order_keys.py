"""Order keys on a transport and a store."""

import asyncio

import pytest

from bullwork import Backoff, Unsupported, chain, current
from bullwork.brokers.contracts import Write
from bullwork.brokers.split.entries import Groups
from bullwork.model.message import State


@pytest.mark.parametrize("store", ["sqlite", "postgres", "redis", "cluster"])
async def test_producers_workflows_retries_and_a_limit_keep_each_key_in_order(
    request, make_app, rabbit_server, tmp_path, start_worker, store
):
    server = "redis_cluster" if store == "cluster" else f"{store}_server"
    url = f"sqlite:///{tmp_path}/store.db" if store == "sqlite" else request.getfixturevalue(server).url
    app, running, done = make_app(rabbit_server.url, results=url), set(), []

    @app.task(order_key="account", max_concurrency=3, retries=1, backoff=Backoff.fixed(0.01))
    async def post(account: int, producer: str, number: int) -> None:
        assert number != 1 or current().retries
        is_alone = account not in running
        running.add(account)
        await asyncio.sleep(0)
        running.discard(account)
        done.append((account, producer, number, is_alone))

    async def one_by_one(producer):
        return [await post.adelay(account, producer, n) for n in range(3) for account in range(4)]

    for _ in range(2):
        await start_worker(app)
    flow = await chain(*(post.si(0, "flow", n) for n in range(3))).adelay()
    bulk = post.adelay_many((account, "bulk", n) for n in range(3) for account in range(4))
    for jobs in [*await asyncio.gather(bulk, one_by_one("a"), one_by_one("b")), [flow]]:
        for job in jobs:
            await job.aget(60)
    expected = [(key, name, n, True) for key in range(4) for name in ("a", "b", "bulk") for n in range(3)]
    assert sorted(done, key=lambda each: each[:2]) == sorted(expected + [(0, "flow", n, True) for n in range(3)])
    assert not [key for key in await app.backend.ledger.items(Groups("default").jobs) if key.startswith("o")]


async def test_a_batch_gets_through_although_others_keep_using_its_keys(app, bench, monkeypatch):
    ledger, write, rivals = app.backend.ledger, app.backend.ledger.write, []

    async def after_a_rival(writes):
        if sum(key.startswith("m:") for key in writes[-1].changes) > 2:
            rivals.append(f"rival{len(rivals)}")
            await bench.add(rivals[-1], order_key="k")
        return await write(writes)

    monkeypatch.setattr(ledger, "write", after_a_rival)
    await bench.add(*"abcdefg", order_key="k")
    listed = [each.message.id async for page in app.backend.keys.unfinished(bench.jobs, "q") for each in page]
    assert rivals
    assert [id for id in listed if id not in rivals] == list("abcdefg")


async def test_a_job_whose_entry_cannot_be_read_leaves_no_key_blocked(app, bench):
    await bench.add("first", "lost", "last", order_key="k")
    await app.backend.ledger.write([Write(Groups("q").jobs, {"s:first": b"?", "s:lost": b"?"})])
    taker = await bench.taker()
    [first] = await taker.claim(1)
    assert (first.id, await bench.state("last")) == ("first", State.SCHEDULED)
    await taker.succeed(first)
    assert await taker.ids(1) == ["last"]


async def test_a_job_that_the_store_has_lost_goes_behind_those_that_it_has(app, bench):
    await bench.add("before", delay=3600, order_key="k")
    await bench.add("lost", order_key="k", queue="other")
    [record] = await bench.jobs.get("other", ["lost"])
    record.message.queue = "q"
    await app.backend.broker._transport.send([record.message], front=True)
    await bench.add("plain")
    taker = await bench.taker()
    assert await taker.ids(1) == ["plain"]
    await bench.jobs.revoke("q", "before")
    assert await taker.ids(1) == ["lost"]


async def test_a_second_message_does_not_run_a_discarded_job_out_of_turn(app, bench):
    await bench.add("first", "second", order_key="k", discard=True)
    [record], taker = await bench.jobs.get("q", ["first"]), await bench.taker()
    [store] = await app.backend.ledger.get(Groups("q").jobs, "store")
    await taker.succeed(*await taker.claim(1))
    await taker.succeed(*await taker.claim(1))
    record.message.stamp = (store.decode(), 1)
    await app.backend.broker._transport.send([record.message], front=False)
    await bench.add("third", order_key="k")
    assert await taker.ids(1) == ["third"]
    assert await bench.record("first") is None


async def test_no_job_is_left_to_wait_in_the_memory_of_its_producer(make_app, rabbit_server):
    with pytest.raises(Unsupported, match=r"order_key.*results in memory.*sqlite:///"):
        await make_app(rabbit_server.url, results="memory://").asend("t", order_key="k")
