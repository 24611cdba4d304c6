"""Celery with late acknowledgements. On RabbitMQ: confirms and a quorum queue."""

import os
import sys

from celery import Celery
from common import CONCURRENCY, GOAL, ON_RABBITMQ, RESULT_TIMEOUT, RESULTS_URL, SYNC_BODY, TASK, URL

app = Celery("bench", broker=URL, backend=RESULTS_URL)
app.conf.update(
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    worker_prefetch_multiplier=100,
)
if ON_RABBITMQ:
    app.conf.update(task_default_queue_type="quorum", broker_transport_options={"confirm_publish": True})

task = app.task(name="bench")(SYNC_BODY)

enqueue_sync = task.delay


def result_sync(job):
    return job.get(timeout=RESULT_TIMEOUT)


def work():
    pool = "gevent" if GOAL == "network" else {"mix": "threads", "process": "prefork"}.get(TASK, "solo")
    arguments = ["--pool", pool, "--concurrency", str(1 if pool == "solo" else CONCURRENCY)]
    arguments += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    os.execv(sys.executable, [sys.executable, "-m", "celery", "-A", "celery_app", "worker", *arguments])
