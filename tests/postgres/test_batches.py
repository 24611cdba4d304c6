"""The short cuts that a worker's calls take for many queues and many workflow steps change nothing but the cost."""

import asyncio
import math
import random
import time

import pytest

from bullwork.brokers.postgres import settling
from bullwork.brokers.postgres.client import Client
from bullwork.model.effects import Effects, Write
from bullwork.model.message import Line, Message, Options, State
from bullwork.model.transitions import Finish, Hold
from bullwork.support.bridge import cancel_and_wait
from tests.conformance.conftest import Bench
from tests.support.waiting import auntil

GROUPS = ("a", "b", "c", "join")


@pytest.mark.parametrize("slow", [3600, -1], ids=["always narrowed", "too slow to narrow"])
async def test_a_worker_on_many_queues_finds_every_kind_of_work_in_its_order(bench, monkeypatch, slow):
    monkeypatch.setattr("bullwork.brokers.postgres.queue_list.SLOW", slow)
    monkeypatch.setattr("bullwork.brokers.postgres.queue_list._COST_OF_A_QUEUE", -1)
    # On a slow machine, floors would put off the job whose due time lies in the past.
    monkeypatch.setattr("bullwork.brokers.postgres.floors.SLOW", 3600)
    taker = await bench.taker(*(f"q{number}" for number in range(60)))
    assert (await taker.consumer.exchange([], 10)).deliveries == []
    for number in range(20):
        await bench.add("foreign", queue=f"other{number}")
    await bench.add("held", queue="q40")
    await taker.consumer.exchange([Hold(*await taker.claim(1), Line("group", "key"), delay=0)], 0)
    await bench.add("last", queue="q59")
    await bench.add("paused", queue="q30")
    await bench.broker.set_paused("q30", True)
    await bench.add("ordered", "blocked", queue="q20", order_key="k")
    await bench.add("due", queue="q10", delay=-1)
    await bench.add("first", "second", queue="q0")
    claimed = [*await taker.claim(3), *await taker.claim(3)]
    assert [(each.queue, each.id) for each in claimed] == [
        ("q0", "first"), ("q0", "second"), ("q10", "due"), ("q20", "ordered"), ("q40", "held"), ("q59", "last"),
    ]  # fmt: skip
    await taker.consumer.exchange([Finish(each, State.SUCCESS) for each in claimed], 0)
    await taker.consumer.wait(3600)
    assert await taker.ids(1) == ["blocked"]


async def test_the_polls_of_a_worker_on_many_queues_stop_narrowing_if_that_is_slow(bench, monkeypatch):
    """Narrowing also reads the dead entries of other workers' queues."""
    for name, value in {"SLOW": -1, "_COST_OF_A_QUEUE": -1, "PROBE_SHARE": 1e-9}.items():
        monkeypatch.setattr(f"bullwork.brokers.postgres.queue_list.{name}", value)
    idle = await bench.taker(*(f"idle{number}" for number in range(20)))
    statements, execute = [], Client.execute
    monkeypatch.setattr(Client, "execute", lambda self, each: statements.append(each.sql) or execute(self, each))
    waiting = asyncio.create_task(idle.consumer.wait(3600))
    await auntil(lambda: len(statements) >= 4)
    await cancel_and_wait(waiting)
    assert [b"narrow" in sql for sql in statements[:4]] == [True, True, False, False]


def random_effects(chance, id):
    def key():
        return chance.choice("xy") if chance.random() < 0.15 else id

    writes = []
    for group in chance.sample(GROUPS[:3], 2):
        changes = {key(): None if chance.random() < 0.1 else id.encode()}
        expect = {key(): None} if chance.random() < 0.5 else {}
        ttl = chance.choice([3600, math.inf]) if chance.random() < 0.1 else None
        writes.append(Write(group, changes, expect, keep_existing=chance.random() < 0.1, ttl=ttl))
    join = ("join", chance.choice([3, 100, 100, 100])) if chance.random() < 0.3 else None
    writes += [Write("join", {id: b"1"})] if join or chance.random() < 0.05 else []
    options = Options(**chance.choice([{}, {"priority": 1}]))
    return Effects(writes, [Message(f"{id}-next", "t", chance.choice("rs"), b"{}", time.time(), options)], join)


async def test_successes_that_are_stored_together_have_the_effects_that_they_have_one_by_one(
    postgres_url, make_app, monkeypatch
):
    async def play(namespace):
        backend = make_app(postgres_url, namespace=namespace).backend
        bench, chance, seen = Bench(backend), random.Random(0), []
        taker = await bench.taker()
        for round in range(30):
            await bench.add(*(f"{round}-{number}" for number in range(4)), follow_up="flow")
            claimed = await taker.claim(4)
            if round % 10 == 9:
                claimed[1].token = "lost"
            outcomes = [Finish(each, State.SUCCESS, b"7", effects=random_effects(chance, each.id)) for each in claimed]
            # The second is a repeat, as after a lost reply.
            for _ in range(2):
                result = await taker.consumer.exchange(outcomes, 0)
                seen.append([[each.message.id for each in part] for part in (result.owed, result.refused)])
            seen += [(await backend.ledger.items(group), await backend.ledger.size(group)) for group in GROUPS]
            await backend.ledger.drop(chance.choice(GROUPS))
        for queue in "rs":
            seen.append([each.message.id for each in (await bench.jobs.page(queue, State.PENDING, None, 200)).items])
        seen.append([(each.message.id, each.value) for each in await bench.jobs.follow_ups("q", 0, 200)])
        await taker.consumer.close()
        return seen, await bench.counts()

    verdicts, are_independent = [], settling._are_independent
    monkeypatch.setattr(
        settling, "_are_independent", lambda each: verdicts.append(are_independent(each)) or verdicts[-1]
    )
    together = await play("together")
    assert 20 < sum(verdicts) < len(verdicts)
    monkeypatch.setattr(settling, "_are_independent", lambda each: False)
    assert together == await play("one-by-one")
