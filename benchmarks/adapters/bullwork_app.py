"""bullwork with its default safety, run by its own `bullwork worker` command."""

import os
import sys
import time
from pathlib import Path

from common import ASYNC_BODY, CONCURRENCY, ON_RABBITMQ, RESULT_TIMEOUT, RESULTS_URL, TASK, URL

from bullwork import App

# Only the growth checks set these, so as not to wait a day for a sweep.
options = {
    name: float(value)
    for name in ("result_ttl", "visibility_timeout")
    if (value := os.environ.get(f"BENCH_{name.upper()}"))
}
if ON_RABBITMQ:
    options["results"] = RESULTS_URL

app = App(URL, namespace="bull", **options)
task = app.task(name="bench", **({"executor": "process"} if TASK == "process" else {}))(ASYNC_BODY)

enqueue = task.adelay
enqueue_sync = task.delay
enqueue_many = task.adelay_many


async def result(job):
    return await job.aget(timeout=RESULT_TIMEOUT)


def install():
    app.queue().counts()


def work():
    extra_queues = [f"queue{n}" for n in range(1, int(os.environ.get("BENCH_QUEUES", "1")))]
    queues = ",".join(["default", *extra_queues])
    command = Path(sys.executable).with_name("bullwork")
    os.execv(command, [command, "worker", "bullwork_app:app", "-c", str(CONCURRENCY), "-q", queues])


def load_delayed(count):
    for first in range(0, count, 10_000):
        task.using(countdown=3600).delay_many((x,) for x in range(first, min(first + 10_000, count)))


def add_with_priority(count):
    """Add jobs one by one over ten priorities, and return how many went in a second."""
    tasks = [task.using(priority=priority) for priority in range(1, 11)]
    began = time.perf_counter()
    for x in range(count):
        tasks[x % 10].delay(x)
    return count / (time.perf_counter() - began)


def purge():
    app.queue("default").purge()
