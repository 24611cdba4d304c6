"""pika on asyncio streams."""

import asyncio
import socket
import time
from types import SimpleNamespace

import pytest

from bullwork import BrokerUnavailable
from bullwork.brokers.rabbitmq.transport import IOServices, StreamTransport
from bullwork.errors import BrokerRefused
from tests.support.waiting import auntil


async def test_a_timer_that_was_held_up_runs_after_what_arrived_meanwhile():
    (ours, server), seen = socket.socketpair(), []
    transport = StreamTransport(await asyncio.open_connection(sock=ours))
    transport.start(SimpleNamespace(connection_made=id, data_received=seen.append, connection_lost=seen.append))
    with server:
        asyncio.get_running_loop().call_later(0.01, server.send, b"heartbeat")
        IOServices(transport).call_later(0.02, lambda: seen.append("check"))
        await asyncio.sleep(0)
        time.sleep(0.05)  # As a handler that holds the GIL.
        await auntil(lambda: len(seen) == 2)
        transport.abort()
        await auntil(lambda: len(seen) == 3)
    assert seen == [b"heartbeat", "check", None]


START = b"\x00\x0a\x00\x0a\x00\x09" + b"\0\0\0\0" + b"\0\0\0\5PLAIN" + b"\0\0\0\5en_US"


@pytest.mark.parametrize("greeting", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n", b"\1\0\0\0\0\0\x1c" + START + b"\xce"])
async def test_a_server_that_hangs_up_during_the_login_has_not_refused_it(make_app, greeting):
    async def serve(reader, writer):
        await reader.read(8)
        writer.write(greeting)
        if START in greeting:
            logins.append(await reader.read(1000))
        writer.close()

    logins = []
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        with pytest.raises(BrokerUnavailable, match="Cannot reach") as caught:
            await make_app(f"amqp://u:secret@127.0.0.1:{server.sockets[0].getsockname()[1]}").asend("t")
    assert not isinstance(caught.value, BrokerRefused) and "secret" not in str(caught.value)
    assert len(logins) == (START in greeting) and all(b"secret" in login for login in logins)
