import asyncio
import time

import pytest

from bullwork import BrokerUnavailable, InvalidOption, JobFailed
from bullwork.brokers.contracts import Write
from bullwork.brokers.contracts.permits import Change, Request, Rule
from bullwork.brokers.redis.client.client import RETRY_WINDOW
from bullwork.errors import BrokerRefused
from tests.redis.test_deployments import LEAST_RIGHTS
from tests.support.servers import RedisCluster
from tests.support.waiting import auntil

#: Their slots start out on three different nodes.
QUEUES = ["b", "c", "a"]


@pytest.fixture(scope="module")
def cluster():
    with RedisCluster() as cluster:
        yield cluster


def turned_away(node):
    """How many commands the node has refused because all of their keys, or some, are not there."""
    errors = node.command("INFO", "errorstats")
    return sum(errors.get(f"errorstat_{code}", {}).get("count", 0) for code in ("ASK", "TRYAGAIN"))


async def test_queues_spread_over_the_nodes_and_keep_strict_priority(cluster, app_at, start_worker, runs):
    app = app_at(cluster.url)
    jobs = {queue: await app.asend_many("work", [{}] * 5, queue=queue) for queue in reversed(QUEUES)}
    assert [len(node.command("KEYS", f"{app.namespace}:*:wait")) for node in cluster.nodes] == [1, 1, 1]
    await start_worker(app, queues=QUEUES, concurrency=3)
    await auntil(lambda: len(runs) == 15)
    assert runs == [job.id for queue in QUEUES for job in jobs[queue]]
    assert [queue.name for queue in await app.aqueues()] == sorted(QUEUES)


async def test_dead_letters_of_every_node(cluster, app_at, start_worker):
    app = app_at(cluster.url)
    worker = await start_worker(app, queues=QUEUES)
    jobs = [await app.asend("work", {"fail": True}, queue=queue) for queue in QUEUES]
    for job in jobs:
        with pytest.raises(JobFailed):
            await app.job(job.id).aget(20)
    await worker.stop()
    assert sorted(dead.queue for dead in await app.adead_letters()) == sorted(QUEUES)
    assert await app.areplay_dead_letters() == 3
    assert [(await job.ainfo()).state for job in jobs] == ["pending"] * 3


async def test_one_seed_node_and_a_confined_user_are_enough(cluster, app_at, assert_works, namespace):
    rights = f"~{namespace}:* &{namespace}:* {LEAST_RIGHTS} +cluster|slots"
    for node in cluster.nodes:
        node.command("ACL", "SETUSER", "app", "on", ">secret", "resetchannels", *rights.split())
    await assert_works(app_at(f"redis+cluster://app:secret@127.0.0.1:{cluster.nodes[1].port}"))


def test_a_cluster_needs_its_own_scheme_and_usable_braces(cluster, make_app):
    with pytest.raises(BrokerRefused, match=r"redis\+cluster://"):
        make_app(cluster.nodes[0].url, namespace="plain").send("work")
    with pytest.raises(InvalidOption, match="braces"):
        make_app(cluster.url, namespace="odd{}").send("work")


async def test_a_migration_held_half_way_under_load_loses_and_doubles_nothing(cluster, app_at, start_worker, runs):
    """It is held for longer than a lease, with jobs running in the moving queue and in one that stays."""
    app = app_at(cluster.url, visibility_timeout=1.5)
    jobs = [await app.asend("work", {"sleep": 4}, queue=queue) for queue in ("moves", "stays")]
    await start_worker(app, queues=["moves", "stays"], concurrency=10)
    await auntil(lambda: len(runs) == 2)
    for queue in ("moves", "stays"):
        await start_worker(app, queues=queue, concurrency=4)
    stop = asyncio.Event()

    async def produce(queue):
        while not stop.is_set():
            jobs.extend(await app.asend_many("work", [{"sleep": 0.005}] * 5, queue=queue))
            await asyncio.sleep(0.02)

    producers = [asyncio.create_task(produce(queue)) for queue in ("moves", "stays")]
    await auntil(lambda: len(runs) > 100)
    slot = cluster.slot_of("{moves}")
    with cluster.migrate_slot(slot) as migration:
        migration.move(migration.source.command("CLUSTER", "COUNTKEYSINSLOT", slot) // 2)
        held_until, before = time.monotonic() + 3, len(runs)
        await auntil(lambda: time.monotonic() > held_until and len(runs) > before + 50)
        assert turned_away(migration.source)
    before = len(runs)
    await auntil(lambda: len(runs) > before + 100)
    stop.set()
    await asyncio.gather(*producers)
    await asyncio.gather(*(job.aget(30) for job in jobs))
    assert sorted(runs) == sorted(job.id for job in jobs)
    assert migration.source.command("CLUSTER", "COUNTKEYSINSLOT", slot) == 0


def test_an_enqueue_gives_up_on_a_migration_that_does_not_end(cluster, app_at, monkeypatch):
    app = app_at(cluster.url, default_queue="stuck")
    app.send("work")
    with monkeypatch.context() as patch, cluster.migrate_slot(cluster.slot_of("{stuck}")):
        patch.setitem(RETRY_WINDOW, "cluster", 0.1)
        with pytest.raises(BrokerUnavailable, match="migrating"):
            app.send("work")
    assert app.queue().counts()["pending"] == 1


@pytest.mark.parametrize("tag", ["idle", "@bullwork"])
async def test_single_key_commands_and_blocked_waits_come_through_a_migration(cluster, app_at, start_worker, tag):
    app = app_at(cluster.url, default_queue="idle")
    await start_worker(app, reserve_timeout=600)
    done = await app.asend("work")
    await done.aget(20)
    later = await app.asend("work", {"value": 1}, countdown=3600)
    waiter = asyncio.create_task(later.aget(60))
    source = cluster.owner_of(cluster.slot_of("{idle}"))
    await auntil(lambda: source.command("INFO", "clients")["blocked_clients"])
    with cluster.migrate_slot(cluster.slot_of(f"{{{tag}}}")) as migration:
        migration.move(1000)
        before = turned_away(migration.source)
        calls = asyncio.gather(app.backend.jobs.logs("idle", done.id), app.backend.broker.queues(), app.aworkers())
        await auntil(lambda: turned_away(migration.source) > before)
    logs, queues, workers = await calls
    assert (logs, queues, len(workers)) == ([], ["idle"], 1)
    # The worker would otherwise sleep for ten minutes, so only its blocked wait can find these.
    assert await (await app.asend("work", {"value": 2})).aget(20) == 2
    await later.arun_now()
    assert await waiter == 1


async def test_limits_and_tagged_groups_spread_over_the_nodes(cluster, make_app):
    app = make_app(cluster.url)
    permits, ledger = app.backend.permits, app.backend.ledger
    changes = [Change("t", str(n), Rule(n + 1), (), [Request("job", "me:1", "line")]) for n in range(2000)]
    for node in cluster.nodes:
        node.command("CONFIG", "RESETSTAT")
    assert [answer.room for answer in await permits.change(changes, 60)] == list(range(2000))
    assert sum(node.command("INFO", "commandstats")["cmdstat_evalsha"]["calls"] for node in cluster.nodes) == 8

    groups = ["plain", *(f"{{{tag}}}:done" for tag in QUEUES), "in {the} middle", "{}", "{b}:more"]
    assert await ledger.write([Write(group, {"k": group.encode()}) for group in groups]) == [1] * len(groups)
    assert (await ledger.read([(group, ["k"]) for group in groups])).values == [[group.encode()] for group in groups]
    assert await ledger.items("{a}:done") == {"k": b"{a}:done"}
    for kind in ("permits", "done:ledger"):
        assert all(node.command("KEYS", f"{app.namespace}:*:{kind}") for node in cluster.nodes)
    await ledger.drop("{a}:done")
    assert await ledger.size("{a}:done") == 0
