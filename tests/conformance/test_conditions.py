"""Operations that leave a job alone unless it is as someone saw it."""

import time

import pytest

from bullwork.brokers.contracts import Feature
from bullwork.errors import Unsupported
from bullwork.model.message import Message, Options, State
from tests.support.waiting import auntil


@pytest.mark.parametrize("operation", ["replay", "delete"])
async def test_a_dead_letter_that_has_failed_again_is_not_the_one_that_was_seen(bench, operation):
    async def endings(count):
        async def listed():
            found = {record.message.id: record.finished_at for record in await bench.dead()}
            return len(found) == count and found

        return await auntil(listed)

    await bench.add("again", "same")
    taker = await bench.taker()
    await taker.fail(*await taker.claim(2))
    seen = now = await endings(2)
    # Redis tells endings apart by the millisecond.
    while abs(now["again"] - seen["again"]) < 0.0005:
        assert await bench.broker.replay("q", ["again"], now) == 1
        await taker.fail(*await taker.claim(1))
        now = await endings(2)
    rounded = {id: round(at, 6) for id, at in seen.items()}
    assert await getattr(bench.broker, operation)("q", ["again", "same"], rounded) == 1
    assert await endings(1) == {"again": now["again"]}


async def test_a_revoke_for_one_state_leaves_a_job_in_another_alone(app, bench):
    if Feature.STORE not in app.backend.features:
        pytest.skip("needs a store")
    await bench.add("running")
    await bench.add("late", delay=600)
    taker = await bench.taker()
    [running] = await taker.claim(1)
    for id, state in (("running", State.STARTED), ("late", State.SCHEDULED)):
        assert await bench.jobs.revoke("q", id, State.PENDING) is state
        assert await bench.state(id) is state
    assert (await taker.renew(running)).revoked == []
    assert await bench.jobs.revoke("q", "late", State.SCHEDULED) is State.SCHEDULED
    assert await bench.jobs.revoke("q", "late", State.SCHEDULED) is State.REVOKED
    assert await bench.jobs.revoke("q", "running", State.STARTED) is State.STARTED
    assert [message.id for message in (await taker.renew(running)).revoked] == ["running"]


async def test_a_purge_can_spare_the_jobs_that_were_enqueued_later(app, bench):
    seen_at = time.time() - 10
    if Feature.STORE not in app.backend.features:
        with pytest.raises(Unsupported, match="results="):
            await bench.broker.purge("q", seen_at)
        return
    kinds = [(None, Options()), (seen_at + 600, Options())]
    if Feature.FAIR_KEYS in app.backend.features:
        kinds += [(None, Options(order_key="k")), (None, Options(fair_key="k"))]
    ages = {"old": -1, "new": 1, "older": -2, "newer": 2}
    await bench.broker.enqueue(
        [
            Message(f"{name}{kind}", "t", "q", b"{}", seen_at + age, options, eta=eta)
            for kind, (eta, options) in enumerate(kinds)
            for name, age in ages.items()
        ]
    )
    assert await bench.broker.purge("q", seen_at) == 2 * len(kinds)
    for kind in range(len(kinds)):
        assert [await bench.state(f"{name}{kind}") is not None for name in ages] == [False, True, False, True]
    ready = await (await bench.taker()).ids({2: 2, 4: 5}[len(kinds)])
    assert ready.index("new0") < ready.index("newer0")
