"""What workers ask of the server: connections, statements and locks."""

import asyncio
import random
import time

import pytest

from bullwork import chain, chord, current
from tests.postgres.tour import PATIENCE
from tests.support.postgres import run_sql
from tests.support.servers import PostgresServer
from tests.support.waiting import auntil


@pytest.fixture(scope="module")
def postgres_server():
    with PostgresServer(log_statement="all", log_connections="on", log_line_prefix="%d %a: ") as server:
        yield server


def logged(server, url, text):
    """The lines that have this text, of those about the database."""
    database = url.rpartition("/")[2]
    return sum(line.startswith(database) and text in line for line in server.output.splitlines())


async def test_a_worker_at_concurrency_1000_holds_six_connections(app, postgres_server, postgres_url, start_worker):
    running, all_are_running = set(), asyncio.Event()

    @app.task("child")
    def child(x: int) -> None:
        grandchild.delay(x)

    @app.task("grandchild", max_concurrency=50)
    async def grandchild(x: int) -> None: ...

    @app.task("parent")
    async def parent(x: int) -> None:
        running.add(x)
        if len(running) == 1000:
            all_are_running.set()
        await all_are_running.wait()
        current().progress(x)
        if x % 5 == 0:
            await child.adelay(x)

    async def all_are_done():
        return (await app.queue().acounts())["success"] == 1400

    await parent.adelay_many((x,) for x in range(1000))
    await start_worker(app, concurrency=1000, visibility_timeout=600)
    await auntil(all_are_done, 2 * PATIENCE, interval=0.2)
    # Idle connections are kept, so these are the most that it had. On a stalled machine it may have replaced some.
    sessions = "SELECT FROM pg_stat_activity WHERE application_name = 'bullwork' AND datname = current_database()"
    await auntil(lambda: 0 < len(run_sql(postgres_url, sessions)) <= 6)
    assert 0 < logged(postgres_server, postgres_url, "connection authorized") < 50


async def test_a_notification_alone_wakes_an_idle_consumer(bench, app, postgres_url, monkeypatch):
    monkeypatch.setattr("bullwork.brokers.postgres.waiting.IdleWaiter._poll", lambda _: asyncio.sleep(3600))
    taker = await bench.taker()
    waiting = asyncio.create_task(taker.consumer.wait(3600))

    def enqueue_until_heard():
        # The first may come before the LISTEN.
        run_sql(postgres_url, "SELECT bullwork.enqueue('t', queue => 'q', namespace => %s)", [app.namespace])
        return waiting.done()

    await auntil(enqueue_until_heard, PATIENCE)
    await waiting


async def test_an_idle_worker_asks_little(app, postgres_server, postgres_url, start_worker):
    await start_worker(app, queues=[f"queue{number}" for number in range(100)])

    async def is_quiet():
        began, before = time.monotonic(), logged(postgres_server, postgres_url, "execute")
        await asyncio.sleep(2)
        asked = logged(postgres_server, postgres_url, "execute") - before
        return 0 < asked < 10 * (time.monotonic() - began)

    # Its polls start 2 ms apart, and slow down.
    await auntil(is_quiet, PATIENCE)


@pytest.mark.timeout(400)
async def test_processes_that_share_rows_never_deadlock(postgres_server, postgres_url, make_app, start_worker):
    """A deadlock would be retried, so only the server's log can show one."""
    dice = random.Random(1)

    def declare():
        app = make_app(postgres_url, visibility_timeout=600, result_ttl=600)

        @app.task("step")
        async def step(x: int) -> int:
            current().log("a line")
            return x

        @app.task("limited", max_concurrency=2, limit_key="key")
        async def limited(x: int, key: int) -> int:
            return x

        @app.task("total")
        async def total(values: list[int]) -> int:
            return sum(values)

        return app

    async def produce(app):
        step, limited, total = (app.tasks[name] for name in ("step", "limited", "total"))
        workflows = []
        for _ in range(6):
            queues = dice.choices(["a", "b"], k=10)
            legs = [chain(step.s(x).using(queue=queue), limited.s(key=x % 3)) for x, queue in enumerate(queues)]
            workflows.append(await chord(legs, total.s()).adelay())
            for job in await limited.using(queue=queues[0]).adelay_many((x, x % 3) for x in range(10)):
                if dice.random() < 0.3:
                    await job.arevoke()
            await step.using(dedupe_key="shared").adelay(0)
        return [await workflow.aget(4 * PATIENCE) for workflow in workflows]

    for queues in (["a", "b", "default"], ["default", "b", "a"], ["b", "default", "a"]):
        await start_worker(declare(), queues=queues, concurrency=20)
    assert await asyncio.gather(*(produce(declare()) for _ in range(3))) == [[45] * 6] * 3
    assert logged(postgres_server, postgres_url, "deadlock detected") == 0
