"""The producer of one Python library: answers JSON requests, one a line, through its adapter."""

import asyncio
import importlib
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import common
import uvloop

adapter = importlib.import_module(sys.argv[1])
run = asyncio.Runner(loop_factory=uvloop.new_event_loop).run
PADDING = ("p" * 1024,) if common.TASK == "mix" else ()
samples = {}


def _add_all(calls):
    if hasattr(adapter, "enqueue_many"):
        return run(adapter.enqueue_many(calls))
    if hasattr(adapter, "enqueue"):

        async def one_by_one():
            return [await adapter.enqueue(*call) for call in calls]

        return run(one_by_one())
    if common.ON_RABBITMQ:  # each publish waits for a confirm, so several at once load sooner
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda call: adapter.enqueue_sync(*call), calls))
    return [adapter.enqueue_sync(*call) for call in calls]


def install():
    """Answers once the library's tables are there."""
    if hasattr(adapter, "install"):
        adapter.install()


def load(count):
    """Preload jobs, and keep an even sample of them for `check`."""
    samples.clear()
    stride = max(1, count // 50)
    for first in range(0, count, 10_000):
        numbers = range(first, min(first + 10_000, count))
        jobs = _add_all([(x, *PADDING) for x in numbers])
        samples.update({x: jobs[x - first] for x in numbers[::stride] if x % 100 != 99})


def check():
    """Read the sampled results back through the library's own API."""
    for x, job in samples.items():
        value = run(adapter.result(job)) if hasattr(adapter, "result") else adapter.result_sync(job)
        if value != x:
            raise AssertionError(f"job {x} stored {value!r}")


def _timed(add_some, seconds):
    """Call `add_some`, which returns how many jobs it added, for a warm-up and then for `seconds`."""
    stored = 0
    for duration in (seconds / 5, seconds):
        added, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < duration:
            added += add_some()
        stored += added
    return {"rate": added / elapsed, "stored": stored}


def enqueue_async(seconds):
    async def add_some():
        for x in range(200):
            await adapter.enqueue(x)
        return 200

    return _timed(lambda: run(add_some()), seconds)


def enqueue_sync(seconds):
    def add_some():
        for x in range(200):
            adapter.enqueue_sync(x)
        return 200

    return _timed(add_some, seconds)


def _timed_together(run_callers, seconds):
    """As `_timed`. `run_callers` takes a deadline, and returns how many jobs each caller added by then."""
    stored = 0
    for duration in (seconds / 2, seconds):  # the first also opens the connections
        began = time.perf_counter()
        added = sum(run_callers(began + duration))
        elapsed, stored = time.perf_counter() - began, stored + added
    return {"rate": added / elapsed, "stored": stored}


def enqueue_from_coroutines(seconds, callers):
    async def caller(deadline):
        added = 0
        while time.perf_counter() < deadline:
            await adapter.enqueue(added)
            added += 1
        return added

    async def together(deadline):
        return await asyncio.gather(*(caller(deadline) for _ in range(callers)))

    return _timed_together(lambda deadline: run(together(deadline)), seconds)


def enqueue_from_threads(seconds, callers):
    def caller(deadline):
        added = 0
        while time.perf_counter() < deadline:
            adapter.enqueue_sync(added)
            added += 1
        return added

    with ThreadPoolExecutor(callers) as pool:
        return _timed_together(lambda deadline: pool.map(caller, [deadline] * callers), seconds)


def enqueue_bulk(seconds, size):
    calls = [(x,) for x in range(size)]
    return _timed(lambda: len(run(adapter.enqueue_many(calls))), seconds)


def enqueue_spaced(count, pause):
    """When each enqueue call began, by the clock of the `stamp` task."""

    async def add(x):
        await asyncio.sleep(pause * random.uniform(0.5, 1.5))
        began = time.monotonic()
        await adapter.enqueue(x)
        return began

    return [run(add(x)) for x in range(count)]


async def _call(x):
    if hasattr(adapter, "result"):
        return await adapter.result(await adapter.enqueue(x))
    return adapter.result_sync(adapter.enqueue_sync(x))


def round_trips(seconds, pause):
    """Milliseconds from each enqueue to its result, or for the `clock` task to its handler's start."""

    async def measure():
        for x in range(5 if common.TASK == "clock" else 100):  # also waits for the worker to start
            await _call(x)
        times, deadline = [], time.monotonic() + seconds
        while time.monotonic() < deadline:
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))  # never in step with a poll
            began = time.time()
            value = await _call(7)
            if common.TASK != "clock" and value != 7:
                raise AssertionError(f"the result was {value!r}")
            times.append(((value if common.TASK == "clock" else time.time()) - began) * 1000)
        return times

    return run(measure())


def main():
    replies, sys.stdout = sys.stdout, sys.stderr
    if hasattr(adapter, "start"):
        run(adapter.start())
    for line in sys.stdin:
        name, arguments = json.loads(line)
        request = globals().get(name) or getattr(adapter, name)
        print(json.dumps(request(**arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main()
