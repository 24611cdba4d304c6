"""PgQueuer on asyncpg. It keeps a log row for each job, and no result."""

import json

import asyncpg
import psycopg
import uvloop
from common import ASYNC_BODY, CONCURRENCY, URL
from pgqueuer import PgQueuer
from pgqueuer.db import AsyncpgDriver, SyncPsycopgDriver
from pgqueuer.queries import Queries, SyncQueries

queries = sync_queries = None


async def start():
    global queries, sync_queries
    queries = Queries(AsyncpgDriver(await asyncpg.connect(URL)))
    sync_queries = SyncQueries(SyncPsycopgDriver(psycopg.connect(URL, autocommit=True)))
    await queries.install()


async def enqueue(*args):
    return await queries.enqueue("bench", json.dumps(args).encode())


def enqueue_sync(*args):
    return sync_queries.enqueue("bench", json.dumps(args).encode())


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
