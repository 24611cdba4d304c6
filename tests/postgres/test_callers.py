"""Threads, event loops and forked children share one app, and its few connections."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg

from tests.core.test_tasks import FORKING


def test_calls_work_in_parent_and_children_after_a_fork(postgres_server, namespace):
    command = [sys.executable, "-c", FORKING, postgres_server.url, namespace]
    assert subprocess.check_output(command, text=True, timeout=120) == "[0, 0, 0] 34\n"


def test_a_loop_that_holds_every_spare_connection_starves_no_caller_that_it_waits_for(app):
    async def crowd():
        await asyncio.gather(*(app.asend("t") for _ in range(20)))

    async def main():
        await crowd()
        suspended = asyncio.ensure_future(crowd())
        for _ in range(3):
            await asyncio.sleep(0)
        # These block the loop while its calls are in flight.
        app.send("t")
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: (asyncio.run(crowd()), app.send("t")), range(4)))
        await suspended

    asyncio.run(main())
    assert app.queue().counts()["pending"] == 6 * 20 + 5


async def test_producers_that_wait_for_an_open_transactions_id_let_others_pass(app, postgres_url):
    await app.asend("t")
    with psycopg.connect(postgres_url) as connection:
        app.send("t", id="same", connection=connection)
        waiting = asyncio.gather(*(app.asend("t", id="same") for _ in range(4)))
        await asyncio.sleep(0)
        await app.asend("t")
        assert not waiting.done()
        connection.rollback()
        await waiting
    assert (await app.queue().acounts())["pending"] == 3


async def test_cancelled_calls_leave_the_connections_usable(app):
    for turns in range(8):
        calls = [asyncio.ensure_future(app.queue().acounts()) for _ in range(6)]
        for _ in range(turns):
            await asyncio.sleep(0)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        await asyncio.gather(*(app.asend("t") for _ in range(6)))
    assert (await app.queue().acounts())["pending"] == 48
