"""An app that gives its pool no reason to run a loop: no lifespan, no middleware and no `async def` task."""

import asyncio
import decimal
import os
import signal
import threading
import time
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


@app.task(executor="process")
def end_by(how: str):
    if how == "alarm":
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(600)
    raise {"exit": SystemExit, "interrupt": KeyboardInterrupt, "next": StopIteration}[how]


@app.task(executor="process")
def fork():
    if pid := os.fork():
        return os.waitpid(pid, 0)[1]
    return "from the child"


@app.task(executor="process")
def hang():
    current().progress(os.getpid())
    time.sleep(600)
