"""The app of the worker processes. Handlers and hooks write what really happened to a file that no broker touches.

Run as a module, it is a worker without a supervisor: nothing speaks for it when it is killed or frozen.
"""

import asyncio
import itertools
import json
import logging
import os
import signal
import time
from pathlib import Path

from bullwork import App, BrokerUnavailable, Retry, current

SETTINGS = json.loads(os.environ["CHAOS_SETTINGS"])
FOLDER = Path(SETTINGS["folder"])
NOTES = os.open(FOLDER / "notes", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

app = App(**SETTINGS["app"])


def note(event, name):
    os.write(NOTES, f"{event} {name} {os.getpid()} {time.time()}\n".encode())


@app.on_worker
def note_outcomes(worker):
    successes, fatal = itertools.count(1), int(os.environ.get("CHAOS_DIES_AFTER", 0))

    @worker.on_success
    def recorded(message, result):
        note("recorded", message.data["name"])
        if next(successes) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)


async def gate_opens():
    while not (FOLDER / f"gate-{os.getpid()}").exists() and not (FOLDER / "gate").exists():
        await asyncio.sleep(0.02)


@app.task("quick")
async def quick(name: str, seconds: float = 0, padding: str = "") -> int:
    note("started", name)
    if seconds:
        await asyncio.sleep(seconds)
    return os.getpid()


@app.task("gated")
async def gated(name: str, result_size: int = 0) -> int | str:
    note("started", name)
    await gate_opens()
    note("returned", name)
    return "x" * result_size or os.getpid()


@app.task("gated_failure")
async def gated_failure(name: str) -> None:
    await gated(name)
    raise Retry(countdown=3600)


@app.task("limited", max_concurrency=2)
async def limited(name: str) -> int:
    return await gated(name)


@app.task("blocking")
async def blocking(name: str, seconds: float) -> int:
    note("started", name)
    time.sleep(seconds)
    return os.getpid()


@app.task("poison")
async def poison(name: str, waits: bool = False) -> None:
    note("started", name)
    if waits:
        await gate_opens()
    os.kill(os.getpid(), signal.SIGKILL)


@app.task("after")
async def after(previous: int, name: str) -> int:
    note("started", name)
    return previous


@app.task("add")
async def add(value: int, amount: int, name: str) -> int:
    note("started", name)
    await asyncio.sleep(0.03)
    return value + amount


@app.task("collect")
async def collect(values: list[int], name: str) -> list[int]:
    note("started", name)
    note("job", f"{name}/{current().id}")
    return values


@app.task("fill")
async def fill(name: str) -> str:
    """Enqueues until there is no room, and then has a result for which there is none either."""
    note("started", name)
    try:
        for number in range(10_000):
            await quick.using(queue="later").adelay(f"stored{number}", padding="x" * 20_000)
            note("enqueued", f"stored{number}")
    except BrokerUnavailable as error:
        print(f"Refused: {error}", flush=True)
    return "x" * 100_000


for unknown in SETTINGS["without"]:
    del app.tasks[unknown]


async def work():
    worker = app.worker(**SETTINGS["worker"])
    running = asyncio.create_task(worker.run())
    while not (worker.is_ready or running.done()):
        await asyncio.sleep(0.01)
    if worker.is_ready:
        print("The worker is ready", flush=True)
    await running


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    asyncio.run(work())
