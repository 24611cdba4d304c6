"""Oban for Python, the open-source edition. It keeps each job's row, with its result."""

import asyncio
from base64 import b64decode

import erlpack
import uvloop
from common import ASYNC_BODY, CONCURRENCY, GOAL, URL
from oban import Oban, Record, schema, worker

oban = None


@worker(queue="default")
class Bench:
    async def process(self, job):
        return Record(await ASYNC_BODY(job.args["x"]))


async def start():
    global oban
    pool = await Oban.create_pool(URL)
    await schema.install(pool)
    oban = Oban(pool=pool)


async def enqueue(x):
    return await oban.enqueue(Bench.new({"x": x}))


async def enqueue_many(calls):
    return await oban.enqueue_many([Bench.new({"x": x}) for (x,) in calls])


async def result(job):
    stored = await oban.get_job(job.id)
    return erlpack.unpack(b64decode(stored.meta["return"] + "=="))


def work():
    async def serve():
        # Its default pause of 5 ms before a fetch helps a drain, and holds up a lone job.
        queue = {"limit": CONCURRENCY, "debounce_interval": 0 if GOAL == "latency" else 0.005}
        async with Oban(pool=await Oban.create_pool(URL), queues={"default": queue}):
            await asyncio.Event().wait()

    uvloop.run(serve())
