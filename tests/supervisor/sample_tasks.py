"""The app that these tests run. Each test gets a copy named tasks.py, in a folder of its own."""

import asyncio
import contextlib
import ctypes
import dataclasses
import datetime
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from bullwork import App, Backoff, Reject, Retry, current

log = logging.getLogger("shop")
hoard = []


def note(name):
    with open(f"{name}.notes", "a") as notes:
        notes.write(f"{os.getpid()}\n")


@contextlib.asynccontextmanager
async def lifespan():
    if Path("database-down").exists():
        raise ConnectionError("the database is down")
    yield f"opened in {os.getpid()}"
    note("closed")


app = App(namespace=os.environ["SAMPLE_NAMESPACE"], lifespan=lifespan)


def hold_the_gil(seconds):
    # PyDLL does not release the GIL around a call.
    ctypes.PyDLL(None).sleep(seconds)


def wait_for_gate():
    while not Path("gate").exists():
        time.sleep(0.02)


@app.task
async def pid():
    return os.getpid()


@app.task
async def gated(name):
    note(name)
    while not Path("gate").exists():
        await asyncio.sleep(0.02)
    return os.getpid()


@app.task
def gated_thread(name):
    note(name)
    wait_for_gate()
    return os.getpid()


@app.task(max_concurrency=1)
async def limited(name):
    return await gated(name)


@app.task
async def gated_loop(name):
    return gated_thread(name)


@app.task
async def spin_loop(name):
    note(name)
    while not Path("gate").exists():
        pass


@app.task(max_concurrency=1)
async def limited_gil(name, seconds):
    note(name)
    hold_the_gil(seconds)
    return time.time()


@app.task
def gil(name, seconds):
    note(name)
    hold_the_gil(seconds)
    return "done"


@app.task
def grow(megabytes):
    hoard.append(b"x" * (megabytes << 20))
    return os.getpid()


@app.task
def say(text):
    log.warning("%s", text, extra={"order": 7})


@app.task
async def spawn_exit(kind):
    async def leave():
        raise {"exit": SystemExit(3), "interrupt": KeyboardInterrupt()}[kind]

    await asyncio.create_task(leave())


@app.task
def fork_and_terminate():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    time.sleep(0.2)
    child.terminate()
    child.join()
    return child.exitcode


@app.task
def imported(names):
    return [name for name in names if name in sys.modules]


@dataclasses.dataclass
class Order:
    number: int
    at: datetime.datetime


# Only on request, since a pool costs every worker some start-up time.
if os.environ.get("SAMPLE_POOL"):

    @app.middleware
    @contextlib.contextmanager
    def noting(job):
        note(f"middleware-{job.id}")
        yield

    @app.task(executor="process")
    def next_order(order: Order) -> Order:
        return Order(order.number + 1, order.at)

    @app.task(executor="process")
    async def introspect():
        job = current()
        job.progress({"done": 1})
        job.log("a line")
        log.warning("from the pool")
        return {"pid": os.getpid(), "id": job.id, "resources": job.resources}

    @app.task(executor="process")
    def chatter(lines):
        for number in range(lines):
            current().log(f"{number} {'x' * 1000}")
        return "y" * 3_000_000

    @app.task(executor="process", soft_time_limit=0.2)
    def polite():
        while not current().soft_time_limit_exceeded:
            time.sleep(0.01)
        return "wound up"

    @app.task(executor="process")
    def isolated_gate(name):
        return gated_thread(name)

    @app.task(executor="process")
    def stuck(name):
        command = [sys.executable, "-c", "import time; time.sleep(600)"]
        helpers = [subprocess.Popen(command), subprocess.Popen(command, start_new_session=name == "escaping")]
        Path(f"{name}.helpers").write_text(" ".join(str(helper.pid) for helper in helpers))
        gil(name, 600)

    @app.task(executor="process", time_limit=0.5)
    def overdue(name):
        gil(name, 600)

    @app.task(executor="process")
    def die(how):
        current().log("last line")
        if how == "segfault":
            ctypes.string_at(0)
        elif how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        os._exit(7)

    @app.task(executor="process", retries=1, retry_on=KeyError, backoff=Backoff.none())
    def fail(how):
        if how == "unencodable":
            return object()
        raise {"key": KeyError("k"), "value": ValueError("v"), "retry": Retry(0), "reject": Reject()}[how]
