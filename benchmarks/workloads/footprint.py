"""What a library costs while it does nothing: its import, and an idle worker's Redis commands."""

import subprocess
import time
from contextlib import ExitStack
from statistics import median

from benchmarks.catalog import ON_REDIS, PYTHON_PEERS
from benchmarks.figures import AtMost, Measure, Row
from benchmarks.trial import TrialFailed
from benchmarks.watch import wait_for_count

IMPORT = Measure("Import, as far as the class that declares tasks", "ms", (AtMost(80),))
MANY_QUEUES = "bullwork, 100 queues"
IDLE = Measure("Idle worker, Redis commands, those inside scripts included", "a second", (AtMost(10),))
IDLE_CPU = Measure("Idle worker, Redis CPU", "ms a second")


def import_time(run, peer):
    program = f"from time import perf_counter as t; began = t(); {peer.app_import}; print(t() - began)"
    command = [run.environments[peer.name].python, "-I", "-c", program]
    return {IMPORT: median(float(subprocess.check_output(command)) for _ in range(3)) * 1000}


def idle(run):
    """All the workers idle at once, each on its own Redis, for long enough to see their slow timers."""
    entrants = [(peer.name, peer, {}) for peer in run.peers]
    entrants += [(MANY_QUEUES, peer, {"queues": 100}) for peer in run.peers if peer.name == "bullwork"]
    with ExitStack() as trials:
        started = {}
        for name, peer, settings in entrants:
            with run.reporting("idle", name):
                started[name] = _start_idle(trials.enter_context(run.trial(peer, goal="idle", **settings)))
        time.sleep(1)
        before = {name: _totals(redis) for name, (redis, _) in started.items()}
        time.sleep(run.seconds * 10)
        for name, (redis, worker) in started.items():
            with run.reporting("idle", name):
                if not worker.is_running:
                    raise TrialFailed(f"the worker exited:\n{worker.output[-2000:]}")
                seconds, commands, cpu = (b - a for a, b in zip(before[name], _totals(redis), strict=True))
                run.record(IDLE, name, (commands - 1) / seconds)  # less our own INFO
                run.record(IDLE_CPU, name, cpu * 1000 / seconds)


def _start_idle(trial):
    """A worker that has shown, by running one job, that it is up."""
    redis, producer = trial.start_redis(), trial.start_producer()
    worker = trial.start_worker()
    producer.request("load", count=1)
    wait_for_count(worker, lambda: trial.peer.redis.stored(redis), 1)
    producer.close()
    return redis, worker


def _totals(redis):
    info = redis.info()
    return time.monotonic(), info["total_commands_processed"], info["used_cpu_sys"] + info["used_cpu_user"]


ROWS = (
    Row("import", ("bullwork", *PYTHON_PEERS), lambda run: run.interleave(import_time)),
    Row("idle", ON_REDIS, idle),
)
