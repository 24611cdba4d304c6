"""A drain of a quorum queue: persistent messages, confirms, late acknowledgements, results in Redis."""

import asyncio
from functools import partial

import aio_pika

from benchmarks.figures import Beat, Measure, Row
from benchmarks.probes import BullworkResultStore
from benchmarks.trial import TrialFailed
from benchmarks.watch import confirm_stored, time_drain, wait_for_count
from tests.support.servers import RabbitServer

DRAIN = Measure(
    "RabbitMQ drain, results in Redis",
    "jobs/s",
    (Beat(3, ("celery",), "Celery"), Beat(1, ("dramatiq",), "Dramatiq")),
)
QUEUES = {"bullwork": "bull.default", "celery": "celery", "dramatiq": "default"}


def drain(rabbit, run, peer):
    with run.trial(peer, url=rabbit.url) as trial:
        redis, jobs = trial.start_redis(), run.job_count(peer, 2 / 3)
        results = BullworkResultStore() if peer.name == "bullwork" else peer.redis
        producer = trial.start_producer()
        producer.request("load", count=jobs)
        worker = trial.start_worker()
        rate = time_drain(worker, partial(results.finished, redis, jobs), jobs).jobs_a_second
        confirm_stored(worker, partial(results.stored, redis), jobs)
        producer.request("check")
        # Celery stores a result first and acknowledges on a later turn of its loop, which a stop would cut off.
        wait_for_count(worker, lambda: jobs - _unacknowledged(rabbit), jobs)
        # Whatever the worker had not acknowledged is back in the queue once it has gone.
        worker.signal()
        worker.wait()
        if left := asyncio.run(_length(rabbit.url, QUEUES[peer.name])):
            raise TrialFailed(f"{left} of {jobs} messages were never acknowledged")
        run.note_rate(peer, rate)
        return {DRAIN: rate}


def _unacknowledged(rabbit):
    """Channels answer as of now. A quorum queue's own figures are up to 5 s old."""
    return sum(map(int, rabbit.ctl("list_channels", "--no-table-headers", "messages_unacknowledged").split()))


async def _length(url, name):
    async with await aio_pika.connect(url) as connection:
        queue = await (await connection.channel()).declare_queue(name, passive=True)
        return queue.declaration_result.message_count


def measure(run):
    with RabbitServer(erlang_flags="") as rabbit:
        run.interleave(partial(drain, rabbit))


ROWS = (Row("rabbitmq", tuple(QUEUES), measure),)
