"""The fault proxy and the process guard do what the other suites rely on."""

import socket
import sys
import time
import uuid

import pytest

from tests.support.ports import is_listening
from tests.support.processes import ROOT, Process
from tests.support.proxy import FaultProxy
from tests.support.servers import free_port
from tests.support.waiting import auntil, until


@pytest.fixture
def proxy(redis_server):
    with FaultProxy(redis_server.port) as proxy:
        yield proxy


def connect(proxy):
    return socket.create_connection(("127.0.0.1", proxy.port), timeout=30)


def ask(connection, request=b"PING\r\n"):
    """The reply, or nothing if the connection was closed."""
    try:
        connection.sendall(request)
        return connection.recv(1024)
    except ConnectionError:
        return b""


def assert_silent(connection):
    connection.settimeout(0.2)
    with pytest.raises(TimeoutError):
        ask(connection)


def test_cut_drops_live_connections_only(proxy):
    with connect(proxy) as old:
        assert ask(old) == b"+PONG\r\n"
        assert proxy.connections == 1
        proxy.cut()
        assert proxy.connections == 0
        assert ask(old) == b""
    with connect(proxy) as new:
        assert ask(new) == b"+PONG\r\n"
    until(lambda: proxy.connections == 0)
    assert proxy.accepted == 2


def test_refuse_lasts_until_healed(proxy):
    with connect(proxy) as old:
        proxy.refuse()
        assert ask(old) == b""
    with pytest.raises(ConnectionRefusedError):
        connect(proxy)
    proxy.heal()
    with connect(proxy) as new:
        assert ask(new) == b"+PONG\r\n"


def test_swallowed_connections_stay_open_and_dead(proxy):
    with connect(proxy) as before:
        assert ask(before) == b"+PONG\r\n"
        proxy.swallow()
        with connect(proxy) as during:
            assert_silent(during)
            proxy.heal()
            assert_silent(before)
            assert_silent(during)
    with connect(proxy) as after:
        assert ask(after) == b"+PONG\r\n"


def test_a_dropped_reply_still_had_its_effect(proxy, redis_server):
    key = uuid.uuid4().hex
    request = f"INCR {key}\r\n".encode()
    lost = proxy.drop_next_reply(containing=b"INCR")
    with connect(proxy) as connection:
        assert ask(connection) == b"+PONG\r\n"
        assert not lost.is_set()
        assert ask(connection, request) == b""
    assert lost.is_set()
    assert redis_server.command("GET", key) == "1"
    with connect(proxy) as connection:
        assert ask(connection, request) == b":2\r\n"


def test_latency_is_added_both_ways(proxy):
    proxy.latency = 0.05
    with connect(proxy) as connection:
        started = time.monotonic()
        assert ask(connection) == b"+PONG\r\n"
        assert time.monotonic() - started >= 0.099


def test_a_server_that_is_down_closes_the_connection():
    with FaultProxy(free_port()) as proxy, connect(proxy) as connection:
        assert ask(connection) == b""


def test_a_server_dies_with_its_killed_owner(tmp_path):
    port = free_port()
    program = (
        "import signal; from tests.support.servers import RedisServer;"
        f"server = RedisServer(port={port}).start(); print('up', flush=True); signal.pause()"
    )
    with Process(sys.executable, "-c", program, cwd=ROOT, env={"TMPDIR": tmp_path}) as owner:
        owner.wait_for_output("up\n")
        assert is_listening(port)
        owner.signal_group(9)
        until(lambda: not is_listening(port))


async def test_waiting_returns_the_value_or_names_the_condition():
    async def answer():
        return 42

    assert await auntil(answer) == await auntil(lambda: 42) == until(lambda: 42) == 42
    with pytest.raises(AssertionError, match="lambda: 1 > 2"):
        until(lambda: 1 > 2, timeout=0)
    with pytest.raises(TypeError, match="auntil"):
        until(answer)
