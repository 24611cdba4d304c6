"""Handlers that cannot be stopped, or that use up their process, added to the app in `tasks`.

Run as a module, it is a worker in a program of the user's, which SIGTERM stops with a short timeout.
"""

import asyncio
import contextlib
import ctypes
import logging
import os
import resource
import signal
import time

from bullwork import current
from tests.chaos.tasks import FOLDER, SETTINGS, app, note


def is_open():
    return (FOLDER / "gate").exists()


def begin(name):
    note("started", name)
    note("spent", f"{name}/{current().redeliveries + current().retries + current().message.requeues}")


@app.task("thread")
def thread(name: str) -> None:
    begin(name)
    while not is_open():
        time.sleep(0.02)


@app.task("deaf")
async def deaf(name: str) -> None:
    begin(name)
    while not is_open():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0.02)


@app.task("blocks_loop")
async def blocks_loop(name: str) -> None:
    thread(name)


@app.task("holds_gil")
def holds_gil(name: str) -> None:
    begin(name)
    if not is_open():
        ctypes.PyDLL(None).sleep(600)


@app.task("hoard")
def hoard(name: str) -> None:
    """Takes every descriptor, also those that come free, until the gate opens. It never gives one back."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    for turn in range(1_000_000):
        with contextlib.suppress(OSError):
            while True:
                os.dup(0)
        if turn == 0:
            note("started", name)
        if is_open():
            return
        time.sleep(0.02)


@app.task("spin", time_limit=0.1)
def spin(name: str) -> None:
    while True:
        time.sleep(0.01)


async def work():
    worker = app.worker(**SETTINGS["worker"])
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: asyncio.ensure_future(worker.stop(0.1)))
    running = asyncio.create_task(worker.run())
    while not (worker.is_ready or running.done()):
        await asyncio.sleep(0.01)
    print("The worker is ready", flush=True)
    await running
    print("The worker has stopped", flush=True)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    asyncio.run(work())
