"""Transactions that overlap, last long, or are on the wrong database."""

import asyncio
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from itertools import takewhile

import psycopg
import pytest

from bullwork import InvalidArguments, InvalidOption, chord, group
from bullwork.brokers.postgres.names import queue_key
from tests.support.postgres import database_of, run_sql
from tests.support.servers import PostgresServer
from tests.support.waiting import auntil
from tests.transactions import users

ONE_OF_EACH_LIBRARY = ["psycopg", "psycopg2", "asyncpg", "sqlalchemy-session-asyncpg"]


@pytest.fixture
def kind():
    return "psycopg-async"


def waiting_for_a_lock(shop):
    sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    return shop.sql(sql)[0][0]


async def test_an_open_transaction_holds_up_nobody(shop, connect, start_worker):
    @shop.app.task(max_concurrency=1)
    async def limited(order: int) -> int:
        return order

    async def enqueue_everything(connection, key):
        calls = [
            shop.confirm.s(1),
            limited.s(1),
            shop.confirm.using(numbered=True).s(1),
            shop.confirm.using(dedupe_key=key, id=key).s(1),
            shop.confirm.using(countdown=0.01).s(1),
            (shop.confirm.s(1) | shop.confirm.s()).using(id=key),
            chord([], shop.total.s()) | shop.confirm.si(1),
        ]
        return [await call.using(connection=connection).adelay() for call in calls]

    await start_worker(shop.app, queues=["default", "reports"])
    slow, quick = await connect(), await connect()
    async with slow.transaction(), asyncio.timeout(120):
        late = await enqueue_everything(slow.connection, "slow")
        async with quick.transaction():
            others = await enqueue_everything(quick.connection, "quick")
        others += await enqueue_everything(None, "plain")
        assert [await each.aget() for each in others] == [1] * len(others)
    assert [await each.aget(60) for each in late] == [1] * len(late)


@pytest.mark.parametrize("first_commits", [False, True])
@pytest.mark.parametrize("option", ["id", "dedupe_key", "workflow id"])
async def test_the_same_key_in_two_open_transactions(shop, connect, option, first_commits):
    async def enqueue(user, order):
        call = group(shop.confirm.s(order)) if option == "workflow id" else shop.confirm.s(order)
        return await call.using(connection=user.connection, **{option.split()[-1]: "order-17"}).adelay()

    first, second = await connect(), await connect()
    async with second.transaction():
        async with first.transaction() if first_commits else first.rolled_back():
            original = await enqueue(first, 1)
            repeat = asyncio.create_task(enqueue(second, 2))
            await auntil(lambda: waiting_for_a_lock(shop))
        assert (await repeat == original) is (first_commits or option != "dedupe_key")
    assert shop.jobs() == [1 if first_commits else 2]


async def test_an_invalid_call_leaves_the_transaction_usable(shop, user):
    async with user.transaction():
        await user.add_order(1)
        with pytest.raises(InvalidArguments):
            await user.delay(shop.confirm, "one")
        with pytest.raises(InvalidOption):
            await user.delay(shop.confirm, 1, dedupe_key="a\0b")
        await user.delay(shop.confirm, 1)
    assert (shop.orders(), shop.jobs()) == ([1], [1])


async def test_a_countdown_counts_from_the_call(shop, user):
    async with user.transaction():
        await user.execute("SELECT pg_sleep(0.3)")
        before = datetime.now(UTC)
        job = await user.delay(shop.confirm, 1, countdown=3600)
    assert job.info().eta >= before + timedelta(seconds=3600 - 0.01)


async def test_a_key_that_an_open_transaction_met_or_took_over_holds_up_no_worker(shop, user, start_worker):
    lapsed = shop.confirm.using(dedupe_key="lapsed", dedupe_window=0.5).delay(1)
    taken = shop.confirm.using(dedupe_key="taken", id="first", countdown=3600).delay(2)
    await start_worker(shop.app)
    await lapsed.aget(60)
    async with user.transaction():
        assert await user.delay(shop.confirm, 3, dedupe_key="taken") == taken
        assert await user.delay(shop.confirm, 3, id="first") == taken

        async def takes_over():
            return await user.delay(shop.confirm, 4, dedupe_key="lapsed") != lapsed

        await auntil(takes_over)
        shop.sql("SELECT bullwork.tidy()")
        await taken.arun_now()
        assert await taken.aget(60) == 2


async def test_serializable_transactions_do_not_conflict_over_plain_jobs(shop, connect):
    shop.confirm.delay(0)
    both = [await connect(), await connect()]
    async with both[0].transaction(), both[1].transaction():
        for user in both:
            await user.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        for order, user in enumerate(both * 2, 1):
            await user.delay(shop.confirm, order)
    assert shop.jobs() == [0, 1, 2, 3, 4]


async def test_old_snapshots_do_not_conflict_with_workers_or_each_other(shop, connect, start_worker):
    both = [await connect(), await connect()]
    async with both[0].transaction(), both[1].transaction():
        # Their snapshots are older than the queue's tables.
        for user in both:
            await user.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            await user.execute("SELECT 1")
        await start_worker(shop.app)
        handles = []
        for user in both * 2:
            assert await (await group(shop.confirm.s(1)).adelay()).aget(60) == [1]
            handles.append(await user.delay(shop.confirm, 1))
            handles.append(await (shop.confirm.s(1) | shop.confirm.s()).using(connection=user.connection).adelay())
    assert [await each.aget(60) for each in handles] == [1] * 8


@pytest.mark.parametrize("kind", ONE_OF_EACH_LIBRARY)
async def test_another_database_is_refused_and_its_transaction_goes_on(shop, connect, make_app, postgres_server):
    await (await connect()).delay(shop.confirm, 1)
    other = postgres_server.new_database()
    try:
        user = await connect(other)
        for has_a_queue in (False, True):
            if has_a_queue:
                make_app(other).queue().counts()
            async with user.transaction():
                with pytest.raises(InvalidOption, match=f"{database_of(other)}.*no worker would see"):
                    await user.delay(shop.confirm, 2)
                await user.execute("SELECT 1")
        assert run_sql(other, "SELECT count(*) FROM bullwork.jobs") == [(0,)]
    finally:
        postgres_server.drop_database(other)


@pytest.mark.parametrize("kind", ["psycopg"])
def test_a_database_of_the_same_name_on_another_server_and_a_restart(make_app, postgres_server, kind):
    with PostgresServer() as server:
        app = make_app(server.url)
        with psycopg.connect(postgres_server.url) as connection, pytest.raises(InvalidOption, match="another server"):
            app.send("confirm", connection=connection)
        for _ in range(2):
            with psycopg.connect(server.url) as connection:
                job = app.send("confirm", connection=connection)
            assert job.info().state == "pending"
            server.restart()


def test_connections_to_the_other_kind_of_database(shop, make_app, tmp_path):
    sqlite_url = f"sqlite:///{tmp_path / 'shop.db'}"
    with users.sqlite(sqlite_url) as on_sqlite, users.psycopg_(shop.url) as on_postgres:
        for app, user in [(shop.app, on_sqlite), (make_app(sqlite_url), on_postgres)]:
            with pytest.raises(InvalidOption, match="no worker would see"):
                app.send("confirm", connection=user.connection)


@pytest.mark.parametrize("kind", ["psycopg"])
async def test_through_pgbouncer_in_any_encoding_and_search_path(shop, connect, pgbouncer):
    user = await connect(pgbouncer.url_for(shop.url), client_encoding="latin1", prepare_threshold=None)
    async with user.transaction():
        await user.execute("SET LOCAL search_path = ''")
        job = await user.delay(shop.confirm, 1, "😀", dedupe_key="é", queue="café")
    assert job.info().data["note"] == "😀"


def test_the_commits_of_32_writers_do_not_queue_behind_notifications(shop):
    """Commits that notify go one at a time, under a lock on the whole server. So at most one in 20 ms may."""
    channel = queue_key(shop.app.namespace, "default").channel("ready")
    with ExitStack() as stack:
        listener = stack.enter_context(psycopg.connect(shop.url, autocommit=True))
        listener.execute(f"LISTEN {channel}")
        writers = [stack.enter_context(psycopg.connect(shop.url)) for _ in range(32)]
        began = [writer.execute("SELECT now()").fetchone()[0] for writer in writers]
        for order, writer in enumerate(writers):
            shop.confirm.using(connection=writer).delay(order)
        for writer in writers:
            writer.commit()
        shop.sql(f"NOTIFY {channel}, 'that is all'")
        with closing(listener.notifies(timeout=60)) as notifications:
            heard = list(takewhile(lambda each: not each.payload, notifications))
    assert 1 <= len(heard) <= (max(began) - min(began)) / timedelta(milliseconds=20) + 2
    assert shop.jobs() == [*range(32)]
