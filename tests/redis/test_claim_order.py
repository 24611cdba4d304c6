import asyncio

import pytest

from bullwork.brokers.redis.claim_order import PendingClaim


@pytest.mark.parametrize(("served", "answered"), [("ab", "ab"), ("ab", "ba"), ("ba", "ba")])
async def test_claims_reach_the_worker_in_the_order_redis_served_them(served, answered):
    first = PendingClaim(None)
    claims, delivered = {"a": first, "b": PendingClaim(first)}, []

    async def reply(name):
        await claims[name].wait(served.index(name))
        claims[name].end()
        delivered.append(name)

    await asyncio.gather(*map(reply, answered))
    assert "".join(delivered) == served


async def test_a_claim_that_hangs_does_not_hold_up_the_next():
    async with asyncio.timeout(10):
        assert await PendingClaim(PendingClaim(None)).wait(1) is None
