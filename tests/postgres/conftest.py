import asyncio

import pytest

from tests.conformance.conftest import Bench
from tests.support.servers import PostgresServer


@pytest.fixture
def own_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def app(postgres_url, make_app):
    return make_app(postgres_url)


@pytest.fixture
async def bench(app):
    yield (bench := Bench(app.backend))
    await asyncio.gather(*(taker.consumer.close() for taker in bench.takers))
