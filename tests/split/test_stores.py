"""What is kept where, and what happens when the two sides disagree."""

import asyncio

import pytest
from redis import Redis

from bullwork import InvalidOption, JobNotFound, Unsupported
from bullwork.brokers.contracts import Subscriber
from tests.support.servers import RedisServer
from tests.support.waiting import auntil


def declare(app, ran=None):
    @app.task(name="echo")
    async def echo(text: str) -> str:
        if ran is not None:
            ran.append(text)
        return text.upper()

    return echo


@pytest.fixture
def stores(redis_server, rabbit_server, tmp_path):
    return {
        "redis": redis_server.url,
        "rabbitmq": rabbit_server.url,
        "sqlite": f"sqlite:///{tmp_path}/jobs.db",
        "other sqlite": f"sqlite:///{tmp_path}/results.db",
        "memory": "memory://",
    }


@pytest.mark.parametrize(
    ("broker", "store"),
    [
        ("rabbitmq", "sqlite"),
        ("rabbitmq", "memory"),
        ("sqlite", "redis"),
        ("sqlite", "other sqlite"),
        ("redis", "memory"),
    ],
)
async def test_any_broker_works_with_any_store(make_app, start_worker, stores, broker, store):
    app = make_app(stores[broker], results=stores[store])
    echo = declare(app)
    await start_worker(app, concurrency=10)
    jobs = await echo.adelay_many((f"é{n}",) for n in range(30))
    assert [await job.aget(30) for job in jobs] == [f"É{n}" for n in range(30)]
    assert await asyncio.to_thread(lambda: echo.delay("sync").get(30)) == "SYNC"
    assert (await app.queue().acounts())["success"] == 31


def test_rabbitmq_is_no_store(make_app, stores):
    with pytest.raises(InvalidOption, match="cannot keep results"):
        make_app(stores["sqlite"], results=stores["rabbitmq"]).send("t")


@pytest.mark.parametrize("broker", ["memory", "sqlite", "redis", "rabbitmq"])
async def test_results_false_is_fire_and_forget(make_app, start_worker, stores, broker):
    app, ran = make_app(stores[broker], results=False), []
    job = await declare(app, ran).adelay("a")
    worker = await start_worker(app)
    await auntil(lambda: ran == ["a"])
    await worker.stop()
    assert not any((await app.queue().acounts()).values())
    with pytest.raises(Unsupported, match="results="):
        await job.aget(1)


async def test_a_value_is_in_the_store_and_not_in_the_broker(make_app, start_worker, stores, tmp_path):
    app = make_app(stores["sqlite"], results=stores["other sqlite"])
    await start_worker(app)
    assert await (await declare(app).adelay("needle")).aget(30) == "NEEDLE"

    def holds_it(name):
        return any(b"NEEDLE" in file.read_bytes() for file in tmp_path.glob(f"{name}.db*") if "shm" not in file.name)

    assert await asyncio.to_thread(lambda: (holds_it("results"), holds_it("jobs"))) == (True, False)


@pytest.mark.parametrize("broker", ["sqlite", "rabbitmq"])
async def test_the_store_levels_off_after_the_result_ttl(make_app, start_worker, stores, namespace, broker):
    app = make_app(stores[broker], results=stores["redis"], result_ttl=0.2)
    echo = declare(app)
    await start_worker(app, concurrency=50)
    jobs = await echo.adelay_many([("a",)] * 1500)
    jobs.append(await echo.using(dedupe_key="k", dedupe_window=0.5).adelay("b"))

    async def all_gone():
        return not any(await app.backend.jobs.get("default", [job.id for job in jobs]))

    def left():
        groups = [key for key in redis.scan_iter(f"{namespace}:*-1:default*") if b"stats" not in key]
        fields = {field for key in groups for field in redis.hkeys(key)}
        return {field for field in fields if not field.startswith(b"n:")} - {b"store", b"expired", b"turn"}

    await auntil(all_gone, interval=0.1)
    with Redis.from_url(stores["redis"]) as redis:
        await auntil(lambda: not left(), message=lambda: str(left()))
    assert not any((await app.queue().acounts()).values())
    with pytest.raises(JobNotFound):
        await jobs[0].aget(1)


async def test_a_store_that_lost_its_data_loses_no_job(make_app, start_worker, rabbit_server):
    with RedisServer() as store, Redis.from_url(store.url) as redis:
        app, go_on, ran = make_app(rabbit_server.url, results=store.url), asyncio.Event(), []

        @app.task
        async def work(n: int) -> int:
            ran.append(n)
            await go_on.wait()
            return n

        jobs = await work.adelay_many([(0,), (1,)])
        jobs.append(await work.using(countdown=0.3).adelay(2))
        worker = await start_worker(app)
        await auntil(lambda: ran)
        redis.flushall()
        go_on.set()
        await auntil(lambda: len(ran) == 3)
        assert [await job.aget(30) for job in jobs] == ran == [0, 1, 2]
        await worker.stop()


async def test_a_job_from_a_producer_without_the_store_runs(make_app, start_worker, stores):
    app = make_app(stores["rabbitmq"], results=stores["redis"])
    declare(app, ran := [])
    brief = make_app(stores["rabbitmq"], results=stores["redis"], result_ttl=0.001)
    jobs = [
        await make_app(stores["rabbitmq"], results=other).asend("echo", {"text": "a"}) for other in (None, "memory://")
    ]
    # This moves the mark for jobs that were deleted on purpose past theirs.
    await (await brief.asend("echo", queue="default")).arevoke()
    await asyncio.sleep(0.01)
    await app.backend.jobs.sweep("default", 0.001)
    await start_worker(app)
    await auntil(lambda: len(ran) == 2)
    assert [await app.job(job.id).aget(30) for job in jobs] == ["A", "A"]


@pytest.mark.parametrize("countdown", [None, 0.5])
async def test_a_revoked_job_stays_revoked_after_its_record_has_expired(make_app, start_worker, stores, countdown):
    app, ran = make_app(stores["rabbitmq"], results=stores["redis"]), []
    echo = declare(app, ran)
    brief = make_app(stores["rabbitmq"], results=stores["redis"], result_ttl=0.001)
    revoked = await brief.asend("echo", {"text": "revoked"}, countdown=countdown)
    await revoked.arevoke()
    await asyncio.sleep(0.01)
    await app.backend.jobs.sweep("default", 0.001)
    with pytest.raises(JobNotFound):
        await revoked.ainfo()
    await start_worker(app)
    await (await echo.using(countdown=countdown and 2 * countdown).adelay("next")).aget(30)
    assert ran == ["next"]


async def test_dead_letters_come_in_pages_newest_first(make_app, start_worker, stores):
    app = make_app(stores["rabbitmq"], results=stores["redis"])

    @app.task
    async def broken(n: int):
        raise ValueError(n)

    await broken.adelay_many((n,) for n in range(7))
    await app.worker(burst=True).run()
    seen, cursor = [], None
    for _ in range(3):
        # Each page comes from another app, as from another process.
        page = await make_app(stores["rabbitmq"], results=stores["redis"]).queue().adead_letters(limit=3, cursor=cursor)
        seen, cursor = seen + [info.data["n"] for info in page], page.cursor
    assert (seen, cursor) == ([6, 5, 4, 3, 2, 1, 0], None)


async def test_a_tombstone_goes_once_its_message_is_long_past(make_app, stores, monkeypatch):
    async def tombstones():
        await app.backend.jobs.sweep("default", 0.001)
        return [key for key in await app.backend.ledger.items("jobs-1:default") if key.startswith("t:")]

    app = make_app(stores["rabbitmq"], results=stores["redis"], result_ttl=0.001)
    await (await app.asend("t", countdown=7200)).arevoke()
    assert len(await auntil(tombstones)) == 1
    monkeypatch.setattr("bullwork.brokers.split.change._TOMBSTONE_MARGIN", -7200)
    await (await app.asend("t", countdown=60)).arevoke()

    async def second_came_and_went():
        return len(await tombstones()) == 1 and await app.backend.ledger.get("jobs-1:default", "expired") != [None]

    await auntil(second_came_and_went)


async def test_a_job_that_ended_without_a_promise_is_kept_for_the_longest_ttl_of_its_workers(make_app, stores):
    app = make_app(stores["rabbitmq"], results=stores["redis"])
    app.backend.broker.result_ttl = None
    jobs = [await app.asend("t", queue=queue) for queue in ("served", "unserved")]
    for job in jobs:
        await job.arevoke()
    await make_app(stores["rabbitmq"], results=stores["redis"]).worker(queues="served", burst=True).run()
    for job in jobs:
        await app.backend.jobs.sweep(job.queue, 0.001)
    assert [await app.backend.jobs.get(job.queue, [job.id]) != [None] for job in jobs] == [True, False]


@pytest.mark.parametrize("broker", ["rabbitmq", "sqlite"])
async def test_redis_as_the_store_is_warned_about_as_it_is_as_the_broker(make_app, stores, broker):
    async def warnings(app):
        consumer = app.backend.broker.consumer(Subscriber(("q",), "holder", 30))
        try:
            return await consumer.open()
        finally:
            await consumer.close()

    with RedisServer() as store, Redis.from_url(store.url) as redis:
        for name, value in {"appendonly": "no", "maxmemory": "100mb", "maxmemory-policy": "allkeys-lru"}.items():
            redis.config_set(name, value)
        as_store = await warnings(make_app(stores[broker], results=store.url))
        assert len(as_store) == 2 and as_store == await warnings(make_app(store.url))
