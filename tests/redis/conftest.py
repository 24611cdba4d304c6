import asyncio
from collections import Counter
from contextlib import contextmanager

import pytest

from bullwork import current
from tests.support.servers import RedisServer, free_port, make_certificate


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    certificate, port = make_certificate(tmp_path_factory.mktemp("tls")), free_port()
    files = ("--tls-cert-file", certificate.cert, "--tls-key-file", certificate.key)
    with RedisServer("--tls-port", port, *files, "--tls-ca-cert-file", certificate.ca) as server:
        server.certificate, server.tls_port = certificate, port
        yield server


@pytest.fixture
def runs():
    """The id of each job that `work` started."""
    return []


@pytest.fixture
def app_at(make_app, runs):
    def app_at(url, **options):
        app = make_app(url, **options)

        @app.task(name="work")
        async def work(value: int = 0, sleep: float = 0, fail: bool = False) -> int:
            runs.append(current().id)
            if sleep:
                await asyncio.sleep(sleep)
            if fail:
                raise RuntimeError("as asked")
            return value

        return app

    return app_at


@pytest.fixture
def assert_works(start_worker):
    """Sync and async calls, a woken worker, a result and the worker's presence: every kind of connection."""

    async def assert_works(app):
        worker = await start_worker(app)
        assert await (await app.asend("work", {"value": 1})).aget(20) == 1
        assert await asyncio.to_thread(lambda: app.send("work", {"value": 2}, countdown=0.02).get(20)) == 2
        assert [each.id for each in await app.aworkers()] == [worker.id]
        await worker.stop()

    return assert_works


@pytest.fixture
def own_server():
    """For a test that counts commands, or changes the whole server."""
    with RedisServer("--appendonly", "no") as server:
        yield server


@pytest.fixture
def calls(own_server):
    """How often the server ran each command inside the block, scripts' commands included."""

    @contextmanager
    def calls():
        own_server.command("CONFIG", "RESETSTAT")
        yield (made := Counter())
        for name, stats in own_server.command("INFO", "commandstats").items():
            made[name.removeprefix("cmdstat_")] = stats["calls"] - stats["failed_calls"]
        made["scripts"] = made["eval"] + made["evalsha"]

    return calls
