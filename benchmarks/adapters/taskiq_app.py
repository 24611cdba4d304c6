"""taskiq on Redis Streams, its one Redis broker that acknowledges, once the result is saved."""

import os
import sys

from common import ASYNC_BODY, CONCURRENCY, RESULT_TIMEOUT, RESULT_TTL, URL
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

results = RedisAsyncResultBackend(URL, result_ex_time=RESULT_TTL, max_connection_pool_size=200)
broker = RedisStreamBroker(URL, consumer_id="0", max_connection_pool_size=200).with_result_backend(results)
task = broker.register_task(ASYNC_BODY, task_name="bench")

start = broker.startup
enqueue = task.kiq


async def result(job):
    return (await job.wait_result(check_interval=0, timeout=RESULT_TIMEOUT)).return_value


def work():
    arguments = ["--workers", "1", "--max-async-tasks", str(CONCURRENCY), "--max-prefetch", "100"]
    arguments += ["--ack-type", "when_saved", "--no-parse", "--log-level", "WARNING"]
    os.execv(sys.executable, [sys.executable, "-m", "taskiq", "worker", "taskiq_app:broker", *arguments])
