"""arq, which polls: as often as suits the goal of the trial."""

import uvloop
from arq import Worker, create_pool, func
from arq.connections import RedisSettings
from common import ASYNC_BODY, CONCURRENCY, GOAL, RESULT_TIMEOUT, URL

settings = RedisSettings.from_dsn(URL)
pool = None


async def start():
    global pool
    pool = await create_pool(settings)


async def enqueue(*args):
    return await pool.enqueue_job("bench", *args)


async def result(job):
    return await job.result(timeout=RESULT_TIMEOUT, poll_delay=0)


def work():
    async def bench(context, *args):
        return await ASYNC_BODY(*args)

    async def serve():
        await Worker(
            [func(bench, name="bench")],
            redis_settings=settings,
            max_jobs=CONCURRENCY,
            queue_read_limit=500,
            poll_delay={"latency": 0.001, "idle": 0.5}.get(GOAL, 0),
            log_results=False,
        ).async_run()

    uvloop.run(serve())
