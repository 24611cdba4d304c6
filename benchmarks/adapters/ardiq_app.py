"""ardiq: a Rust core on Redis Streams."""

import uvloop
from ardiq import Ardiq
from common import ASYNC_BODY, CONCURRENCY, RESULT_TIMEOUT, URL

app = Ardiq(URL, concurrency=CONCURRENCY)
task = app.task(name="bench", max_retries=0)(ASYNC_BODY)

enqueue = task.enqueue


async def enqueue_many(calls):
    return await app.enqueue_many([task.prepare(*call) for call in calls])


async def result(job):
    return (await job.result(timeout=RESULT_TIMEOUT)).value


def work():
    uvloop.run(app.run())
