"""An app for workers that run in the test's own process. Their pools import it."""

import contextlib
import functools
import os
import resource
import time
from contextvars import ContextVar
from pathlib import Path

from bullwork import App, Reject

app = App("memory://")
is_wrapped = ContextVar("is_wrapped", default=False)


@app.middleware
@contextlib.contextmanager
def marking(job):
    token = is_wrapped.set(True)
    yield
    is_wrapped.reset(token)


def plain_decorator(function):
    return functools.wraps(function)(lambda: function())


@app.task(executor="process")
@plain_decorator
async def decorated():
    return is_wrapped.get()


@app.task(executor="process")
def meet(folder: str, others: int):
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) <= others:
        time.sleep(0.01)
    return os.getpid()


@app.task(executor="process")
def die():
    os._exit(7)


@app.task(executor="process")
def exhaust_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30, before[1]))
    try:
        bytearray(16 << 30)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@app.task(executor="process")
def enqueue_another():
    die.delay()


@app.task(executor="process")
def reject_in_a_group():
    raise BaseExceptionGroup("as a task group would", [Reject()])


@app.task(executor="process", rate_limit="2/0.2s")
def paced():
    return time.time()


@app.task(executor="process")
async def echo(text: str):
    return text
