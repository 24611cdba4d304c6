"""blitzq in its reliable mode: Redis Streams, acknowledged with the result."""

import uvloop
from blitzq import Queue, Worker
from common import ASYNC_BODY, CONCURRENCY, RESULT_TIMEOUT, URL

app = Queue(redis_url=URL, mode="reliable")
task = app.task(name="bench")(ASYNC_BODY)

enqueue = task.enqueue
enqueue_sync = task.enqueue_sync
enqueue_many = task.enqueue_many


async def result(job):
    return await job.result(timeout=RESULT_TIMEOUT)


def work():
    uvloop.run(Worker(app, concurrency=CONCURRENCY, threads=2, warn_cpu_bound=False).run())
