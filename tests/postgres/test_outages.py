"""What only PostgreSQL does to its clients. tests/chaos has the faults that every server shares."""

import asyncio
from contextlib import ExitStack, suppress

import psycopg
import pytest

from bullwork import BrokerUnavailable
from bullwork.support.bridge import cancel_and_wait, on_io_loop, run_blocking
from tests.conformance.conftest import Bench
from tests.postgres.tour import PATIENCE
from tests.support.postgres import HOST, database_of, run_sql
from tests.support.proxy import FaultProxy
from tests.support.servers import PgBouncer, PostgresServer
from tests.support.waiting import auntil, until

SESSIONS = "FROM pg_stat_activity WHERE application_name = 'bullwork' AND datname = current_database()"


async def once_available(call, *arguments):
    async def attempt():
        with suppress(BrokerUnavailable):
            return await call(*arguments)

    return await auntil(attempt, 2 * PATIENCE)


class Site:
    """A worker with one job in hand, and a caller who is waiting for its result."""

    def __init__(self, app):
        self.app, self.runs, self.gate = app, [], asyncio.Event()

        @app.task("work")
        async def work(name: str) -> str:
            self.runs.append(name)
            await self.gate.wait()
            return name

        self.work = work

    async def begin(self):
        job = await once_available(self.work.using(id="before").adelay, "before")
        self.result = asyncio.create_task(once_available(job.aget, 2 * PATIENCE))
        await auntil(lambda: self.runs, PATIENCE)

    async def assert_resumes(self):
        self.gate.set()
        assert await self.result == "before"
        job = await once_available(self.work.using(id="after").adelay, "after")
        assert await once_available(job.aget, PATIENCE) == "after"
        assert self.runs == ["before", "after"]


@pytest.fixture
def make_site(make_app, start_worker):
    async def make(url):
        site = Site(make_app(url, visibility_timeout=600))
        await start_worker(site.app, concurrency=4)
        await site.begin()
        return site

    return make


@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_a_restart(own_server, make_site, caplog, end):
    site = await make_site(own_server.url)
    await asyncio.to_thread(getattr(own_server, end))
    site.gate.set()
    await auntil(lambda: "will keep trying" in caplog.text, PATIENCE)
    await asyncio.to_thread(own_server.start)
    await site.assert_resumes()


@pytest.mark.parametrize("which", ["the pooler", "the server behind it"])
async def test_a_restart_with_a_pooler(own_server, make_site, which):
    with PgBouncer(own_server, server_login_retry=1) as pooler:
        site = await make_site(pooler.url)
        await asyncio.to_thread((pooler if which == "the pooler" else own_server).restart)
        await site.assert_resumes()


async def test_sessions_that_were_ended_while_idle_cost_the_next_caller_nothing(app, postgres_url):
    for _ in range(2):
        app.send("t", {})
        await app.asend("t", {})
        assert run_sql(postgres_url, f"SELECT bool_and(pg_terminate_backend(pid, 60000)) {SESSIONS}") == [(True,)]
    assert app.queue().counts()["pending"] == 4


async def test_a_socket_that_goes_silent_for_good(postgres_server, postgres_url, make_site, make_app):
    with FaultProxy(postgres_server.port) as proxy:
        url = postgres_server.url_of(database_of(postgres_url), port=proxy.port)
        site = await make_site(f"{url}?socket_timeout=2")
        proxy.swallow()
        proxy.heal()
        await site.assert_resumes()


@pytest.mark.parametrize("caller", ["sync", "async"])
async def test_a_call_to_a_frozen_server_ends_with_an_error(own_server, make_app, caller):
    app = make_app(f"{own_server.url}?socket_timeout=2&connect_timeout=2")

    def send():
        return app.asend("t", {}, id="a") if caller == "async" else asyncio.to_thread(app.send, "t", {}, id="a")

    await once_available(send)
    own_server.freeze()
    try:
        with pytest.raises(BrokerUnavailable):
            await asyncio.wait_for(send(), 2 * PATIENCE)
    finally:
        own_server.thaw()
    await once_available(send)


@pytest.mark.parametrize("way", ["both hosts are in the URL", "the address moves"])
async def test_a_primary_that_is_demoted(own_server, make_site, way):
    """The old primary still takes connections, and answers reads with what it last knew."""
    with own_server.standby() as standby, FaultProxy(own_server.port) as address:
        hosts = f"{HOST}:{address.port}" + (f",{HOST}:{standby.port}" if way == "both hosts are in the URL" else "")
        site = await make_site(f"postgresql://postgres@{hosts}/postgres")
        # A clean shutdown sends the standby all that there is, provided that it is connected.
        await auntil(lambda: own_server.sql("SELECT FROM pg_stat_replication WHERE state = 'streaming'"), PATIENCE)
        await asyncio.to_thread(own_server.demote)
        site.gate.set()
        accepted = address.accepted
        await auntil(lambda: address.accepted > accepted, PATIENCE)
        await asyncio.to_thread(standby.promote)
        if way == "the address moves":
            address.target_port = standby.port
        await site.assert_resumes()


async def test_a_primary_that_turns_read_only_under_open_sessions(own_server, make_site, caplog):
    """Managed services do so when the disk fills, or before a switch-over."""

    def set_read_only(value):
        with psycopg.connect(own_server.url, autocommit=True) as admin:
            admin.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            admin.execute("SELECT pg_reload_conf()")

    site = await make_site(own_server.url)
    set_read_only("on")
    await auntil(lambda: "will keep trying" in caplog.text, PATIENCE)
    with pytest.raises(BrokerUnavailable, match="read-only"):
        await site.work.adelay("refused")
    set_read_only("off")
    await site.assert_resumes()


async def test_too_many_clients(make_site, make_app, caplog):
    with PostgresServer(max_connections=12) as server, ExitStack() as others:
        site = await make_site(server.url)
        admin = others.enter_context(psycopg.connect(server.url, autocommit=True))

        def all_are_taken():
            admin.execute(f"SELECT pg_terminate_backend(pid, 60000) {SESSIONS}")
            with suppress(psycopg.OperationalError):
                while True:
                    others.enter_context(psycopg.connect(server.url))
            count = (
                "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND application_name = ''"
            )
            return admin.execute(count).fetchone() == (12,) and not admin.execute(f"SELECT {SESSIONS}").fetchall()

        await auntil(all_are_taken, PATIENCE)
        site.gate.set()
        with pytest.raises(BrokerUnavailable, match="too many clients"):
            await make_app(server.url).asend("work", {"name": "refused"})
        await auntil(lambda: "too many clients" in caplog.text, PATIENCE)
        others.close()
        await site.assert_resumes()


async def test_a_worker_that_stops_reading_in_the_middle_of_a_claim_does_not_keep_the_job(own_server, make_app):
    """The server commits only once it has sent its reply, and this one is more than the sockets' buffers take."""
    bench = Bench(make_app(own_server.url).backend)
    other = await bench.taker()
    stuck = await once_available(Bench(make_app(f"{own_server.url}?socket_timeout=2").backend).taker)
    await once_available(stuck.consumer.exchange, [], 1)
    await bench.add("large", data=b"1" * 16_000_000)
    claiming = asyncio.create_task(stuck.consumer.exchange([], 1))
    try:
        # It sends its request, and then its loop is blocked.
        await asyncio.sleep(0)
        until(lambda: "could not send data to client" in own_server.output, PATIENCE)
        [message] = until(lambda: run_blocking(on_io_loop(other.consumer.exchange([], 1))).deliveries, PATIENCE)
    finally:
        await cancel_and_wait(claiming)
        await asyncio.gather(stuck.consumer.close(), other.consumer.close())
    assert (message.id, message.redeliveries) == ("large", 0)
