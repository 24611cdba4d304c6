"""Crosses to the background loop many times while timers expire, and prints the hub's count of active watchers."""

# ruff: noqa: E402
from gevent import monkey

monkey.patch_all()

import gevent

from bullwork.support import bridge


async def nothing():
    pass


def call_often():
    for number in range(2000):
        bridge.run_blocking(bridge.on_io_loop(nothing()))
        if number % 2:
            gevent.sleep(number % 5 / 10_000)


gevent.joinall([gevent.spawn(call_often) for _ in range(8)], raise_error=True)
gevent.sleep(0.001)
print(gevent.get_hub().loop.activecnt)
