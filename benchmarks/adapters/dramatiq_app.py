"""Dramatiq, which always acknowledges after the task. On RabbitMQ: confirms and a quorum queue."""

import os
import sys

import dramatiq
from common import CONCURRENCY, GOAL, JOBS_WAIT, ON_RABBITMQ, RESULT_TIMEOUT, RESULTS_URL, SYNC_BODY, URL
from dramatiq.middleware import Retries
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

middleware = [Retries(), Results(backend=RedisBackend(url=RESULTS_URL))]

if ON_RABBITMQ:
    from dramatiq.brokers.rabbitmq import RabbitmqBroker

    class QuorumBroker(RabbitmqBroker):
        def _build_queue_arguments(self, queue_name):
            return {**super()._build_queue_arguments(queue_name), "x-queue-type": "quorum"}

    broker = QuorumBroker(url=URL, confirm_delivery=True, middleware=middleware)
else:
    from dramatiq.brokers.redis import RedisBroker

    broker = RedisBroker(url=URL, middleware=middleware)

dramatiq.set_broker(broker)
task = dramatiq.actor(SYNC_BODY, actor_name="bench", store_results=True, max_retries=0)

enqueue_sync = task.send


def result_sync(message):
    return message.get_result(block=True, timeout=RESULT_TIMEOUT * 1000)


def work():
    threads = CONCURRENCY if JOBS_WAIT else 8 if ON_RABBITMQ else 1
    os.environ.update(dramatiq_queue_prefetch="1000")
    if GOAL != "idle":
        os.environ.update(dramatiq_worker_timeout="1" if GOAL == "latency" else "20")
    arguments = ["dramatiq_app", "--processes", "1", "--threads", str(threads)]
    os.execv(sys.executable, [sys.executable, "-m", "dramatiq", *arguments])
