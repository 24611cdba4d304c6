"""BullMQ for Python. It has tasks of one kind only, `async def`."""

import asyncio

import uvloop
from bullmq import Job, Queue, Worker
from common import ASYNC_BODY, CONCURRENCY, GOAL, JOBS_WAIT, URL
from redis.asyncio import Redis

queue = None


async def start():
    global queue
    pooled = Redis.from_url(URL, decode_responses=True, max_connections=200)
    queue = Queue("default", {"connection": pooled if GOAL == "concurrent" else URL})


async def enqueue(*args):
    return await queue.add("bench", args)


async def enqueue_many(calls):
    return await queue.addBulk([{"name": "bench", "data": call} for call in calls])


async def result(job):
    while not (stored := await Job.fromId(queue, job.id)).finishedOn:
        await asyncio.sleep(0)
    return stored.returnvalue


def work():
    slots = CONCURRENCY if JOBS_WAIT else 1 if GOAL == "latency" else min(CONCURRENCY, 32)

    async def process(job, token):
        return await ASYNC_BODY(*job.data)

    async def serve():
        # Given a URL it sends every command down one connection, each waiting for the last reply.
        connection = Redis.from_url(URL, decode_responses=True, max_connections=200)
        options = {"connection": connection, "concurrency": slots, "autorun": False}
        await Worker("default", process, options).run()

    uvloop.run(serve())
