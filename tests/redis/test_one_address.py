"""A failover behind one address, as on hosted Redis: connections that are open stay with the demoted server."""

import asyncio

import pytest

from bullwork import BrokerUnavailable
from bullwork.brokers.redis.client.client import RETRY_WINDOW
from tests.support.proxy import FaultProxy
from tests.support.servers import RedisServer
from tests.support.waiting import auntil, until


class Hosted:
    def __init__(self, primary, replica, proxy):
        self.primary, self.replica, self.proxy = primary, replica, proxy
        self.url = f"redis://127.0.0.1:{proxy.port}"

    def fail_over(self):
        until(lambda: self.primary.command("INFO").get("slave0", {}).get("state") == "online")
        self.primary.command("FAILOVER")
        until(lambda: self.primary.command("INFO")["master_failover_state"] == "no-failover")
        self.primary, self.replica = self.replica, self.primary
        self.proxy.target_port = self.primary.port


@pytest.fixture
def hosted():
    with (
        RedisServer() as primary,
        RedisServer("--replicaof", "127.0.0.1", primary.port) as replica,
        FaultProxy(primary.port) as proxy,
    ):
        yield Hosted(primary, replica, proxy)


async def test_producers_workers_and_subscribers_all_follow(hosted, app_at, start_worker, runs):
    producer, operator, listener = (app_at(hosted.url) for _ in range(3))
    worker = await start_worker(app_at(hosted.url), reserve_timeout=600)
    before = [producer.send("work"), *await asyncio.gather(*(producer.asend("work") for _ in range(10)))]
    await auntil(lambda: len(runs) == 11)
    assert len(await operator.aworkers()) == 1
    async with listener.backend.bus.subscribe("news") as inbox:
        await asyncio.to_thread(hosted.fail_over)
        after = [await asyncio.to_thread(producer.send, "work"), await producer.asend("work")]
        await auntil(lambda: len(runs) == 13)
        assert sorted(runs) == sorted(job.id for job in before + after)
        await auntil(lambda: hosted.replica.command("PUBSUB", "CHANNELS") == [])
        await auntil(lambda: producer.backend.bus.has_listeners("news"))
        # The operator has only read so far, so no error has told it of the failover.
        await operator.backend.bus.publish("news", b"moved")
        assert await asyncio.wait_for(inbox.get(), 20) == b"moved"
    await worker.stop()


def test_an_address_that_stays_on_a_replica_is_an_error(hosted, app_at, monkeypatch):
    monkeypatch.setitem(RETRY_WINDOW, "", 0.05)
    with pytest.raises(BrokerUnavailable, match="replica"):
        app_at(hosted.replica.url).send("work")
