"""Keys in running workers, together with other features."""

import asyncio
import json
from collections import Counter

import pytest

from bullwork import Backoff, Signal, current
from bullwork.brokers.contracts import Feature
from tests.keys.conftest import all_succeed
from tests.properties.leftovers import everything_stored
from tests.support.processes import run_cli
from tests.support.waiting import auntil

HOUR = 3600

with_order_keys = pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis", "rabbitmq"], indirect=True)


async def test_a_job_behind_a_large_backlog_of_another_key_starts_within_a_few_jobs(app, start_worker):
    started = []

    @app.task(fair_key="customer")
    async def work(customer: str) -> None:
        started.append(customer)

    await work.adelay_many([("big",)] * 3000 + [("small",)])
    await start_worker(app, concurrency=1)
    await auntil(lambda: "small" in started, interval=0.002)
    assert started.index("small") <= 2


@pytest.mark.parametrize("limit", [{"rate_limit": "1/0.01s"}, {"max_concurrency": 1, "limit_group": "vendor"}])
async def test_a_customer_who_comes_late_passes_the_backlog_under_a_limit_for_all(app, start_worker, limit):
    started = []

    async def work(customer: str) -> None:
        started.append(customer)
        if len(started) == 10:
            await other.adelay("small")
            started.append("enqueued")

    first = app.task(name="first", fair_key="customer", **limit)(work)
    other = app.task(name="other", fair_key="customer", **limit)(work) if "limit_group" in limit else first
    await first.adelay_many([("big",)] * 200)
    await start_worker(app, concurrency=4)
    await auntil(lambda: {"small", "enqueued"} <= set(started), 60, interval=0.002)
    assert started.index("small") - started.index("enqueued") < 20


async def test_keys_leave_nothing_stored_once_they_are_idle(make_app, url, namespace, request):
    url = request.getfixturevalue("postgres_url") if url.startswith("postgres") else url
    app, ran = make_app(url, result_ttl=0.001), []

    @app.task(fair_key="customer", order_key="customer")
    async def work(customer: str) -> None:
        ran.append(customer)

    await work.adelay_many((f"one-off-{n}",) for n in range(1200))
    await app.worker(burst=True, concurrency=50).run()
    assert len(set(ran)) == len(ran) == 1200

    async def is_clean():
        await app.backend.jobs.sweep("default", 0.001)
        return not any("one-off" in line for line in everything_stored(url, namespace))

    await auntil(is_clean)


async def test_a_key_in_a_long_backoff_costs_the_other_keys_no_delivery(app, start_worker):
    ran = []

    @app.task(order_key="account", retries=1, backoff=Backoff.fixed(HOUR))
    async def post(account: str, number: int) -> None:
        ran.append((account, number))
        assert account != "stuck"

    await post.adelay_many(("stuck", n) for n in range(2000))
    *_, last = await post.adelay_many((account, n) for n in range(20) for account in "ab")
    worker = await start_worker(app)
    await last.aget(30)
    await auntil(lambda: sum(worker.counters.values()) == 41)
    assert sorted(ran, key=lambda each: each[0]) == [*((key, n) for key in "ab" for n in range(20)), ("stuck", 0)]
    assert (await app.queue().acounts())["scheduled"] == 1999


@with_order_keys
async def test_a_durable_wait_keeps_the_turn_and_an_expiry_passes_it_on(make_app, setup, start_worker):
    app, ran, go = make_app(**setup), [], Signal("go")

    @app.task(durable=True, order_key="account")
    async def first(account: str) -> None:
        await current().areceive(go)
        ran.append("first")

    @app.task
    async def other(name: str) -> None:
        ran.append(name)

    waiting = await first.adelay("a")
    expired = await other.using(order_key="a", expires=0.001).adelay("expired")
    debounced = other.using(order_key="a", dedupe_key="once", debounce=0.01)
    await debounced.adelay("replaced")
    last = await debounced.adelay("last")
    await start_worker(app)

    async def is_waiting():
        return (await waiting.ainfo()).waiting_for

    await auntil(is_waiting)
    await (await other.adelay("unordered")).aget(30)
    await waiting.asignal(go, None)
    await last.aget(30)
    assert (ran, (await expired.ainfo()).reason) == (["unordered", "first", "last"], "expired")


async def test_fairness_order_and_a_shared_limit_hold_together(app, start_worker):
    running, most, done = Counter(), Counter(), []
    options = {"fair_key": "customer", "order_key": "account", "limit_key": "customer", "limit_group": "api"}

    async def call(customer: str, account: str, number: int) -> None:
        running.update([customer, account])
        most.update(running - most)
        await asyncio.sleep(0.002)
        running.subtract([customer, account])
        assert number % 4 or current().retries
        done.append((account, number))

    tasks = [
        app.task(name=name, max_concurrency=2, retries=1, backoff=Backoff.fixed(0.01), **options)(call) for name in "xy"
    ]
    calls = [(customer, customer + account, n) for n in range(8) for customer in "ab" for account in "123"]
    jobs = [await tasks[each[2] % 2].using(priority=1 + each[2] % 3).adelay(*each) for each in calls]
    for _ in range(2):
        await start_worker(app)
    await all_succeed(jobs)
    assert sorted(done, key=lambda each: each[0]) == sorted(each[1:] for each in calls)
    assert all(count <= (2 if len(name) == 1 else 1) for name, count in most.items())


@pytest.mark.parametrize("setup", ["sqlite", "rabbitmq"], indirect=True)
async def test_a_group_shares_one_rate_until_a_deploy_removes_it(make_app, setup, start_worker):
    ran = []

    async def call(number: int) -> None:
        ran.append(number)

    old, new = make_app(**setup), make_app(**setup)
    tasks = [old.task(name=name, rate_limit="3/hour", limit_group="api")(call) for name in "xy"]
    for name in "xy":
        new.task(name=name)(call)
    jobs = [await tasks[n % 2].adelay(n) for n in range(8)]
    worker = await start_worker(old)

    async def are_held():
        counts = await old.queue().acounts()
        return (counts["success"], counts["scheduled"]) == (3, 5)

    await auntil(are_held)
    await worker.stop()
    assert len(ran) == 3
    await start_worker(new)
    await all_succeed(jobs)


@with_order_keys
@pytest.mark.parametrize("key", [None, "user"])
async def test_waiting_jobs_follow_a_deploy_that_removes_or_changes_their_key(
    make_app, setup, start_worker, monkeypatch, key
):
    monkeypatch.setattr("bullwork.limits.rekeying.MAX_BATCH", 70)
    old, new, done = make_app(**setup), make_app(**setup), []

    async def post(account: str, user: int, number: int) -> None:
        done.append((user, number))

    fair_key = "account" if Feature.FAIR_KEYS in old.backend.features else None
    before = old.task(name="post", order_key="account", fair_key=fair_key)(post)
    new.task(name="post", order_key=key)(post)
    stuck = await before.using(countdown=HOUR).adelay("a", 0, 0)
    jobs = await before.adelay_many(("a", 1 + n % 20, n) for n in range(200))
    behind = await before.using(order_key="a").adelay("a", 99, 0)
    await asyncio.gather(start_worker(new), start_worker(new))
    await all_succeed([*jobs, behind])
    assert not key or sorted(done, key=lambda each: each[0]) == sorted(done)
    info = await stuck.ainfo()
    assert (info.state, info.fair_key, info.order_key) == ("scheduled", None, key and "0")


async def test_a_call_that_is_merged_during_a_change_of_keys_decides_the_new_key(make_app, tmp_path, monkeypatch):
    old, new = (make_app(f"sqlite:///{tmp_path / 'jobs.db'}") for _ in range(2))

    async def post(account: str, user: int) -> None: ...

    debounced = old.task(name="post", order_key="account")(post).using(dedupe_key="k", debounce=HOUR)
    new.task(name="post", order_key="user")(post)
    job, rekey = await debounced.adelay("a", 1), new.backend.keys.rekey

    async def rekey_after_a_merge(messages):
        monkeypatch.setattr(new.backend.keys, "rekey", rekey)
        assert (await debounced.adelay("a", 2)).id == job.id
        await rekey(messages)

    monkeypatch.setattr(new.backend.keys, "rekey", rekey_after_a_merge)
    await new.worker(burst=True).run()
    assert (await job.ainfo()).order_key == "2"


def test_operators_see_the_largest_and_the_oldest_keys(app, url, namespace, monkeypatch):
    assert app.queue().keys() == []
    app.send("work", order_key="old\x1b[2J")
    later = app.backend.broker.clock.estimate() + 5
    monkeypatch.setattr(app.backend.broker.clock, "estimate", lambda: later)
    for n in range(1, 8):
        app.send_many("work", [{}] * (n + 1), fair_key=f"customer-{n}")
    assert [(each.key, each.waiting) for each in app.queue().keys(limit=2)] == [("customer-7", 8), ("customer-6", 7)]
    assert app.queue().keys(by="age", limit=1)[0].kind == "order"
    if url.startswith("sqlite"):
        where = ("--url", url, "--namespace", namespace)
        shown = run_cli("status", *where).stdout
        assert ("customer-7" in shown, "old" in shown, "customer-1" in shown, "\x1b" in shown) == (
            True,
            True,
            False,
            False,
        )
        assert json.loads(run_cli("status", *where, "--json").stdout)["queues"][0]["keys"][0]["waiting"] == 8


async def test_a_scheduled_run_has_its_keys(make_app, start_worker):
    app, keys = make_app("memory://"), []

    @app.task(order_key="account")
    async def report(account: int) -> None:
        keys.append((current().message.options.fair_key, current().message.options.order_key))

    await app.asave_schedule("report", report.using(fair_key="given").s(7), every=0.1)
    await start_worker(app)
    await auntil(lambda: keys)
    assert keys[0] == ("given", "7")
