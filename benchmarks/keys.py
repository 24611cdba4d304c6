"""What fair keys and order keys cost: `python -m benchmarks.keys [redis] [sqlite] [postgres]`.

README.md has the method. `--jobs` makes it smaller.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from pathlib import Path

import uvloop

from bullwork import App, Task
from tests.support.processes import ROOT, Process
from tests.support.servers import PostgresServer, RedisServer
from tests.support.waiting import until

CONCURRENCY, PROCESSES, ORDER_KEYS, PROBES = 100, 4, 1000, 20
#: Each job's key, number, start and end. The monotonic clock is the same in all of a machine's processes.
runs: list[tuple[int, int, float, float]] = []


def declare(url: str, namespace: str, option: str) -> tuple[App, Task[[int, int], None]]:
    app = App(url, namespace=namespace)

    @app.task(name="work", **({option: "key"} if option else {}))
    async def work(key: int, number: int) -> None:
        runs.append((key, number, time.monotonic(), time.monotonic()))

    return app, work


async def serve(url: str, namespace: str, option: str, output: str) -> None:
    """A worker process. It writes its runs down once it is told to stop."""
    app, _ = declare(url, namespace, option)
    worker = app.worker(concurrency=CONCURRENCY)
    running = asyncio.create_task(worker.run())
    while not Path(f"{output}.stop").exists():
        await asyncio.sleep(0.1)
    await worker.stop()
    await running
    Path(output).write_text(json.dumps(runs))


@contextlib.contextmanager
def workers(app: App, url: str, option: str, count: int, found: list[list[float]]):
    """Starts them on the paused queue, so that starting is not measured. Their runs end up in `found`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        outputs = [Path(folder, str(number)) for number in range(count)]
        command = (sys.executable, "-m", "benchmarks.keys", "--serve", url, app.namespace, option)
        processes = [stack.enter_context(Process(*command, output, cwd=ROOT)) for output in outputs]
        until(lambda: len(app.workers()) == count, 60)
        app.queue().resume()
        yield
        for output in outputs:
            Path(f"{output}.stop").touch()
        for process, output in zip(processes, outputs, strict=True):
            assert process.wait(60) == 0, process.output
            found += json.loads(output.read_text())


def drain(url: str, option: str, jobs: int, keys: int, processes: int = 1) -> tuple[float, int]:
    """Jobs a second, and how many started before the one ahead of them in their key had ended."""
    app, work = declare(url, uuid.uuid4().hex, option)
    app.queue().pause()
    *_, last = work.delay_many((number % keys, number) for number in range(jobs))
    found: list[list[float]] = []
    with workers(app, url, option, processes, found):
        last.get(600)
        until(lambda: app.queue().counts()["success"] == jobs, 600, interval=0.25)
    app.close()
    assert len(found) == jobs
    by_key = defaultdict(list)
    for key, _, start, end in sorted(found):
        by_key[key].append((start, end))
    inversions = sum(later[0] < earlier[1] for each in by_key.values() for earlier, later in zip(each, each[1:]))  # noqa: B905, RUF007
    return jobs / (max(run[3] for run in found) - min(run[2] for run in found)), inversions


def waits_behind(url: str, jobs: int) -> list[float]:
    """From the call until the start, for jobs of new keys that come while one key's backlog is being drained."""
    app, work = declare(url, uuid.uuid4().hex, "fair_key")
    app.queue().pause()
    first, *_ = work.delay_many((0, number) for number in range(jobs))
    found: list[list[float]] = []
    called = {}
    with workers(app, url, "fair_key", 1, found):
        first.get(60)
        for key in range(1, PROBES + 1):
            called[key] = time.monotonic()
            probe = work.delay(key, 0)
            time.sleep(0.005)
        probe.get(60)
        app.queue().purge()
    app.close()
    backlog_until = max(start for key, _, start, _ in found if not key)
    return [start - called[key] for key, _, start, _ in found if key and called[key] < backlog_until]


def report(name: str, url: str, jobs: int) -> None:
    def say(text: str) -> None:
        print(f"{name:9}{text}", flush=True)

    if waits := waits_behind(url, jobs):
        say(
            f"behind {jobs:,} jobs of one key, another key's job starts after {statistics.median(waits) * 1000:.1f} ms "
            f"(the slowest of {len(waits)}: {max(waits) * 1000:.1f} ms; the goal is 50)"
        )
    plain, _ = drain(url, "", jobs, 1)
    say(f"plain drain: {plain:,.0f} jobs a second")
    for keys in (10, jobs):
        rate, _ = drain(url, "fair_key", jobs, keys)
        say(f"fair drain over {keys:,} keys: {rate:,.0f} a second, {rate / plain:.2f} of plain (the goal is 0.50)")
    plain, _ = drain(url, "", jobs // 2, 1, PROCESSES)
    rate, inversions = drain(url, "order_key", jobs // 2, ORDER_KEYS, PROCESSES)
    say(
        f"ordered drain over {ORDER_KEYS:,} keys on {PROCESSES} processes: {rate:,.0f} a second, {rate / plain:.2f} of "
        f"their plain {plain:,.0f} (the goal is 0.33), with {inversions} inversions"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*", metavar="redis|sqlite|postgres")
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--serve", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return uvloop.run(serve(*arguments.serve))
    servers = {"redis": lambda: RedisServer("--appendonly", "no"), "postgres": lambda: PostgresServer(stock=True)}
    if unknown := set(arguments.stores) - {*servers, "sqlite"}:
        parser.error(f"unknown stores: {', '.join(sorted(unknown))}")
    for name in arguments.stores or ("redis", "sqlite", "postgres"):
        with servers.get(name, tempfile.TemporaryDirectory)() as place:
            report(name, f"sqlite:///{place}/keys.db" if name == "sqlite" else place.url, arguments.jobs)
    return None


if __name__ == "__main__":
    main()
