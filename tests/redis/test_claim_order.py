import asyncio

import pytest

from bullwork.brokers.redis.claim_order import Turn


@pytest.mark.parametrize(("served", "answered"), [("ab", "ab"), ("ab", "ba"), ("ba", "ba")])
async def test_claims_reach_the_worker_in_the_order_redis_served_them(served, answered):
    first = Turn(None)
    turns, delivered = {"a": first, "b": Turn(first)}, []

    async def reply(name):
        await turns[name].wait(served.index(name))
        turns[name].end()
        delivered.append(name)

    await asyncio.gather(*map(reply, answered))
    assert "".join(delivered) == served


async def test_a_claim_that_hangs_does_not_hold_up_the_next():
    async with asyncio.timeout(10):
        assert await Turn(Turn(None)).wait(1) is None
