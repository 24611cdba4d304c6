"""Node and a Python worker that serves many queues."""

from bullwork.brokers.redis.waiting import MOST_BLOCKED_QUEUES
from tests.support.waiting import auntil

OTHERS = [f"q{number}" for number in range(MOST_BLOCKED_QUEUES)]


async def test_an_add_and_a_silent_retry_wake_the_worker(node, app, start_worker, starts):
    await node("await q.add('work', {}, {attempts: 2}); globalThis.held = await q.getNextJob()")
    await start_worker(app, queues=[*OTHERS, "default"], reserve_timeout=600)
    await node("await q.add('work', {})")
    await auntil(lambda: len(starts) == 1)
    await node("await globalThis.held.moveToFailed(new Error('again'))")
    await auntil(lambda: len(starts) == 2)
    assert [start["id"] for start in starts] == ["2", "1"]


async def test_bull_lists_a_worker_on_an_ordinary_number_of_queues(node4, app, start_worker):
    await start_worker(app, queues=[*OTHERS[1:], "default"])
    await auntil(lambda: node4("return (await q.getWorkers()).length"))
