"""`python -m benchmarks.delay_proxy PORT TARGET_PORT SECONDS`: a loopback proxy that adds a round trip."""

import asyncio
import selectors
import sys


class Side(asyncio.Protocol):
    """Writes what it receives to the other side, half a round trip later."""

    def __init__(self, delay, other=None):
        self.delay, self.other = delay, other
        self.call_later = asyncio.get_running_loop().call_later

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.call_later(self.delay, self.other.transport.write, data)

    def connection_lost(self, error):
        if self.other:
            self.call_later(self.delay, self.other.transport.close)


class ClientSide(Side):
    def __init__(self, delay, target_port):
        super().__init__(delay)
        self.target_port = target_port

    def connection_made(self, transport):
        super().connection_made(transport)
        transport.pause_reading()
        self.connecting = asyncio.create_task(self.connect())

    async def connect(self):
        _, self.other = await asyncio.get_running_loop().create_connection(
            lambda: Side(self.delay, self), "127.0.0.1", self.target_port
        )
        self.transport.resume_reading()


async def serve(port, target_port, round_trip):
    server = await asyncio.get_running_loop().create_server(
        lambda: ClientSide(round_trip / 2, target_port), "127.0.0.1", port, backlog=1024
    )
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    # epoll and uvloop count whole milliseconds, which would stretch a wait of one by up to as much again.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    loop.run_until_complete(serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
