import asyncio
import contextlib
import functools
import time

import pytest

from bullwork import current
from tests.interop.node import Node


@pytest.fixture(scope="session")
def node_of():
    with contextlib.ExitStack() as nodes:
        yield functools.cache(lambda version: nodes.enter_context(Node(version)))


@contextlib.asynccontextmanager
async def _using(node, server, namespace):
    await node.begin(server, namespace)
    yield node
    assert await node("return reset()") == [], "Bull raised errors"


@pytest.fixture(params=["4.16.5", "3.29.3"])
async def node(request, node_of, redis_server, namespace):
    """Bull with the queue `default` open. The test fails if Bull raises any error."""
    async with _using(node_of(request.param), redis_server, namespace) as node:
        yield node


@pytest.fixture
async def node4(node_of, redis_server, namespace):
    async with _using(node_of("4.16.5"), redis_server, namespace) as node:
        yield node


@pytest.fixture
def redis(redis_server):
    with redis_server.client(decode_responses=True, protocol=2) as client:
        yield client


@pytest.fixture
def base(namespace):
    return f"{namespace}:default:"


@pytest.fixture
def starts():
    """Each start of a job in Python."""
    return []


@pytest.fixture
def app(make_app, redis_server, starts):
    app = make_app(redis_server.url)

    @app.task(name="work", aliases=["__default__"], raw=True)
    async def work(data):
        """The same work as `work` in driver.js."""
        job = current()
        starts.append({"id": job.id, "at": time.time() * 1000})
        await asyncio.sleep(data.get("sleep", 0))
        if job.retries < data.get("failures", 0):
            raise RuntimeError(data.get("message", f"failure {job.retries + 1}"))
        return data.get("value")

    return app


class Side:
    """The workers of one language."""

    def __init__(self, name, start, starts):
        self.name, self.start, self.starts = name, start, starts

    async def order(self):
        return [start["id"] for start in await self.starts()]


@pytest.fixture(params=["node", "python"])
def worker(request, node, app, start_worker, starts):
    """Node's worker, then ours. A test that passes with both shows that Bull cannot tell them apart."""

    async def python_starts():
        return starts

    if request.param == "node":
        return Side("node", node.work, node.starts)
    return Side("python", lambda concurrency=1: start_worker(app, concurrency=concurrency), python_starts)
