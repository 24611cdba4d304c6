"""Timing a worker from outside, by how fast finished jobs appear in its store."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.trial import TrialFailed
from tests.support.processes import Process

POLL = 0.01
STALL = 20
# The timed part leaves out start-up and warm-up, and the last jobs, which no longer fill the slots.
FIRST, LAST = 0.15, 0.98


@dataclass(frozen=True)
class Sample:
    at: float
    finished: int
    cpu: float


@dataclass(frozen=True)
class Pace:
    jobs_a_second: float
    cpu_a_job: float


def wait_for_count(worker: Process, count: Callable[[], int], wanted: float, poll: float = POLL) -> int:
    last, last_change = None, time.monotonic()
    while (now := count()) < wanted:
        if now != last:
            last, last_change = now, time.monotonic()
        if not worker.is_running or time.monotonic() - last_change > STALL:
            what = "stalled" if worker.is_running else f"exited with {worker.returncode}"
            raise TrialFailed(f"the worker {what} at {now} of {wanted:.0f}:\n{worker.output[-2000:]}")
        time.sleep(poll)
    return now


def time_drain(worker: Process, finished: Callable[[], int], jobs: int, cpu: Callable[[], float] = float) -> Pace:
    def sample(wanted):
        count = wait_for_count(worker, finished, wanted)
        return Sample(time.perf_counter(), count, cpu())

    first, last = sample(jobs * FIRST), sample(jobs * LAST)
    done = last.finished - first.finished
    if done < jobs / 4:
        raise TrialFailed(f"{jobs} jobs went too fast to time: raise --seconds or --backlog")
    return Pace(done / (last.at - first.at), (last.cpu - first.cpu) / done)


def confirm_stored(worker: Process, stored: Callable[[], int], jobs: int) -> None:
    if (found := wait_for_count(worker, stored, jobs, poll=0.05)) != jobs:
        raise TrialFailed(f"{found} outcomes were stored for {jobs} jobs")
