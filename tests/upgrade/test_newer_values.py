"""What a newer release, or damage, leaves in a store: an added field does no harm, and a bad entry stops no other."""

import asyncio
import json
from unittest import mock

import msgspec
import pytest
from msgspec import Raw, msgpack

from bullwork import chord, stats
from bullwork.brokers.contracts import Write
from bullwork.client import events, presence
from bullwork.schedule import state as schedules
from bullwork.stats import store as statistics
from bullwork.stats.tally import Histogram, Tally
from bullwork.workflow import store as workflows
from bullwork.workflow import timers
from tests.support.waiting import auntil

ADDED = {"added": [1, "new"]}
DAMAGED = b"\xc1\xff not readable"


@pytest.fixture
def app(make_app, shared_url):
    return make_app(shared_url)


@pytest.fixture
def add(app):
    @app.task(name="add")
    async def add(x: int, y: int) -> int:
        return x + y

    return add


async def rewrite(app, group, change):
    ledger = app.backend.ledger
    stored = await ledger.items(group)
    assert stored
    await ledger.write([Write(group, {key: change(key, value) for key, value in stored.items()})])


def grown(value):
    """Every JSON object in it gains a field."""
    return {key: grown(each) for key, each in value.items()} | ADDED if isinstance(value, dict) else value


async def last_run(app, name):
    return next((info.last_run for info in await app.aschedules() if info.name == name), None)


async def test_a_schedule_that_gained_fields_fires_and_keeps_them(app, add, start_worker):
    app.schedule("often", add.s(1, 1), every=0.05)
    worker = await start_worker(app)
    await auntil(lambda: last_run(app, "often"))
    await worker.stop()
    await rewrite(app, schedules.GROUP, lambda _, value: json.dumps(grown(json.loads(value))).encode())
    await start_worker(app)
    runs = set()
    await auntil(lambda: runs.add(app.schedules()[0].last_run) or len(runs) > 3)
    entry = json.loads((await app.backend.ledger.items(schedules.GROUP))["often"])
    assert entry["added"] == entry["definition"]["added"] == entry["definition"]["timing"]["added"] == ADDED["added"]


async def test_unreadable_schedules_stop_nothing(app, add, start_worker, caplog):
    for name in ("damaged", "sound"):
        app.schedule(name, add.s(1, 1), every=0.05)
    ledger, known = app.backend.ledger, msgspec.to_builtins(app.declared_schedules["sound"].definition)

    def entry(timing, until):
        return json.dumps({"definition": known | {"timing": timing}, "through": 0, "declared_until": until}).encode()

    foreign = {
        "new syntax": entry({"cron": "H * * * *", "tz": "UTC"}, 2**50),
        "new zone": entry({"cron": "0 * * * *", "tz": "Mars/Gale"}, 2**50),
        "new timing": entry({"solar": "dawn"}, 2**50),
    }
    stored = {"damaged": DAMAGED, "a stray": DAMAGED, "removed": entry({"every": 5}, 0), **foreign}
    await ledger.write([Write(schedules.GROUP, stored)])
    listed = {info.name: info.next_run for info in await app.aschedules()}
    assert listed.keys() == {"damaged", "sound", "removed", *foreign}
    assert not any(listed[name] for name in foreign)
    await start_worker(app)
    await auntil(lambda: last_run(app, "damaged"))
    await auntil(lambda: last_run(app, "sound"))
    await auntil(lambda: "removed" not in [info.name for info in app.schedules()])
    assert "schedule 'damaged' could not be read" in caplog.text


async def test_a_workflow_whose_entries_gained_fields_is_finished(app, add, start_worker):
    outages = ["down"]

    @app.task(name="total")
    async def total(numbers: list[int]) -> int:
        if outages:
            raise ConnectionError(outages.pop())
        return sum(numbers)

    def grow(key, value):
        if key == workflows.INTACT:
            return value
        found = msgpack.decode(value)
        if isinstance(found, dict):
            return msgpack.encode(found | ADDED)
        call, data, opening, *rest = found
        call = call and [*map(grown, call), "added"]
        return msgpack.encode([call, data, opening and [*opening, "added"], *rest, "added"])

    workflow = await (chord([add.s(1, 1), add.s(2, 2)], total.s()) | add.s(10)).adelay()
    await rewrite(app, workflow.id, grow)
    await start_worker(app)
    await auntil(lambda: workflow.info().failed)
    await rewrite(app, f"{workflow.id}:setbacks", grow)
    assert [step.state for step in await workflow.asteps()] == ["success", "success", "failure", "revoked"]
    await app.areplay_dead_letters()
    assert await workflow.aget(20) == 16
    await rewrite(app, workflow.id, lambda key, value: grow(key, value) if key == workflows.ENDED else value)
    assert await workflow.aget(0) == 16


async def test_an_unreadable_workflow_stops_no_other(app, add, start_worker, monkeypatch):
    monkeypatch.setattr(timers, "OVERDUE", 0.1)
    # Their first steps are not enqueued, so only recovery can start them.
    broker = app.backend.broker
    with mock.patch.object(broker, "enqueue"), mock.patch.object(broker, "enqueue_with", return_value=False):
        damaged, sound = [await (add.s(1, 1) | add.s(1)).adelay() for _ in range(2)]
    await app.backend.ledger.write(
        [
            Write(damaged.id, {workflows.HEADER: DAMAGED}),
            *timers.setting(["from a newer release", *map(timers.Work.START.of, (damaged.id, sound.id))], 1),
            Write(timers.TIMES, {"1": DAMAGED, "damaged": DAMAGED}),
        ]
    )
    assert [info.id for info in await app.aworkflows()] == [sound.id]
    await start_worker(app)
    assert await sound.aget(20) == 3


async def deposit(app, task):
    tally = Tally(success=1, run=Histogram.of([0.5]))
    assert await statistics.Deposit({("default", task): tally}).try_to_store(app.backend.ledger)


async def test_statistics_keep_added_fields_while_they_grow(app):
    def grow(key, value):
        if key == "head":
            return msgpack.encode([*msgpack.decode(value), "added"])
        number, rows, seen = msgpack.decode(value)
        rows = {name: [*counts, [*run, "added"], wait, "added"] for name, (*counts, run, wait) in rows.items()}
        return msgpack.encode([number, rows, seen, "added"])

    await deposit(app, "add")
    await rewrite(app, statistics.GROUP, grow)
    await deposit(app, "add")
    assert [(each.success, each.run.mean) for each in await stats.atasks(app)] == [(2, 0.5)]
    head, totals = map(msgpack.decode, await app.backend.ledger.get(statistics.GROUP, "head", "totals"))
    [row] = totals[1].values()
    assert (row[0], head[-1], totals[-1], row[-1], row[4][-1]) == (2, "added", "added", "added", "added")


async def test_unreadable_statistics_count_as_empty(app):
    def damage_a_row(key, value):
        if key == "head":
            return DAMAGED
        bucket = msgpack.decode(value, type=statistics.Bucket)
        bucket.rows |= {name: Raw(msgpack.encode("damaged")) for name in bucket.rows if name.endswith("damaged")}
        return msgpack.encode(bucket)

    async def successes():
        return {each.task: each.success for each in await stats.atasks(app)}

    for task in ("sound", "damaged"):
        await deposit(app, task)
    await rewrite(app, statistics.GROUP, damage_a_row)
    assert await successes() == {"sound": 1, "damaged": 0}
    await deposit(app, "damaged")
    assert await successes() == {"sound": 1, "damaged": 1}
    await rewrite(app, statistics.GROUP, lambda *_: DAMAGED)
    await deposit(app, "sound")
    assert await successes() == {"sound": 1}
    assert sum(point.success for point in (await stats.aseries(app)).points) == 1


async def test_workers_are_listed_beside_grown_and_unreadable_entries(app, start_worker):
    await start_worker(app, id="sound")
    ledger = app.backend.ledger
    [stored] = map(json.loads, (await auntil(lambda: ledger.items("workers-1"))).values())
    newer = stored | ADDED | {"worker": stored["worker"] | ADDED | {"id": "newer"}}
    await ledger.write([Write("workers-1", {"newer": json.dumps(newer).encode(), "damaged": DAMAGED})])
    assert [worker.id for worker in await app.aworkers()] == ["newer", "sound"]
    await presence.forget_dead(app.backend)
    assert len(await ledger.items("workers-1")) == 2


async def test_broadcasts_are_read_past_added_fields_and_unreadable_neighbours(app, start_worker):
    bus, batch = app.backend.bus, [{"type": "first", "time": 1, **ADDED}, {"type": 5}, {"type": "last", "time": 2}]
    async with asyncio.timeout(20), app.events() as stream:
        await bus.publish(events.EVENTS, DAMAGED)
        await bus.publish(events.EVENTS, json.dumps(batch).encode())
        assert [(await anext(stream)).type for _ in range(2)] == ["first", "last"]
    worker = await start_worker(app, id="drained")
    await auntil(app.aworkers)
    for command in (DAMAGED, b'{"action":"new"}', json.dumps({"action": "drain", "id": "drained", **ADDED}).encode()):
        await bus.publish(events.CONTROL, command)
    await auntil(lambda: worker.was_drained)
