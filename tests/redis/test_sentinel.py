import asyncio
import contextlib

import pytest

from bullwork import BrokerUnavailable
from bullwork.brokers.redis.client.client import RETRY_WINDOW
from bullwork.errors import BrokerRefused
from tests.support.redis_servers import Sentinel
from tests.support.servers import RedisServer, SentinelGroup, free_port
from tests.support.waiting import auntil

BATCH = 5


@pytest.fixture(scope="module")
def group():
    with SentinelGroup() as group:
        yield group


@contextlib.asynccontextmanager
async def load_on(app):
    """Adds jobs until the block ends. Yields those whose enqueue returned."""
    jobs, stop = [], asyncio.Event()

    async def produce():
        while not stop.is_set():
            with contextlib.suppress(BrokerUnavailable):
                jobs.extend(await app.asend_many("work", [{"sleep": 0.01}] * BATCH))
            await asyncio.sleep(0.01)

    producing = asyncio.create_task(produce())
    try:
        await auntil(lambda: len(jobs) > 50)
        yield jobs
    finally:
        stop.set()
        await producing


async def drained(app):
    counts = await app.queue().acounts()
    return counts["success"] == sum(counts.values())


def test_an_unknown_service_is_refused(group, make_app):
    with pytest.raises(BrokerRefused, match="no service named 'other'"):
        make_app(group.url.replace("/main", "/other")).send("work")


async def test_a_sentinel_that_is_down_is_skipped(group, app_at, assert_works):
    await assert_works(app_at(group.url.replace("://", f"://127.0.0.1:{free_port()},")))


@pytest.mark.parametrize("knows", ["nothing", "a replica", "no sentinel commands"])
async def test_a_sentinel_that_cannot_name_the_primary_is_skipped(group, app_at, assert_works, knows):
    with RedisServer() if knows == "no sentinel commands" else Sentinel() as stray:
        if knows == "a replica":
            stray.command("SENTINEL", "MONITOR", group.service, "127.0.0.1", group.replica.port, 9)
        url = group.url.replace("://", f"://127.0.0.1:{stray.port},")
        await asyncio.to_thread(app_at(url).send, "work", queue="other")
        await assert_works(app_at(url))


async def test_an_unknown_service_is_not_refused_while_a_sentinel_is_down(group, make_app, monkeypatch):
    monkeypatch.setitem(RETRY_WINDOW, "sentinel", 0.05)
    with pytest.raises(BrokerUnavailable, match="running and reachable"):
        await make_app(group.url.replace("/main", f",127.0.0.1:{free_port()}/other")).asend("work")


async def test_sentinels_and_servers_have_their_own_credentials(group, app_at, assert_works):
    for server in group.members:
        password = ">watch" if server in group.sentinels else ">data"
        server.command("ACL", "SETUSER", "app", "on", password, "~*", "&*", "+@all")
    url = group.url.replace("://", "://app:data@") + "/2?sentinel_username=app&sentinel_password="
    await assert_works(app_at(url + "watch"))
    with pytest.raises(BrokerRefused, match="password"):
        await app_at(url + "data").asend("work")


async def test_failover_under_load(group, app_at, start_worker, runs):
    app = app_at(group.url, visibility_timeout=3)
    await start_worker(app, concurrency=10)
    async with load_on(app) as jobs:
        waiter = asyncio.create_task((await app.asend("work", {"value": 7}, countdown=3600, id="waited")).aget(90))
        await auntil(lambda: group.replica.command("EXISTS", f"{app.namespace}:default:waited"))
        await asyncio.to_thread(group.failover)
        before = len(jobs)
        await auntil(lambda: len(jobs) > before + 50)
    await app.job("waited", "default").arun_now()
    assert await waiter == 7
    await auntil(lambda: drained(app))
    # Replication is asynchronous: the one call that was in flight at the crash may be lost, or run twice.
    assert len({job.id for job in jobs} - set(runs)) <= BATCH
    assert len(runs) - len(set(runs)) <= 10


async def test_a_primary_that_is_demoted_while_alive(group, app_at, start_worker, runs):
    """Redis's FAILOVER waits for the replica, so nothing at all may be lost."""
    app = app_at(group.url, visibility_timeout=3)
    await start_worker(app, concurrency=10)
    await auntil(lambda: group.replica.command("INFO").get("master_link_status") == "up")
    async with load_on(app) as jobs:
        await asyncio.to_thread(group.hand_over)
        before = len(jobs)
        await auntil(lambda: len(jobs) > before + 50)
    await auntil(lambda: drained(app))
    assert len(runs) == len(set(runs))
    assert set(runs) >= {job.id for job in jobs}
    assert group.primary.command("ZCARD", f"{app.namespace}:default:completed") == len(runs)
