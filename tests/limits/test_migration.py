"""Backlogs and counted starts in the ledger's format 1 are carried over. tests/upgrade has whole stores."""

import asyncio
import itertools
import json
import math
import time
from unittest import mock

import pytest

from bullwork import BrokerUnavailable
from bullwork.brokers.contracts import Feature, Write
from bullwork.limits import migration
from bullwork.model.message import Message
from tests.support.jobs import reaches
from tests.support.waiting import auntil

DAY = 86_400
GROUP, BACKLOGS = "limit-1:call:", "limits-waiting-1"


@pytest.fixture
def declare(app, monkeypatch):
    monkeypatch.setattr(migration, "MAX_BATCH", 4)

    def declare(**options):
        ran = []

        @app.task(**{"name": "call", **options})
        async def call(n: int):
            ran.append(n)

        return ran

    return declare


async def park(app, count, starts=(), **damage):
    """The ETAs run against the order of the tickets, which is the one that counts."""
    now, ids = time.time(), [f"job-{n}" for n in range(count)]
    await app.backend.broker.enqueue(
        [Message(id, "call", "default", b'{"n":%d}' % n, now, eta=now + 9 * DAY - n) for n, id in enumerate(ids)]
    )
    gate = {"starts": [[now - age, 1] for age in starts], "lines": {"default@0": ["default", 7, 7 + count]}}
    group = {"gate": json.dumps(gate).encode()}
    for ticket, id in enumerate(ids, 7):
        group |= {f"t:default@0:{ticket}": id.encode(), f"j:default@0:{id}": b"%d" % ticket}
    entry = damage.pop("entry", b'["call","","0a0a0a0a"]')
    await app.backend.ledger.write([Write(GROUP, group | damage, ttl=math.inf), Write(BACKLOGS, {GROUP: entry})])
    return [app.job(id, "default") for id in ids]


@pytest.mark.parametrize("options", [{"max_concurrency": 1}, {"name": "new", "aliases": ["call"]}])
async def test_a_backlog_is_carried_over_in_order(app, declare, start_worker, options):
    ran, jobs = declare(**options), await park(app, 10)
    await jobs[3].arevoke()
    await start_worker(app, concurrency=3)
    await jobs[-1].aget(30)
    assert ran == [0, 1, 2, 4, 5, 6, 7, 8, 9]
    assert await app.backend.ledger.items(BACKLOGS) == {}
    assert set(await app.backend.ledger.items(GROUP)) <= {"gate"}


async def test_starts_stay_counted_until_their_own_time(app, declare, start_worker):
    began = time.time()
    ran, jobs = declare(rate_limit="3/day"), await park(app, 5, starts=[DAY - 0.7, DAY / 2])
    await start_worker(app)
    await jobs[1].aget(30)
    assert time.time() > began + 0.5

    async def is_expected_in_half_a_day():
        info = await jobs[2].ainfo()
        return info.state == "scheduled" and abs(info.eta.timestamp() - began - DAY / 2) < 60

    await auntil(is_expected_in_half_a_day)
    assert ran == [0, 1]


async def test_the_starts_of_a_key_without_a_backlog_stay_counted(app, start_worker):
    call = app.task(name="call", rate_limit="1/day", limit_key="who")(lambda who: who)
    gate = json.dumps({"starts": [[time.time() - DAY / 2, 1]]}).encode()
    await app.backend.ledger.write([Write('limit-1:call:"ann"', {"gate": gate}, ttl=DAY)])
    await start_worker(app)
    info = await reaches(await call.adelay("ann"), "scheduled")
    assert info.eta.timestamp() == pytest.approx(time.time() + DAY / 2, abs=60)
    assert await (await call.adelay("bob")).aget(30) == "bob"


async def test_workers_may_start_at_once(app, declare, start_worker):
    ran, jobs = declare(rate_limit="8/day"), await park(app, 10, starts=[60, 60])
    await asyncio.gather(*(start_worker(app) for _ in range(4)))

    async def has_settled():
        counts = await app.queue().acounts()
        return (counts["success"], counts["scheduled"]) == (6, 4)

    await auntil(has_settled)
    assert len(ran) == len(set(ran)) == 6
    # RabbitMQ pushes jobs to workers ahead of their claims, so there several workers keep no order among them.
    if Feature.LIFO in app.backend.features:
        assert (await jobs[-1].ainfo()).state == "scheduled"
    assert await app.backend.ledger.items(BACKLOGS) == {}


@pytest.mark.parametrize(("method", "successes"), [("run_now", 1), ("write", 0), ("write", 1)])
async def test_the_next_start_finishes_what_a_crash_left(app, declare, start_worker, method, successes):
    ran, jobs = declare(max_concurrency=1), await park(app, 10)
    target = app.backend.jobs if method == "run_now" else app.backend.ledger
    original, calls = getattr(target, method), itertools.count()

    async def crash(*args):
        if next(calls) >= successes:
            raise BrokerUnavailable("The worker died here.")
        return await original(*args)

    with mock.patch.object(target, method, crash):
        await migration.release_backlogs(app.backend, app.tasks)
    assert await app.backend.ledger.items(BACKLOGS)
    await start_worker(app)
    await jobs[-1].aget(30)
    assert ran == list(range(10))
    assert await app.backend.ledger.items(BACKLOGS) == {}


async def test_unreadable_entries_hold_up_nothing(app, declare, start_worker):
    damage = {"gate": b"\xff{", "t:default@0:x": b"job-0", "t:default@0:1": b"\xff", "t:": b""}
    ran, jobs = declare(rate_limit="100/s"), await park(app, 3, entry=b"\x00", **damage)
    await app.backend.ledger.write([Write(BACKLOGS, {"limit-1:unknown:": b"[]", "nonsense": b""})])
    await start_worker(app)
    await jobs[-1].aget(30)
    assert ran == [0, 1, 2]
