"""Fixtures for every suite. Servers start on first use, once for each pytest process."""

import asyncio
import contextlib
import os
import uuid

import hypothesis
import pytest

from tests.support.bytecode import compiled_package  # noqa: F401
from tests.support.servers import PgBouncer, PostgresServer, RabbitServer, RedisCluster, RedisServer
from tests.support.waiting import auntil

# A developer's own settings must never point a test at their real queues.
for _name in list(os.environ):
    if _name.startswith("BULLWORK_") and not _name.startswith("BULLWORK_TEST_"):
        del os.environ[_name]

hypothesis.settings.register_profile(
    "bullwork",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("bullwork")


@pytest.fixture(scope="session")
def redis_server():
    """Shared: a test that stops, flushes or reconfigures a server starts its own."""
    with RedisServer() as server:
        yield server


@pytest.fixture(autouse=True)
def small_shared_redis(request):
    """A search for Node's queues reads only about 10,000 keys, so what earlier tests left must not pile up."""
    if "redis_server" in request.fixturenames:
        with request.getfixturevalue("redis_server").client() as client:
            if client.dbsize() > 3000:
                client.flushall()


@pytest.fixture(scope="session")
def rabbit_server():
    with RabbitServer() as server:
        yield server


@pytest.fixture(scope="session")
def redis_cluster():
    with RedisCluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres_server):
    with PgBouncer(postgres_server) as pooler:
        yield pooler


@pytest.fixture
def postgres_url(postgres_server):
    """An empty database of this test's own."""
    url = postgres_server.new_database()
    yield url
    postgres_server.drop_database(url)


@pytest.fixture
def namespace():
    return f"t{uuid.uuid4().hex[:12]}"


def _store_url(request, store):
    if store == "memory":
        return "memory://"
    if store == "sqlite":
        return f"sqlite:///{request.getfixturevalue('tmp_path') / 'bullwork.db'}"
    servers = {"redis": "redis_server", "cluster": "redis_cluster", "rabbitmq": "rabbit_server"}
    return request.getfixturevalue(servers.get(store, f"{store}_server")).url


@pytest.fixture(params=["memory", "sqlite", "redis"])
def url(request):
    return _store_url(request, request.param)


@pytest.fixture(params=["sqlite", "redis"])
def shared_url(request):
    """A store that other processes can reach."""
    return _store_url(request, request.param)


_SETUPS = {
    "memory": {"url": "memory"},
    "sqlite": {"url": "sqlite"},
    "postgres": {"url": "postgres"},
    "redis": {"url": "redis"},
    "cluster": {"url": "cluster"},
    "rabbitmq": {"url": "rabbitmq", "results": "redis"},
    "split": {"url": "redis", "results": "sqlite"},
}


@pytest.fixture(params=list(_SETUPS))
def setup(request, namespace):
    """Keyword arguments for `App`. Narrow with `parametrize("setup", ["redis"], indirect=True)`."""
    urls = {role: _store_url(request, store) for role, store in _SETUPS[request.param].items()}
    return {**urls, "namespace": namespace}


@pytest.fixture
def make_app(namespace):
    """Builds apps in this test's namespace, and closes them afterwards."""
    import bullwork

    with contextlib.ExitStack() as apps:

        def make(*args, **options):
            app = bullwork.App(*args, **{"namespace": namespace, **options})
            apps.callback(app.close)
            return app

        yield make


@pytest.fixture
def app(make_app, url):
    return make_app(url=url)


@pytest.fixture
async def start_worker(make_app):
    """Runs workers on the test's loop. It depends on `make_app` so that they stop before apps close."""

    async def finish(worker, running):
        try:
            await worker.stop(timeout=1)
        finally:
            await asyncio.wait_for(running, 30)

    async with contextlib.AsyncExitStack() as workers:

        async def start(app, **options):
            worker = app.worker(**options)
            running = asyncio.create_task(worker.run())
            try:
                await auntil(lambda: worker.is_running or running.done(), interval=0.002)
            except BaseException:
                running.cancel()
                raise
            if running.done():
                running.result()
            workers.push_async_callback(finish, worker, running)
            return worker

        yield start


@pytest.fixture
def needs(app):
    """Skips the test if the app's set-up does not declare these features."""

    def check(*features):
        if missing := set(features) - app.backend.features:
            pytest.skip(f"this set-up does not declare {', '.join(sorted(each.name for each in missing))}")

    return check
