"""One producer adds jobs to Redis, with no worker running."""

from functools import partial

from benchmarks.catalog import PYTHON_PEERS
from benchmarks.figures import Beat, Measure, Row
from benchmarks.trial import TrialFailed

ASYNC = Measure("Enqueue one by one, async", "jobs/s", (Beat(1, PYTHON_PEERS, "the best Python peer"),))
SYNC = Measure("Enqueue one by one, sync", "jobs/s", (Beat(1, ("dramatiq",), "Dramatiq"),))
BULK = Measure("Bulk enqueue", "jobs/s", (Beat(1.5, PYTHON_PEERS, "the best Python peer"),))
BULK_SIZES = (1_000, 10_000)


def enqueue(measure, request, variations, run, peer, **settings):
    """The best rate over `variations` of the request's arguments."""
    with run.trial(peer, **settings) as trial:
        redis, producer = trial.start_redis(), trial.start_producer()
        replies = [producer.request(request, seconds=run.seconds / 4, **each) for each in variations]
        sent, found = sum(reply["stored"] for reply in replies), peer.redis.waiting(redis)
        if found != sent:
            raise TrialFailed(f"{found} jobs are waiting, of {sent} enqueued")
        return {measure: max(reply["rate"] for reply in replies)}


def _row(name, peers, measure, variations=({},)):
    request = name.replace("-", "_")
    return Row(name, peers, lambda run: run.interleave(partial(enqueue, measure, request, variations)))


_WITH_BULK = ("bullwork", "blitzq", "ardiq", "bull", "bullmq", "bullmq-py")
WITH_ASYNC, WITH_SYNC = (*_WITH_BULK, "taskiq", "arq"), ("bullwork", "blitzq", "dramatiq", "celery")

ROWS = (
    _row("enqueue-async", WITH_ASYNC, ASYNC),
    _row("enqueue-sync", WITH_SYNC, SYNC),
    _row("enqueue-bulk", _WITH_BULK, BULK, [{"size": size} for size in BULK_SIZES]),
)
