"""Checks what `extended_scenario` left in a store."""

import asyncio
from unittest import mock

import pytest

from bullwork import JobFailed, JobRevoked
from tests.support.waiting import auntil
from tests.upgrade.observing import as_far_as, assert_same, observe_extension
from tests.upgrade.shop import DECADES, ORDER
from tests.upgrade.shop_extension import DECISION, LARGE, NOTED

TIMEOUT = 45
VALUES = {kind: value for kind, (_, value) in NOTED.items()} | {"text": LARGE}
#: Unless a result's annotation names a tuple, a tuple was stored as a list.
RESULTS = VALUES | {
    "tuple as sequence": [1, 2],
    "nested without annotation": {"a": [[1, 2], {3}]},
}


def assert_exact(found, wanted):
    """`==` alone overlooks a time's zone and fold, the types of a collection's items, and a model's unset fields."""
    assert_same(found, wanted)
    assert repr(found) == repr(wanted)
    assert getattr(found, "model_fields_set", None) == getattr(wanted, "model_fields_set", None)


def check_that_it_reads_the_same(shop):
    frozen = shop.frozen["extension"]
    seen, found = frozen["seen"], observe_extension(shop.app, frozen["jobs"], frozen["workflows"])
    kinds = {entry["kind"] for history in seen["histories"].values() for entry in history}
    assert kinds == {"step", "sleep", "receive", "signal", "child", "enqueue"}
    # Its time was up soon after the store was written.
    seen["histories"]["durable short sleep"][-1] |= {"state": "success", "finished_at": mock.ANY}
    for part in seen:
        assert as_far_as(seen[part], found[part]) == seen[part], part
    for kind, value in RESULTS.items():
        assert_exact(shop.app.job(*frozen["jobs"][f"result {kind}"]).get(0), value)


async def finish_the_work(shop, start_worker):
    app, frozen = shop.app, shop.frozen["extension"]
    jobs = {name: app.job(*place) for name, place in frozen["jobs"].items()}
    workflows = {name: app.workflow(id) for name, id in frozen["workflows"].items()}
    await start_worker(app, queues=["extra", "extra-waiting"], concurrency=10)
    await start_worker(app, queues=["extra-fair"], concurrency=1)
    checks = [check_values, check_debounced_jobs, check_keys, check_workflows_and_error_handlers]
    checks += [check_saved_schedules, check_durable_jobs]
    await asyncio.gather(*(check(shop, jobs, workflows) for check in checks))


async def check_values(shop, jobs, workflows):
    for kind, value in VALUES.items():
        job = jobs[f"argument {kind}"]
        await job.aget(TIMEOUT)
        assert_exact(*shop.received[job.id], value)
    if "postgres" in shop.frozen:
        assert await jobs["from SQL"].aget(TIMEOUT) == await workflows["from a transaction"].aget(TIMEOUT) == 3


async def check_debounced_jobs(shop, jobs, workflows):
    add = shop.add.using(queue="extra", dedupe_key="debounced again", debounce=DECADES, debounce_max=DECADES)
    assert (await add.adelay(3, 3)).id == jobs["debounced again"].id
    for name, result in [("debounced", 4), ("debounced again", 6)]:
        assert await jobs[name].arun_now()
        assert await jobs[name].aget(TIMEOUT) == result


async def check_keys(shop, jobs, workflows):
    behind = await shop.post.adelay("scheduled", 3)
    for account in ("started", "pending"):
        await jobs[f"post {account} 2"].aget(TIMEOUT)
        assert shop.order[f"post {account}"] == [0, 0, 1, 1, 2, 2]
    assert shop.order["post scheduled"] == []
    assert await jobs["post scheduled 0"].arun_now()
    await behind.aget(TIMEOUT)
    assert shop.order["post scheduled"] == [0, 0, 1, 1, 2, 2, 3, 3]

    turns = ["a1", "a2", "a3", "b1", "b2"] if "rabbitmq" in shop.frozen else ["a1", "b1", "a2", "b2", "a3"]
    await shop.app.aget_many([job for name, job in jobs.items() if name.startswith(("fair", "vendor"))], TIMEOUT)
    assert shop.order["extra-fair"] == turns
    # The first job's place depends on whether its permit has lapsed by the time that it is recovered.
    assert sorted(shop.order["vendor"]) == sorted([*turns, "first"])
    for key in "ab":
        assert [label for label in shop.order["vendor"] if label[0] == key] == [t for t in turns if t[0] == key]


async def check_workflows_and_error_handlers(shop, jobs, workflows):
    results = {"allowing failures": [2, "never works", 4, "never works"], "own id": 3, "long": 70, "large": LARGE}
    assert {name: await workflows[name].aget(TIMEOUT) for name in results} == results
    again = await (shop.add.s(0, 0) | shop.add.s(0)).using(id="report-17").adelay()
    assert await again.aget(0) == 3
    for failing in (jobs["to fail"], workflows["to fail"]):
        with pytest.raises(JobFailed, match="never works"):
            await failing.aget(TIMEOUT)
    await jobs["to be revoked"].arevoke()
    with pytest.raises(JobRevoked):
        await jobs["to be revoked"].aget(TIMEOUT)
    await auntil(lambda: len(shop.alerts) == 4, TIMEOUT)
    assert {label: [(each.job_id, each.state) for each in failures] for label, failures in shop.alerts.items()} == {
        "task": [(jobs["to be revoked"].id, "revoked")],
        "to fail": [(jobs["to fail"].id, "failure")],
        "failed": [(jobs["failed"].id, "failure")],
        "chain": [((await workflows["to fail"].asteps())[1].id, "failure")],
    }
    assert shop.alerts["task"][0].data == {"seat": "4A"}


async def check_saved_schedules(shop, jobs, workflows):
    app, before = shop.app, shop.frozen["extension"]["seen"]["schedules"]

    async def next_run(name):
        last_id = (await app.aschedule_info(name)).last_id
        return last_id != before[name]["last_id"] and last_id

    assert await app.job(await auntil(lambda: next_run("saved often"), TIMEOUT), "extra").aget(TIMEOUT) == 42
    assert await app.workflow(await auntil(lambda: next_run("saved flow"), TIMEOUT)).aget(TIMEOUT) == 7
    paused = await app.aschedule_info("saved paused")
    assert (paused.paused, paused.last_id) == (True, None)
    assert await (await app.arun_schedule("saved paused")).aget(TIMEOUT) == ORDER


async def check_durable_jobs(shop, jobs, workflows):
    for wait in ("signal", "signal with timeout"):
        await jobs[f"durable {wait}"].asignal(DECISION, ORDER)
    # This one has been sent before, so it is dropped.
    await jobs["durable early signal"].asignal(DECISION, ORDER.model_copy(update={"note": "again"}), id="webhook-1")
    for wait in ("sleep", "backoff", "early signal"):
        assert await jobs[f"durable {wait}"].arun_now()
    for name, job in jobs.items():
        if name.startswith("durable"):
            assert_same(await job.aget(TIMEOUT), ORDER)
    assert [entry.kind for entry in await jobs["durable early signal"].ahistory()].count("signal") == 1
    assert shop.steps_run == {"reserve": 1}
