"""Drains on Redis that are bound by CPU and not by waiting: the mix with slots to spare, and a pool of processes."""

from functools import partial

import psutil

from benchmarks.figures import Beat, Measure, Row
from benchmarks.probes import redis_cpu_seconds
from benchmarks.watch import confirm_stored, time_drain

SLOTS = 2000
# The other peers use a whole core before they fill the 100 slots of the `mix` row, so more slots cannot help them.
FASTEST = ("blitzq", "ardiq", "bull", "bullmq")

MIX = Measure(f"Drain, the mix at concurrency {SLOTS:,}", "jobs/s", (Beat(2, FASTEST, "the best peer"),))
MIX_CPU = Measure("CPU a job in that mix, worker and Redis together", "µs", (Beat(2, FASTEST, "the best peer"),))
POOL = Measure("Drain, a def task on two processes", "jobs/s", (Beat(3, ("celery",), "Celery's prefork pool"),))
POOL_CPU = Measure("CPU a job on those processes, worker and Redis together", "µs")


def drain(rate, cpu, least_jobs, run, peer, **settings):
    with run.trial(peer, **settings) as trial:
        redis, jobs = trial.start_redis(), max(run.job_count(peer), least_jobs)
        producer = trial.start_producer()
        producer.request("load", count=jobs)
        worker = trial.start_worker()
        pace = time_drain(worker, partial(peer.redis.finished, redis, jobs), jobs, partial(_cpu_seconds, worker, redis))
        confirm_stored(worker, partial(peer.redis.stored, redis), jobs)
        producer.request("check")
        run.note_rate(peer, pace.jobs_a_second)
        return {rate: pace.jobs_a_second, cpu: pace.cpu_a_job * 1e6}


def _cpu_seconds(worker, redis):
    processes = [psutil.Process(worker.pid), *worker.children(recursive=True)]
    return redis_cpu_seconds(redis) + sum(sum(process.cpu_times()[:2]) for process in processes)


# Enough jobs that the slots are filled many times over.
_mix = partial(drain, MIX, MIX_CPU, 10 * SLOTS, task="mix", concurrency=SLOTS)
_pool = partial(drain, POOL, POOL_CPU, 0, task="process", concurrency=2)

ROWS = (
    Row("mix-2000", ("bullwork", *FASTEST), lambda run: run.interleave(_mix)),
    Row("processes", ("bullwork", "celery"), lambda run: run.interleave(_pool)),
)
