"""What is measured. A row's function is given a `Cell` and a size, and times one part of what it does."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from bullwork import chain, chord
from bullwork.brokers.contracts import MAX_BATCH

INTERFACES = ("async", "sync", "cli", "django")
IN_CODE = ("async", "sync", "django")
KEYS = 100


@dataclass(frozen=True)
class Row:
    title: str
    #: The smaller size. The cost is given for each of this many, unless the function returns another count.
    size: int
    measure: Callable
    interfaces: tuple[str, ...] = IN_CODE
    on_rabbitmq: bool = True

    def scaled(self, scale: float) -> int:
        return max(1, round(self.size * scale))


def _numbers(size, keys=None):
    return [(x % (keys or size),) for x in range(size)]


def drain(task, keys=None, **options):
    def measure(cell, size):
        getattr(cell.tasks, task).using(**options).delay_many(_numbers(size, keys))
        cell.time_worker(size, failing=task == "fails")

    return measure


def in_process(cell, size):
    cell.tasks.in_process.delay_many(_numbers(size))
    cell.time_worker(size, app=cell.tasks.process_app, concurrency=2)


def payloads(length):
    def measure(cell, size):
        cell.tasks.length.delay_many([("p" * length,)] * size)
        cell.time_worker(size)

    return measure


def chains(cell, size):
    count = max(1, size // 10)
    for x in range(count):
        chain(cell.tasks.plain.s(x), *[cell.tasks.plain.s()] * 9).delay()
    cell.time_worker(count * 10)
    return count * 10


def one_chord(cell, size):
    chord([cell.tasks.plain.s(x) for x in range(size)], cell.tasks.total.s()).delay()
    cell.time_worker(size + 1)


def lone_jobs(cell, size):
    queues = [f"queue{number}" for number in range(size)]
    cell.time_round_trips([cell.tasks.plain.using(queue=queues[-1])] * 20, queues)
    return 20


def enqueue(options=lambda x: {}):
    def measure(cell, size):
        plain = cell.tasks.plain
        cell.time_calls((plain.using(**options(x)) if options(x) else plain, "delay", x) for x in range(size))

    return measure


def enqueue_many(cell, size):
    lines = "".join(f'{{"x": {x}}}\n' for x in range(size))
    cell.time_calls([(cell.tasks.plain, "delay_many", _numbers(size))], ["send", "plain"], lines)


def start_chains(cell, size):
    plain = cell.tasks.plain
    cell.time_calls((plain.s(x) | plain.s() | plain.s(), "delay") for x in range(size))


def _ended(cell, task, size):
    jobs = task.delay_many(_numbers(size))
    cell.work(size, failing=task is cell.tasks.fails)
    return jobs


def read(method, *args):
    def measure(cell, size):
        cell.time_calls((job, method, *args) for job in _ended(cell, cell.tasks.plain, size))

    return measure


def get_many(cell, size):
    cell.time_calls([(cell.app, "get_many", _ended(cell, cell.tasks.plain, size))])


def list_jobs(cell, size):
    cell.tasks.plain.delay_many(_numbers(size))
    command = ["jobs", "-s", "pending", "-n", size]
    page = cell.time_calls([(cell.app.queue(), "jobs", "pending", {"limit": min(size, MAX_BATCH)})], command)
    return page and len(page)


def search(cell, size):
    cell.tasks.plain.delay_many(_numbers(size))
    return cell.time_calls([(cell.app, "find_jobs", {"state": "pending", "data": {"x": size - 1}})]).scanned


def revoke(cell, size):
    jobs = cell.tasks.plain.delay_many(_numbers(size))
    cell.time_calls(((job, "revoke") for job in jobs), ["revoke", *(job.id for job in jobs)])


def replay(cell, size):
    _ended(cell, cell.tasks.fails, size)
    cell.time_calls([(cell.app, "replay_dead_letters")], ["dead", "replay", "--all"])


def purge(cell, size):
    cell.tasks.plain.delay_many(_numbers(size))
    cell.time_calls([(cell.app.queue(), "purge")], ["purge", "default", "--yes"])


def save_schedules(cell, size):
    call = cell.tasks.plain.s(1)
    cell.time_calls((cell.app, "save_schedule", f"s{x}", call, {"cron": "0 3 1 1 *"}) for x in range(size))
    for x in range(size):
        cell.app.delete_schedule(f"s{x}")


def _mixed_backlog(cell, size):
    """Half of it has one of ten priorities."""
    size = max(size, 200)
    tasks = [cell.tasks.plain.using(priority=priority) for priority in range(1, 11)]
    jobs = [job for task in tasks for job in task.delay_many(_numbers(size // 20))]
    return tasks, jobs + cell.tasks.plain.delay_many(_numbers(size // 2))


def priority_in_backlog(cell, size):
    tasks, _ = _mixed_backlog(cell, size)
    cell.time_calls((task, "delay", 1) for task in tasks * 10)
    return 100


def revoke_in_backlog(cell, size):
    _, jobs = _mixed_backlog(cell, size)
    cell.time_calls((job, "revoke") for job in random.Random(0).sample(jobs, 100))
    return 100


ROWS = {
    "plain": Row("Run a plain job", 2000, drain("plain")),
    "failure": Row("Run a job that fails", 300, drain("fails")),
    "retry": Row("Run a job that fails once and then succeeds", 300, drain("retries")),
    "process": Row('Run with `executor="process"`, two slots', 50, in_process),
    "time-limit": Row("Run with a time limit", 300, drain("timed")),
    "progress": Row("Run with progress and a log line", 300, drain("reports")),
    "delayed": Row("Run a delayed job that is due", 300, drain("plain", countdown=0.001)),
    "rate-limit": Row("Run under a rate limit", 300, drain("rated")),
    "max-concurrency": Row("Run under `max_concurrency=1`, 100 keys", 300, drain("capped", KEYS)),
    "fair": Row("Run with 100 fair keys", 300, drain("fair", KEYS), on_rabbitmq=False),
    "ordered": Row("Run with 100 order keys", 300, drain("ordered", KEYS)),
    "durable": Row("Run a durable job of one step", 200, drain("durable")),
    "chain": Row("Run a step in chains of ten", 200, chains),
    "chord": Row("Run a member of a chord", 200, one_chord),
    "100kb": Row("Run with a 100 KB payload", 30, payloads(100_000), ("async",)),
    "5mb": Row("Run with a 5 MB payload", 2, payloads(5_000_000), ("async",)),
    "enqueue": Row("Enqueue, one call at a time", 20, enqueue()),
    "enqueue-delayed": Row("Enqueue with a countdown", 20, enqueue(lambda x: {"countdown": 600})),
    "enqueue-dedupe": Row("Enqueue with a deduplication key", 20, enqueue(lambda x: {"dedupe_key": f"k{x}"})),
    "enqueue-debounce": Row("Enqueue, debounced", 20, enqueue(lambda x: {"dedupe_key": "k", "debounce": 60})),
    "enqueue-many": Row("Enqueue in bulk", 500, enqueue_many, INTERFACES),
    "enqueue-chain": Row("Build and start a chain of three", 10, start_chains),
    "get": Row("Read a finished result with `get`", 20, read("get")),
    "get-timeout": Row("Read a finished result with `get` and a timeout", 20, read("get", 60)),
    "get-many": Row("Read a finished result with `get_many`", 2000, get_many, ("async", "sync")),
    "info": Row("Read a job with `info`", 20, read("info")),
    "list": Row("List a waiting job", 100, list_jobs, INTERFACES, on_rabbitmq=False),
    "search": Row("Pass over a job in a search", 500, search, ("async", "sync"), on_rabbitmq=False),
    "revoke": Row("Revoke a waiting job", 20, revoke, INTERFACES),
    "replay": Row("Replay a dead letter", 100, replay, INTERFACES),
    "purge": Row("Purge a waiting job", 500, purge, INTERFACES),
    "schedule": Row("Save a schedule", 10, save_schedules),
    # These come last, since the queues stay, and a store may be slower for a while after it has held so much.
    "queues": Row("Enqueue to result among this many idle queues", 100, lone_jobs, ("async",), on_rabbitmq=False),
    "backlog-priority": Row(
        "Enqueue with a priority into a mixed backlog", 20_000, priority_in_backlog, ("sync",), False
    ),
    "backlog-revoke": Row("Revoke in a mixed backlog", 20_000, revoke_in_backlog, ("sync",), False),
}
