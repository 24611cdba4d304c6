"""Today's code opens the stores that the released code wrote, sees in them what that saw, and finishes the work."""

import asyncio
import contextlib
from datetime import date
from decimal import Decimal
from unittest import mock

import pytest

from bullwork import JobFailed, JobRevoked, stats
from tests.support.servers import RedisServer
from tests.support.waiting import auntil
from tests.upgrade import dumps, extension_checks, growing
from tests.upgrade.observing import as_far_as, assert_same, observe, plain
from tests.upgrade.shop import KINDS, MOMENT, ORDER, Size, Visit, build
from tests.upgrade.shop_extension import extend

TIMEOUT = 45


@pytest.fixture
async def shop(request, tmp_path):
    """The application on a restored store. A store that is `grown` has fields that today's code does not know."""
    (name, _, is_grown), urls = request.param.partition(" "), {}
    frozen = dumps.load(name)
    if is_grown:
        growing.grow_servers(frozen)
    with contextlib.ExitStack() as stack:
        if "sqlite" in frozen["setup"]:
            dumps.restore_sqlite(name, tmp_path / "bullwork.db", frozen["written_at"])
            if is_grown:
                growing.grow_sqlite(tmp_path / "bullwork.db")
            urls["sqlite"] = f"sqlite:///{tmp_path / 'bullwork.db'}"
        if "rabbitmq" in frozen:
            # The names of the queues are fixed, so a store's second copy needs a virtual host of its own.
            rabbit = request.getfixturevalue("rabbit_server")
            urls["rabbitmq"] = rabbit.add_vhost(f"{name}-grown") if is_grown else rabbit.url
            await dumps.restore_rabbitmq(urls["rabbitmq"], frozen["rabbitmq"])
        if "redis" in frozen:
            server = stack.enter_context(RedisServer())
            dumps.restore_redis(stack.enter_context(server.client()), frozen["redis"])
            urls["redis"] = server.url
        if "cluster" in frozen:
            cluster = request.getfixturevalue("redis_cluster")
            dumps.restore_redis(stack.enter_context(cluster.client()), frozen["cluster"])
            urls["cluster"] = cluster.url
        if "postgres" in frozen:
            urls["postgres"] = request.getfixturevalue("postgres_url")
            dumps.restore_postgres(urls["postgres"], frozen["postgres"], frozen["written_at"])
        shop = build(*(urls.get(kind, kind) for kind in frozen["setup"]), namespace=name)
        stack.callback(shop.app.close)
        if "extension" in frozen:
            extend(shop)
        shop.frozen = frozen
        shop.jobs = {name: shop.app.job(*place) for name, place in frozen["jobs"].items()}
        shop.workflows = {name: shop.app.workflow(id) for name, id in frozen["workflows"].items()}
        yield shop


@pytest.mark.parametrize(
    "shop", ["sqlite", "redis", "split", "rabbitmq", "sqlite grown", "redis grown", "rabbitmq grown"], indirect=True
)
async def test_a_released_store_opens_whole_and_its_work_is_finished(shop, start_worker):
    await asyncio.to_thread(check_that_it_reads_the_same, shop)
    await check_statistics(shop)
    await finish_the_work(shop, start_worker)


@pytest.mark.parametrize(
    "shop", [f"{name}-8b0cb6f" for name in ("sqlite", "redis", "cluster", "postgres", "rabbitmq")], indirect=True
)
async def test_a_store_with_the_formats_of_8b0cb6f_opens_whole_and_its_work_is_finished(shop, start_worker):
    await asyncio.to_thread(check_that_it_reads_the_same, shop)
    await asyncio.to_thread(extension_checks.check_that_it_reads_the_same, shop)
    await check_statistics(shop)
    await asyncio.gather(finish_the_work(shop, start_worker), extension_checks.finish_the_work(shop, start_worker))


async def finish_the_work(shop, start_worker):
    await check_that_keys_and_ids_are_taken(shop)
    await start_worker(shop.app, queues=["default", "waiting", "crashy", "paused"], concurrency=10)
    await start_worker(shop.app, queues=["ordered"], concurrency=1)
    await check_arguments(shop)
    await check_order(shop)
    await check_interrupted_jobs(shop)
    await check_throttled_jobs(shop)
    await check_workflows(shop)
    await check_schedules(shop)
    await check_jobs_that_wait_for_an_operator(shop)
    await check_dead_letters(shop)
    await check_that_each_job_ran_once_or_was_over(shop)


def check_that_it_reads_the_same(shop):
    seen, found = shop.frozen["seen"], observe(shop.app, shop.frozen["jobs"], shop.frozen["workflows"])
    states = {job["state"] for job in seen["jobs"].values()}
    assert states == {"pending", "scheduled", "started", "retry", "success", "failure", "revoked"}
    # The ETA of a job that waits under a rate limit is an estimate, which counts from the present.
    for name in seen["jobs"]:
        if name.startswith("metered") and shop.frozen["release"] != "cbe4747":
            del seen["jobs"][name]["eta"]
    for part in seen:
        assert as_far_as(seen[part], found[part]) == seen[part], part
    for kind, (_, value) in KINDS.items():
        assert_same(shop.jobs[f"result {kind}"].get(0), value)


async def check_statistics(shop):
    """They cover the last day, so they are read as of the day when they were written."""
    ledger, known = shop.app.backend.ledger, shop.frozen["statistics"]
    read = ledger.read

    async def read_back_then(requests):
        reading = await read(requests)
        reading.now = known["series"]["points"][-1]["start"] + known["series"]["points"][-1]["seconds"]
        return reading

    with mock.patch.object(ledger, "read", read_back_then):
        tasks, series = await stats.atasks(shop.app, "day"), await stats.aseries(shop.app, "day")
    assert as_far_as(known["tasks"], plain(tasks)) == known["tasks"]
    assert [point.success for point in series.points] == [point["success"] for point in known["series"]["points"]]
    assert sum(task.success for task in tasks) > len(KINDS)


async def check_that_keys_and_ids_are_taken(shop):
    add, jobs = shop.add, shop.jobs
    for key, name in [("window", "key in window"), ("scheduled", "scheduled"), ("started", "started")]:
        assert (await add.using(dedupe_key=key).adelay(0, 0)).id == jobs[name].id
    assert (await add.using(dedupe_key="pending", queue="waiting").adelay(0, 0)).id == jobs["key pending"].id
    assert (await add.using(dedupe_key="free").adelay(0, 0)).id != jobs["key free"].id
    assert await (await add.using(id="order-17").adelay(0, 0)).aget(0) == 8
    assert int((await add.using(numbered=True).adelay(0, 0)).id) > int(jobs["numbered"].id)


async def check_arguments(shop):
    wanted = {f"argument {kind}": (value,) for kind, (_, value) in KINDS.items()} | {
        "defaults omitted": (1, 5, MOMENT, Size.LARGE),
        "defaults given": (1, 2, MOMENT, Size.SMALL),
        "variadic": (1, (date(2020, 1, 2), date(2020, 1, 3)), True, {"tea": Decimal("2.50")}),
        "variadic empty": (1, (), False, {}),
        "untyped": ([1], {"a": None}, (3, "4"), {"more": 5.5}),
        "raw": ([Visit("/", MOMENT)],),
    }
    for name, arguments in wanted.items():
        await shop.jobs[name].aget(TIMEOUT)
        for found, argument in zip(shop.received[shop.jobs[name].id], arguments, strict=True):
            assert_same(found, argument)
    assert await shop.jobs["headers"].aget(TIMEOUT) == {"tenant": "ü"}


async def check_order(shop):
    await shop.jobs["ordered third"].aget(TIMEOUT)
    ahead = [] if "rabbitmq" in shop.frozen else ["high", "low lifo", "low", "low too", "lifo"]
    assert shop.order["ordered"] == [*ahead, "first", "second", "third"]


async def check_interrupted_jobs(shop):
    jobs = shop.jobs
    assert await jobs["started"].aget(TIMEOUT) == 4
    assert (await jobs["started"].ainfo()).redeliveries == 1
    assert await jobs["started"].alogs() == ["before the upgrade: ü", "after the upgrade"]
    assert (await shop.add.using(dedupe_key="started").adelay(0, 0)).id != jobs["started"].id
    assert [await jobs[f"suspect {n}"].aget(TIMEOUT) for n in range(3)] == [0, 1, 2]
    assert sorted([(await jobs[f"suspect {n}"].ainfo()).redeliveries for n in range(3)]) == [3, 3, 4]
    for name, reason in [("started and revoked", "revoked"), ("expires", "expired")]:
        with pytest.raises(JobRevoked):
            await jobs[name].aget(TIMEOUT)
        assert (await jobs[name].ainfo()).reason == reason
    assert await jobs["due"].aget(TIMEOUT) == 6
    assert await jobs["key pending"].aget(TIMEOUT) == 4


async def check_throttled_jobs(shop):
    for customer in ("acme", "zenith"):
        for page in range(4):
            assert await shop.jobs[f"one at a time {customer} {page}"].aget(TIMEOUT) == page
        # The first lost its permit with its worker, and takes a new place in line.
        assert [page for page in shop.order[f"one at a time {customer}"] if page] == [1, 2, 3]
        assert shop.most_at_once[customer] == 1
        metered = [shop.jobs[f"metered {customer} {page}"] for page in range(5)]
        assert [await job.aget(TIMEOUT) for job in metered] == [0, 1, 2, 3, 4]
        assert shop.order[f"metered {customer}"] == [2, 3, 4]
    # What was spent of a rate before the upgrade is still spent, and only for its own key.
    spent, other = await shop.welcome.adelay("acme"), await shop.welcome.adelay("zenith")
    await other.aget(TIMEOUT)
    await auntil(lambda: is_in(spent, "scheduled"))
    assert await is_in(shop.jobs["welcome again"], "scheduled")


async def is_in(job, state):
    return (await job.ainfo()).state == state


async def check_workflows(shop):
    results = {"succeeded": 6, "chain": 13, "group": [2, 5, 7], "chord": 14, "nested": 134, "typed": ORDER}
    interrupted = {name: result for name, result in [("unfollowed", 7), ("unstarted", 9)] if name in shop.workflows}
    for name, result in (results | {"ignoring": 8} | interrupted).items():
        assert_same(await shop.workflows[name].aget(TIMEOUT), result)
    for name in ("revoked", "rejected"):
        with pytest.raises(JobRevoked):
            await shop.workflows[name].aget(TIMEOUT)


async def check_schedules(shop):
    before = shop.frozen["seen"]["schedules"]

    async def next_run(name):
        [info] = [info for info in await shop.app.aschedules() if info.name == name]
        return info.active and info.last_id != before[name]["last_id"] and info.last_id

    headers = await shop.app.job(await auntil(lambda: next_run("often")), "default").aget(TIMEOUT)
    assert headers["schedule"] == "often"
    assert await shop.app.workflow(await auntil(lambda: next_run("flow"))).aget(TIMEOUT) == 6


async def check_jobs_that_wait_for_an_operator(shop):
    jobs = shop.jobs
    assert await is_in(jobs["paused"], "pending")
    await shop.app.queue("paused").aresume()
    assert await jobs["paused"].aget(TIMEOUT) == 9
    for name in ("scheduled", "retry", "last retry"):
        assert await jobs[name].arun_now()
    assert await jobs["scheduled"].aget(TIMEOUT) == 5
    assert await jobs["retry"].aget(TIMEOUT) == 5
    assert await jobs["retry"].alogs() == ["attempt 0", "attempt 1", "attempt 2"]
    with pytest.raises(JobFailed, match="never works"):
        await jobs["last retry"].aget(TIMEOUT)
    info = await jobs["last retry"].ainfo()
    assert (info.reason, len(info.attempts)) == ("retries_exhausted", 2)


async def check_dead_letters(shop):
    resumed = {"failed chain": 13, "failed group": [2, 3], "failed chord": 9}
    for name in resumed:
        with pytest.raises(JobFailed, match="down at attempt 0"):
            await shop.workflows[name].aget(TIMEOUT)
    assert await shop.app.areplay_dead_letters(task="shop.flaky") == 5
    assert [await shop.jobs[name].aget(TIMEOUT) for name in ("dead", "dead after retries")] == [1, 2]
    assert {name: await shop.workflows[name].aget(TIMEOUT) for name in resumed} == resumed
    assert await shop.app.adelete_dead_letters(queue="default") == 2


async def check_that_each_job_ran_once_or_was_over(shop):
    seen = shop.frozen["seen"]
    never = {shop.jobs[name].id for name in ("started and revoked", "expires", "welcome again", "dead invalid")}
    for job in [*seen["jobs"].values(), *(step for steps in seen["steps"].values() for step in steps)]:
        is_over = job["state"] in ("success", "revoked") or job["id"] in never
        if job["reason"] != "skipped":
            assert shop.runs[job["id"]] == (0 if is_over else 1), job


@pytest.mark.parametrize("shop", ["rabbitmq-alone"], indirect=True)
async def test_released_messages_without_a_store_are_finished(shop, start_worker):
    app, ids = shop.app, {name: job.id for name, job in shop.jobs.items()}
    known = shop.frozen["dead letters"]
    assert as_far_as(known, plain(await app.adead_letters())) == known
    await start_worker(app, queues=["default", "paused"], concurrency=4)
    await auntil(lambda: all(ids[name] in shop.received for name in ("started", "argument model", "due")), TIMEOUT)
    assert shop.received[ids["argument model"]] == (ORDER,)
    assert ids["paused"] not in shop.received
    await app.queue("paused").aresume()
    assert await app.areplay_dead_letters() == 2
    await auntil(lambda: len(shop.runs) == len(ids) - 1, TIMEOUT)
    assert shop.runs == {id: 1 for name, id in ids.items() if name != "scheduled"}
    assert (await app.queue().acounts())["scheduled"] == 1
