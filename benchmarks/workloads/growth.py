"""bullwork against itself, at one and ten times the size. Each size has its own Redis; they take turns."""

from contextlib import ExitStack
from functools import partial

from benchmarks.catalog import PEERS
from benchmarks.figures import AtMost, Beat, Measure, Row
from benchmarks.trial import TrialFailed
from benchmarks.watch import time_drain, wait_for_count

BULLWORK = PEERS["bullwork"]
STORE = BULLWORK.redis
SLOW_LOG_FROM_MICROSECONDS = 200


class Backlog:
    """A Redis with `size` jobs in some state, and its producer."""

    def __init__(self, trial, size, batch):
        self.trial, self.size, self.batch = trial, size, batch
        self.name = f"{size:,}"
        self.redis = trial.start_redis()
        self.redis.config_set("slowlog-log-slower-than", SLOW_LOG_FROM_MICROSECONDS)
        self.redis.config_set("slowlog-max-len", 100_000)
        self.producer = trial.start_producer()

    def finished(self):
        return STORE.finished(self.redis, 0)

    def fill(self, count):
        if (missing := count - STORE.waiting(self.redis)) > 0:
            self.producer.request("load", count=missing)

    def drain(self, jobs, **settings):
        """The rate of the next `jobs` jobs."""
        before, worker = self.finished(), self.trial.start_worker(**settings)
        rate = time_drain(worker, lambda: self.finished() - before, jobs).jobs_a_second
        wait_for_count(worker, self.finished, before + jobs)
        worker.signal()
        worker.wait()
        return rate

    def drain_a_batch(self, **settings):
        self.fill(self.batch)
        rate = self.drain(self.batch, **settings)
        self.producer.request("check")
        return rate

    def forget_finished(self, keep=0):
        """Delete the newest finished jobs, so that every round starts from the same size."""
        completed = "bull:default:completed"
        while (extra := self.redis.zcard(completed) - keep) > 0:
            ids = [id for id, _ in self.redis.zpopmax(completed, min(extra, 10_000))]
            self.redis.unlink(*(b"bull:default:" + id for id in ids))

    def slowest_call(self, action):
        """Milliseconds that the slowest Redis call took during `action`."""
        self.redis.slowlog_reset()
        action()
        durations = [entry["duration"] for entry in self.redis.slowlog_get(100_000)]
        return max(durations, default=SLOW_LOG_FROM_MICROSECONDS) / 1000


def _backlogs(run, stack, sizes=None, **settings):
    sizes = sizes or (run.backlog, run.backlog * 10)
    batch = run.backlog // 2
    return [Backlog(stack.enter_context(run.trial(BULLWORK, **settings)), size, batch) for size in sizes]


def _compare(run, title, backlogs, rate):
    small, large = backlogs
    measure = Measure(title, "jobs/s", (Beat(0.8, (small.name,), "the smaller size", subject=large.name),))
    # More rounds than elsewhere: these drains are short, and the first ones also pay for Redis's growth.
    for _ in range(3 * run.rounds):
        for backlog in backlogs:
            run.record(measure, backlog.name, rate(backlog))


def _bounded(run, title, backlogs, action):
    measure = Measure(f"Slowest Redis call, {title}", "ms", tuple(AtMost(50, each.name) for each in backlogs))
    for backlog in backlogs:
        run.record(measure, backlog.name, backlog.slowest_call(partial(action, backlog)))


def waiting(run):
    def drain(backlog):
        backlog.fill(backlog.size)
        rate = backlog.drain(backlog.batch)
        backlog.forget_finished()
        return rate

    def add_with_priority(backlog):
        backlog.producer.request("add_with_priority", count=100)  # connects, and loads the script
        return backlog.producer.request("add_with_priority", count=1000)

    def purge(backlog):
        backlog.producer.request("purge")
        if left := STORE.waiting(backlog.redis):
            raise TrialFailed(f"the purge left {left} jobs")

    with ExitStack() as stack:
        backlogs = _backlogs(run, stack)
        _compare(run, "Drain, by jobs waiting", backlogs, drain)
        for backlog in backlogs:
            backlog.fill(backlog.size)
        _compare(run, "Priority add, by plain jobs waiting", backlogs, add_with_priority)
        _bounded(run, "purge", backlogs, purge)


def delayed(run):
    def drain(backlog):
        rate = backlog.drain_a_batch()
        backlog.forget_finished()
        return rate

    with ExitStack() as stack:
        backlogs = _backlogs(run, stack)
        for backlog in backlogs:
            backlog.producer.request("load_delayed", count=backlog.size)
        _compare(run, "Drain, by jobs delayed", backlogs, drain)


def finished(run):
    def drain(backlog):
        rate = backlog.drain_a_batch()
        backlog.forget_finished(keep=backlog.size)
        return rate

    def sweep(backlog):
        # A result is kept for the ttl of the worker that stored it, so this worker stores those that will expire.
        backlog.fill(run.backlog)
        worker = backlog.trial.start_worker(result_ttl=1)
        wait_for_count(worker, lambda: run.backlog - STORE.waiting(backlog.redis), run.backlog, poll=0.1)
        wait_for_count(worker, lambda: backlog.size + run.backlog - backlog.finished(), run.backlog, poll=0.1)
        worker.close()

    with ExitStack() as stack:
        backlogs = _backlogs(run, stack)
        for backlog in backlogs:
            backlog.fill(backlog.size)
            backlog.drain(backlog.size, concurrency=1000)
        _compare(run, "Drain, by jobs finished", backlogs, drain)
        _bounded(run, "sweep of expired results", backlogs, sweep)


def concurrency(run):
    measure = Measure("Drain, by concurrency", "jobs/s", (Beat(1, ("100",), "concurrency 100", "5,000"),))
    with ExitStack() as stack:
        (backlog,) = _backlogs(run, stack, [run.backlog])
        backlog.batch = run.backlog
        for _ in range(run.rounds):
            for slots in (100, 5000):
                run.record(measure, f"{slots:,}", backlog.drain_a_batch(concurrency=slots))
                backlog.redis.flushall()


def recovery(run):
    def recover(backlog):
        worker = backlog.trial.start_worker()
        wait_for_count(worker, backlog.finished, backlog.size)

    with ExitStack() as stack:
        backlogs = _backlogs(run, stack, (run.backlog // 50, run.backlog // 5), visibility_timeout=3)
        for backlog in backlogs:
            backlog.fill(backlog.size)
            doomed = backlog.trial.start_worker(task="hang", concurrency=backlog.size)
            wait_for_count(doomed, partial(backlog.redis.llen, "bull:default:active"), backlog.size)
            doomed.close()
        _bounded(run, "recovery of a killed worker's jobs", backlogs, recover)


ROWS = tuple(
    Row(f"growth-{check.__name__}", ("bullwork",), check)
    for check in (concurrency, waiting, delayed, finished, recovery)
)
