"""One worker empties a preloaded queue on Redis."""

import sys
import time
from functools import partial
from statistics import median

import psutil
from redis import Redis

from benchmarks.catalog import NODE_PEERS, ON_REDIS, PYTHON_PEERS, ROOT
from benchmarks.figures import AtMost, Beat, Measure, Row
from benchmarks.probes import redis_cpu_seconds, redis_data_bytes
from benchmarks.watch import confirm_stored, time_drain
from tests.support.processes import Process
from tests.support.servers import free_port

MB = 1_000_000
ROUND_TRIP = 0.002
SHORT = 0.5  # the share of a trial's time given to the rows that are slow to run

DRAIN = Measure(
    "Drain, concurrency 100",
    "jobs/s",
    (
        Beat(3, PYTHON_PEERS, "the best Python peer"),
        Beat(2, NODE_PEERS, "the best Node peer"),
        Beat(2, ("blitzq",), "blitzq"),
        Beat(20, ("celery",), "Celery"),
    ),
)
REDIS_CPU = Measure("Redis CPU a job", "µs", (AtMost(14),))
JOB_BYTES = Measure("Redis memory a waiting job", "B", (AtMost(300),))
WORKER_RSS = Measure("Worker process, resident after a drain", "MB", (AtMost(50),))
SUPERVISOR_RSS = Measure("Supervisor and other processes, resident", "MB")
TOTAL_PSS = Measure("All of a worker's processes, proportional set size", "MB", (AtMost(60),))
SERIAL = Measure("Drain, concurrency 1", "jobs/s", (Beat(1, PYTHON_PEERS, "the best Python peer"),))
THREADS = Measure("Drain, a def task on threads", "jobs/s", (Beat(3, ("dramatiq",), "Dramatiq"),))
MIX = Measure("Drain, 1 KB payloads, 10 ms of I/O, 1% failures", "jobs/s")
NETWORK = Measure("Drain, 2 ms round trip to Redis", "jobs/s")
PROXY = Measure("Round trip of a PING through the proxy", "ms")


def drain(run, trial, redis, share=1, **worker_settings):
    store, jobs = trial.peer.redis, run.job_count(trial.peer, share)
    producer = trial.start_producer()
    empty = redis_data_bytes(redis)
    producer.request("load", count=jobs)
    job_bytes = (redis_data_bytes(redis) - empty) / jobs
    worker = trial.start_worker(**worker_settings)
    pace = time_drain(worker, partial(store.finished, redis, jobs), jobs, partial(redis_cpu_seconds, redis))
    confirm_stored(worker, partial(store.stored, redis), jobs)
    producer.request("check")
    run.note_rate(trial.peer, pace.jobs_a_second)
    return pace, job_bytes, worker


def headline(run, peer):
    with run.trial(peer) as trial:
        pace, job_bytes, worker = drain(run, trial, trial.start_redis())
        figures = {DRAIN: pace.jobs_a_second, REDIS_CPU: pace.cpu_a_job * 1e6, JOB_BYTES: job_bytes}
        return figures | _memory(worker)


def _memory(worker):
    processes = [psutil.Process(worker.pid), *worker.children(recursive=True)]
    *others, busiest = sorted(processes, key=lambda process: sum(process.cpu_times()[:2]))
    figures = {WORKER_RSS: busiest.memory_info().rss / MB}
    if others:
        figures[SUPERVISOR_RSS] = sum(process.memory_info().rss for process in others) / MB
    if psutil.LINUX:
        figures[TOTAL_PSS] = sum(process.memory_full_info().pss for process in processes) / MB
    return figures


def variant(measure, share, run, peer, **settings):
    with run.trial(peer, **settings) as trial:
        return {measure: drain(run, trial, trial.start_redis(), share)[0].jobs_a_second}


def over_a_network(run, peer):
    with run.trial(peer, goal="network") as trial:
        redis, port = trial.start_redis(), free_port()
        command = (sys.executable, "-m", "benchmarks.delay_proxy", port, trial.server.port, ROUND_TRIP)
        proxy = Process(*command, cwd=ROOT)
        trial.callback(proxy.close)
        proxy.wait_for_output("ready")
        url, ping = f"redis://127.0.0.1:{port}", _ping_time(port)
        pace, _, _ = drain(run, trial, redis, SHORT, url=url, results_url=url)
        run.record(PROXY, "proxy", ping * 1000)
        return {NETWORK: pace.jobs_a_second}


def _ping_time(port):
    times = []
    with Redis("127.0.0.1", port) as client:
        for _ in range(7):
            began = time.perf_counter()
            client.ping()
            times.append(time.perf_counter() - began)
    return median(times)


def _row(name, peers, measure):
    return Row(name, peers, lambda run: run.interleave(measure))


ROWS = (
    _row("drain", ON_REDIS, headline),
    _row("serial", ON_REDIS, partial(variant, SERIAL, SHORT, concurrency=1)),
    _row("threads", ("bullwork", "blitzq", "ardiq", "dramatiq"), partial(variant, THREADS, SHORT, task="thread")),
)
# These have no target, so a full run takes them last.
REPORTED_ROWS = (
    _row("mix", ON_REDIS, partial(variant, MIX, SHORT, task="mix")),
    _row("network", ON_REDIS, over_a_network),
)
