"""Transactions in handlers, in SQLAlchemy's hooks, and under load."""

import asyncio

import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from bullwork import JobFailed, current
from tests.transactions import users

ASYNC_KINDS = ["aiosqlite", "asyncpg"]


@pytest.mark.parametrize("kind", ASYNC_KINDS)
async def test_handlers_commit_rows_and_jobs_while_their_worker_writes(shop, kind, start_worker):
    @shop.app.task(queue="orders")
    async def place(order: int) -> None:
        opened = users.entered(users.KINDS[kind](shop.url))
        async with opened as user, user.rolled_back() if order % 2 else user.transaction():
            await user.delay(shop.confirm, order, id=f"order-{order}")
            await user.add_order(order)

    jobs = await place.adelay_many((order,) for order in range(20))
    await start_worker(shop.app, queues=["orders"], concurrency=10)
    await asyncio.gather(*(job.aget(120) for job in jobs))
    assert sorted(set(shop.orders())) == shop.jobs() == [*range(0, 20, 2)]


@pytest.mark.parametrize("kind", ASYNC_KINDS)
async def test_a_sync_hook_of_an_async_session(shop, kind):
    engine = create_async_engine(shop.url.replace(":", f"+{kind}:", 1))
    async with AsyncSession(engine) as session:
        enqueue = shop.confirm.using(connection=session.sync_session).delay
        sqlalchemy.event.listen(session.sync_session, "before_commit", lambda _: enqueue(1))
        async with session.begin():
            await session.execute(sqlalchemy.text("INSERT INTO orders VALUES (1)"))
    await engine.dispose()
    assert (shop.orders(), shop.jobs()) == ([1], [1])


def test_sqlalchemy_that_sends_its_own_begin_or_none(shop):
    engine = sqlalchemy.create_engine(shop.url, connect_args={"isolation_level": None})
    sqlalchemy.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    with engine.connect() as connection:
        with connection.begin_nested():
            shop.confirm.using(connection=connection).delay(1)
        connection.rollback()
    autocommit = sqlalchemy.create_engine(shop.url, isolation_level="AUTOCOMMIT")
    with autocommit.connect() as connection:
        shop.confirm.using(connection=connection).delay(2)
        assert shop.jobs() == [2]
    engine.dispose()
    autocommit.dispose()


@pytest.mark.parametrize("kind", users.ONE_FOR_EACH_DATABASE)
async def test_the_default_connection_is_for_users_calls_only(shop, user, start_worker):
    shop.app.default_connection = lambda: user.connection
    async with user.rolled_back():
        shop.confirm.delay_many((order,) for order in range(1001))
    async with user.transaction():
        workflow = (shop.confirm.s(2) | shop.confirm.s()).delay()
    assert shop.jobs() == [2]
    # The worker's async enqueue of the second step could not use this connection.
    await start_worker(shop.app)
    assert await workflow.aget(60) == 2


@pytest.mark.parametrize("kind", ASYNC_KINDS)
async def test_a_durable_job_has_its_transaction_in_a_step(shop, user, start_worker):
    async def place(order: int) -> None:
        async with user.transaction():
            await user.add_order(order)
            await user.delay(shop.confirm, order, id=f"order-{order}")

    place_once = shop.app.step(place)

    @shop.app.task(durable=True, queue="orders")
    async def fulfil(order: int, in_step: bool) -> None:
        await (place_once if in_step else place)(order)
        await current().asleep(0.01)

    await start_worker(shop.app, queues=["orders"])
    await (await fulfil.adelay(1, True)).aget(60)
    with pytest.raises(JobFailed, match="Move the whole transaction into a step"):
        await (await fulfil.adelay(2, False)).aget(60)
    assert (set(shop.orders()), shop.jobs()) == ({1}, [1])
