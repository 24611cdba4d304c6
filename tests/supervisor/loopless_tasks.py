"""An app that gives its pool no reason to run a loop: no lifespan, no middleware and no `async def` task."""

import asyncio
import decimal
import os
import threading
from contextvars import ContextVar

from bullwork import App, current

app = App("memory://")
left_behind = ContextVar("left_behind", default=None)


@app.task(executor="process")
def look_around():
    found = [left_behind.get(), decimal.getcontext().prec, threading.current_thread().name]
    left_behind.set(current().id)
    decimal.getcontext().prec = 3
    return [*found, asyncio.run(asyncio.sleep(0, "own loop")), os.getpid()]


@app.task(executor="process")
def hand_over_a_coroutine(size: int):
    left_behind.set("set before")

    async def rest():
        await asyncio.sleep(0.001)
        return [left_behind.get(), current().id, "x" * size]

    return rest()


@app.task(executor="process")
def fail():
    raise ValueError("as planned")
