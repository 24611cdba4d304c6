import asyncio

import pytest

from tests.conformance.conftest import Bench


@pytest.fixture
def app(make_app, rabbit_server, redis_server):
    return make_app(rabbit_server.url, results=redis_server.url)


@pytest.fixture
async def bench(app):
    yield (bench := Bench(app.backend))
    await asyncio.gather(*(taker.consumer.close() for taker in bench.takers))
