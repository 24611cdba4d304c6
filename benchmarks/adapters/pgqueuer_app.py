"""PgQueuer on asyncpg. It keeps a log row for each job, and no result."""

import json
import threading

import asyncpg
import psycopg
import uvloop
from common import ASYNC_BODY, CONCURRENCY, GOAL, URL
from pgqueuer import PgQueuer
from pgqueuer.db import AsyncpgDriver, AsyncpgPoolDriver, SyncPsycopgDriver
from pgqueuer.queries import Queries, SyncQueries

queries = None
own = threading.local()


async def start():
    global queries
    if GOAL == "concurrent":
        queries = Queries(AsyncpgPoolDriver(await asyncpg.create_pool(URL)))
    else:
        queries = Queries(AsyncpgDriver(await asyncpg.connect(URL)))
    await queries.install()


async def enqueue(*args):
    return await queries.enqueue("bench", json.dumps(args).encode())


def enqueue_sync(*args):
    if not hasattr(own, "queries"):
        own.queries = SyncQueries(SyncPsycopgDriver(psycopg.connect(URL, autocommit=True)))
    return own.queries.enqueue("bench", json.dumps(args).encode())


async def enqueue_many(calls):
    payloads = [json.dumps(call).encode() for call in calls]
    return await queries.enqueue(["bench"] * len(calls), payloads, [0] * len(calls))


def work():
    async def serve():
        queuer = PgQueuer(AsyncpgDriver(await asyncpg.connect(URL)))

        @queuer.entrypoint("bench")
        async def process(job):
            await ASYNC_BODY(*json.loads(job.payload))

        # The largest batch that it allows for this many slots.
        await queuer.run(batch_size=CONCURRENCY // 2, max_concurrent_tasks=CONCURRENCY)

    uvloop.run(serve())
