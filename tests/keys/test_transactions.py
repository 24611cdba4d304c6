"""Keyed jobs that are enqueued in a user's transaction."""

import random
import sqlite3
import threading
from contextlib import closing

import psycopg
import pytest

from tests.keys.conftest import all_succeed
from tests.support.waiting import auntil


@pytest.fixture
def ran():
    return []


def ordered_task(app, ran):
    @app.task(order_key="account", fair_key="account")
    async def post(account: str, number: int) -> None:
        ran.append((account, number))

    return post


async def test_an_open_transaction_blocks_nobody_and_its_job_runs_after_the_commit(
    make_app, postgres_server, start_worker, ran
):
    app = make_app(postgres_server.url)
    post = ordered_task(app, ran)
    ahead = await post.adelay("a", 1)
    with psycopg.connect(postgres_server.url) as rolled_back, psycopg.connect(postgres_server.url) as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        post.using(connection=rolled_back).delay("a", 0)
        # The job that it would wait for has gone by the time it commits.
        late = post.using(connection=connection).delay_many([("a", 3), ("a", 4)])
        await start_worker(app)
        await all_succeed([ahead, await post.adelay("a", 2)])
        late += post.using(connection=connection).delay_many([("a", 5)])
        rolled_back.rollback()
    await all_succeed(late)
    assert ran == [("a", number) for number in range(1, 6)]


async def test_commits_that_race_with_endings_leave_no_key_blocked(make_app, postgres_server, start_worker, ran):
    app = make_app(postgres_server.url)
    post = ordered_task(app, ran)

    def produce(account):
        dice = random.Random(account)
        with psycopg.connect(postgres_server.url) as connection:
            for number in range(60):
                post.using(connection=connection).delay(account, number)
                connection.execute("SELECT pg_sleep(%s)", [dice.random() / 200])
                connection.commit()

    for _ in range(2):
        await start_worker(app)
    threads = [threading.Thread(target=produce, args=[account]) for account in "abc"]
    for thread in threads:
        thread.start()
    await auntil(lambda: len(ran) == 180 and not any(thread.is_alive() for thread in threads), 60)
    assert sorted(ran, key=lambda each: each[0]) == [(account, number) for account in "abc" for number in range(60)]


async def test_sqlite_keeps_the_order_of_what_was_committed(make_app, tmp_path, ran):
    app = make_app(f"sqlite:///{tmp_path}/shop.db")
    post = ordered_task(app, ran)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        for number, end in enumerate([connection.rollback, connection.commit, connection.commit]):
            post.using(connection=connection).delay("a", number)
            end()
    assert (await app.queue().acounts())["pending"] == 1
    await app.worker(burst=True).run()
    assert ran == [("a", 1), ("a", 2)]
