"""Through PgBouncer in transaction mode, each statement may reach another session, and LISTEN hears nothing."""

import asyncio

import pytest

from tests.postgres.tour import PATIENCE, tour
from tests.support.servers import PgBouncer


@pytest.fixture
def app(postgres_url, pgbouncer, make_app):
    return make_app(pgbouncer.url_for(postgres_url))


async def test_everything_works_from_an_empty_database_on(app, start_worker):
    await tour(app, start_worker)


async def test_one_session_is_enough_for_all_clients(postgres_server, postgres_url, make_app, start_worker):
    with PgBouncer(postgres_server, default_pool_size=1) as pooler:
        await tour(make_app(pooler.url_for(postgres_url)), start_worker)


async def test_an_idle_worker_and_a_waiting_caller_find_out_by_themselves(
    app, make_app, pgbouncer, postgres_url, start_worker
):
    @app.task("double")
    async def double(x: int) -> int:
        return 2 * x

    await start_worker(app, reserve_timeout=3600)
    elsewhere = make_app(pgbouncer.url_for(postgres_url))
    for x in range(3):
        assert await (await elsewhere.asend("double", {"x": x})).aget(PATIENCE) == 2 * x


async def test_events_and_commands_arrive(app, make_app, pgbouncer, postgres_url, start_worker):
    elsewhere = make_app(pgbouncer.url_for(postgres_url))
    async with elsewhere.events() as events, asyncio.timeout(PATIENCE):
        worker = await start_worker(app, id="far", heartbeat_interval=0.2)
        async for event in events:
            if event.type == "worker_heartbeat":
                break
        # Commands are lossy, and the first may come before the worker has subscribed.
        while worker.is_running:
            await elsewhere.adrain_worker("far")
            await asyncio.sleep(0.2)
