"""A consumer that is closed stays closed."""

import asyncio

from bullwork.support.bridge import on_io_loop
from tests.conformance.conftest import Bench


async def test_a_wait_that_was_cancelled_does_not_connect_again_after_the_close(make_app, rabbit_server):
    consumer = (await Bench(make_app(rabbit_server.url, results=False).backend).taker()).consumer

    async def close_during_a_wait():
        async with consumer._claiming:
            waiting = asyncio.create_task(consumer.wait(30))
            while not consumer._link._calls:
                await asyncio.sleep(0)
            waiting.cancel()
            calls = set(consumer._link._calls)
            await consumer.close()
        await asyncio.wait(calls)

    await on_io_loop(close_during_a_wait())
    assert consumer._readers == {}
