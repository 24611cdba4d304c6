"""A timeout means that the server is silent, never that the link is slow."""

import asyncio
import time
from unittest import mock

import pytest

from bullwork import BrokerUnavailable
from bullwork.brokers.redis.client.client import RETRY_WINDOW
from tests.conformance.conftest import Bench
from tests.support.proxy import FaultProxy
from tests.support.servers import RedisServer

SIZE = 14_000_000


@pytest.fixture(params=["plain", "tls"])
def link_to(request, tls):
    """A proxy, and a URL through it with the given timeout."""
    cert, key, ca = tls.certificate
    with FaultProxy(tls.tls_port if request.param == "tls" else tls.port) as proxy:
        url = f"redis://localhost:{proxy.port}?"
        if request.param == "tls":
            url = f"rediss://localhost:{proxy.port}?ssl_ca_certs={ca}&ssl_certfile={cert}&ssl_keyfile={key}&"
        yield lambda timeout: (proxy, f"{url}socket_timeout={timeout}&socket_connect_timeout=5")


async def test_a_large_job_and_result_cross_a_slow_link(link_to, make_app, start_worker):
    """As at 10 Mbit/s with the default timeout, each transfer lasts about three timeouts."""
    # The timeout must stay above the time for which Redis itself works on such a job, also on a busy machine.
    proxy, url = link_to(0.75)
    proxy.bandwidth, app = SIZE / 2, make_app(url)

    @app.task(name="echo")
    async def echo(text: str) -> str:
        return text

    job = await asyncio.to_thread(echo.delay, "x" * SIZE)
    worker = await start_worker(app)
    assert len(await job.aget(60)) == SIZE
    assert len(await asyncio.to_thread(lambda: app.job(job.id, "default").get(60))) == SIZE
    await worker.stop()


def test_a_large_job_is_sent_once_to_a_server_that_lacks_the_script(make_app):
    with RedisServer() as server:
        make_app(server.url).send("work", {"text": "x" * SIZE})
        assert SIZE < server.command("INFO", "stats")["total_net_input_bytes"] < 1.1 * SIZE


async def test_silence_is_noticed_after_the_urls_timeout(link_to, make_app, monkeypatch):
    proxy, url = link_to(0.2)
    app = make_app(url.replace("connect_timeout=5", "connect_timeout=0.2"))
    await asyncio.gather(app.asend("work"), asyncio.to_thread(app.send, "work"))
    monkeypatch.setitem(RETRY_WINDOW, "", 0)
    proxy.swallow()
    began = time.monotonic()
    calls = asyncio.gather(app.asend("work"), asyncio.to_thread(app.send, "work"), return_exceptions=True)
    assert [type(error) for error in await calls] == [BrokerUnavailable] * 2
    assert time.monotonic() - began < 4, "it waited out the default timeout"
    proxy.heal()
    await app.asend("work")
    assert (await app.queue().acounts())["pending"] == 3


async def test_a_cancelled_call_leaves_no_reply_for_the_next(redis_server, make_app):
    with FaultProxy(redis_server.port) as proxy:
        app = make_app(f"redis://127.0.0.1:{proxy.port}")
        await app.asend("work")
        proxy.latency = 0.1
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(app.aworkers(), 0.05)
        assert (await app.queue().acounts())["pending"] == 1


async def test_a_job_keeps_its_lease_while_it_downloads(redis_server, make_app):
    near = Bench(make_app(redis_server.url).backend)
    await near.add("large", data=b'"%s"' % (b"x" * 3_000_000))
    with FaultProxy(redis_server.port, bandwidth=1_000_000) as proxy:
        far = await Bench(make_app(f"redis://127.0.0.1:{proxy.port}").backend).taker(lease=1.5)
        rival = await near.taker()
        download = asyncio.create_task(far.claim(1))
        while not download.done():
            assert await rival.recover() == 0
            await asyncio.wait([download], timeout=0.05)
        assert await far.succeed(*download.result()) == []
        await asyncio.gather(far.consumer.close(), rival.consumer.close())


async def test_silence_in_the_middle_of_a_reply_is_noticed(redis_server, make_app, monkeypatch):
    job = await make_app(redis_server.url).asend("work", {"text": "x" * SIZE})
    with FaultProxy(redis_server.port, bandwidth=2_000_000) as proxy:
        jobs = make_app(f"redis://127.0.0.1:{proxy.port}?socket_timeout=0.5").backend.jobs
        monkeypatch.setitem(RETRY_WINDOW, "", 0)
        reading = asyncio.create_task(jobs.get("default", [job.id]))
        await asyncio.wait([reading], timeout=1.5)
        assert not reading.done()
        proxy.swallow()
        with pytest.raises(BrokerUnavailable, match="no reply"):
            await asyncio.wait_for(reading, 30)


async def test_a_sync_get_with_a_timeout_reads_in_place_but_does_not_wait_there(redis_server, app_at, start_worker):
    with FaultProxy(redis_server.port) as proxy:
        app = app_at(f"redis://127.0.0.1:{proxy.port}?socket_timeout=600")
        worker = await start_worker(app)
        job = await asyncio.to_thread(app.send, "work", {"value": 1})
        await job.aget(30)
        await worker.stop()
        job = app.job(job.id, queue=job.queue)
        assert job.get() == 1
        patient = mock.patch("bullwork.brokers.redis.client.connections._MOMENT", 60)
        with patient, mock.patch("bullwork.client.job.on_some_loop", side_effect=AssertionError):
            assert job.get(30) == 1
        proxy.swallow()
        with mock.patch("bullwork.client.job.READ_ALLOWANCE", 0.01), pytest.raises(TimeoutError, match="unread"):
            job.get(0)


async def test_a_reset_connection_is_replaced_when_redis_py_lets_the_loops_own_error_out(redis_server, make_app):
    """As redis-py 5 does under uvloop."""
    app = make_app(redis_server.url)
    await app.asend("work")
    error = RuntimeError("unable to perform operation on <TCPTransport closed=True>; the handler is closed")
    for links in app.backend.broker._client.connections._loops.get().idle.values():
        for link in links:
            link.connection.send_packed_command = write = mock.AsyncMock(side_effect=error)
    assert (await (await app.asend("work")).ainfo()).state == "pending"
    write.assert_awaited_once()
