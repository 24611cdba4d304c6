"""Times a chord of 10,000 members against one of 100,000, and finds the slowest Redis call of each.

python -m benchmarks.workflows [--sizes 10000 100000] [--workers 2]
"""

import argparse
import contextlib
import os
import time

import redis

from bullwork import App, chord
from tests.support.processes import ROOT, WorkerProcess
from tests.support.servers import RedisServer
from tests.support.waiting import until

NAMESPACE = "bench"


async def double(number: int) -> int:
    return 2 * number


async def total(numbers: list[int]) -> int:
    return sum(numbers)


def make_app(url):
    app = App(url, namespace=NAMESPACE)
    for function in (double, total):
        app.task(name=function.__name__)(function)
    return app


app = make_app(os.environ.get("BULLWORK_URL", "memory://"))


def measure(size, workers):
    """Seconds from building the chord to having its result, and the slowest call's milliseconds and name."""
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(RedisServer()).url
        client = stack.enter_context(redis.Redis.from_url(url))
        app = stack.enter_context(contextlib.closing(make_app(url)))
        for _ in range(workers):
            worker = WorkerProcess("benchmarks.workflows:app", "-c", "200", cwd=ROOT, env={"BULLWORK_URL": url})
            stack.enter_context(worker)
        until(lambda: len(app.workers()) == workers)
        client.config_set("slowlog-log-slower-than", 1000)
        client.config_set("slowlog-max-len", 100_000)

        began = time.perf_counter()
        members = (app.tasks["double"].s(number) for number in range(size))
        result = chord(members, app.tasks["total"].s()).delay().get(600)
        seconds = time.perf_counter() - began
        if result != size * (size - 1):
            raise SystemExit(f"The chord of {size:,} gave the wrong result: {result}")
        slowest = max(client.slowlog_get(100_000), key=lambda entry: entry["duration"], default=None)
    if slowest is None:
        return seconds, "under 1 ms"
    return seconds, f"{slowest['duration'] / 1000:.1f} ms ({slowest['command'].split()[0].decode()})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--workers", type=int, default=2)
    options, first = parser.parse_args(), None
    print(f"{'members':>9}  {'seconds':>8}  {'ratio':>6}  slowest Redis call")
    for size in options.sizes:
        seconds, slowest = measure(size, options.workers)
        first = first or seconds
        print(f"{size:>9,}  {seconds:>8.2f}  {seconds / first:>6.1f}  {slowest}", flush=True)


if __name__ == "__main__":
    main()
