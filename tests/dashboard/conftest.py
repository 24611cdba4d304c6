import contextlib

import httpx
import pytest

from bullwork.dashboard import Dashboard
from tests.dashboard.support import declare_tasks, serving


@pytest.fixture
def tasks(app):
    return declare_tasks(app)


@pytest.fixture
def serve(make_app):
    with serving() as start:
        yield start


@pytest.fixture
async def connect(make_app):
    """A client that calls an ASGI app directly, as if from the address `client`."""
    async with contextlib.AsyncExitStack() as stack:

        def make(asgi, client="127.0.0.1", **options):
            if isinstance(asgi, Dashboard):
                stack.callback(asgi.close)
            transport = httpx.ASGITransport(asgi, client=(client, 50000))
            return httpx.AsyncClient(transport=transport, base_url="http://localhost:5555", **options)

        yield make


class Api:
    def __init__(self, client):
        self.client = client

    async def get(self, path, status=200, **params):
        reply = await self.client.get(f"/api/{path}", params=params)
        assert reply.status_code == status, reply.text
        return reply.json()

    async def post(self, path, status=200, **body):
        reply = await self.client.post(f"/api/{path}", json=body)
        assert reply.status_code == status, reply.text
        return reply.json()


@pytest.fixture
def api_of(connect):
    return lambda app, **options: Api(connect(Dashboard(app, auth="loopback", **options)))


@pytest.fixture
def api(app, api_of):
    return api_of(app)


@pytest.fixture
def drain(app):
    return lambda **options: app.worker(**{"burst": True, "concurrency": 50, **options}).run()
