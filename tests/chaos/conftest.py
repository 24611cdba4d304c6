import contextlib

import pytest

from tests.chaos.rig import EVERY, Rig
from tests.support.servers import PostgresServer, RedisServer


@pytest.fixture
def own_store(request):
    """Asking for it makes it the test's broker or store, in place of the shared server."""
    is_postgres = request.node.callspec.params["rig"] == "postgres"
    with PostgresServer() if is_postgres else RedisServer() as server:
        yield server


@pytest.fixture
def make_rig(request, tmp_path, namespace):
    def server_url(name):
        if name != "rabbit_server" and "own_store" in request.fixturenames:
            name = "own_store"
        return request.getfixturevalue(name).url

    def make(kind):
        (folder := tmp_path / kind).mkdir()
        if kind == "sqlite":
            urls = {"url": f"sqlite:///{folder / 'jobs.db'}"}
        elif kind == "postgres":
            urls = {"url": server_url("postgres_server")}
        else:
            urls = {"url": server_url("redis_server" if kind == "redis" else "rabbit_server")}
        if kind == "rabbitmq":
            urls["results"] = server_url("redis_server")
        return Rig(kind, folder, f"{namespace}-{kind}", urls, stack)

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def rig(request, make_rig):
    return make_rig(request.param)


def pytest_generate_tests(metafunc):
    """A test runs on every set-up, unless `on` narrows it."""
    narrowed = any("rig" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "rig" in metafunc.fixturenames and not narrowed:
        metafunc.parametrize("rig", EVERY, indirect=True)
