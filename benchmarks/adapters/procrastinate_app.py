"""Procrastinate. It keeps each job's row and events, and no result."""

import uvloop
from common import ASYNC_BODY, CONCURRENCY, URL
from procrastinate import App, PsycopgConnector

app = App(connector=PsycopgConnector(conninfo=URL))
task = app.task(name="bench")(ASYNC_BODY)


async def start():
    await app.open_async()
    await app.schema_manager.apply_schema_async()


async def enqueue(x):
    return await task.defer_async(x=x)


async def enqueue_many(calls):
    return await task.batch_defer_async(*({"x": x} for (x,) in calls))


def work():
    async def serve():
        async with app.open_async():
            await app.run_worker_async(concurrency=CONCURRENCY)

    uvloop.run(serve())
