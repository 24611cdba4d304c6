"""Times workflows on Redis: many short chains beside BullMQ's flows, one long chain, and large chords.

python -m benchmarks.workflows [--only chains long chords] [--chains 10000] [--concurrency 100 500 1000]
    [--rounds 3] [--sizes 10000 100000] [--workers 2] [--appendonly yes|no]
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import time
from collections import Counter
from functools import partial

import redis

from benchmarks.catalog import PEERS
from benchmarks.environments import ADAPTERS, Environment
from bullwork import App, chain, chord
from tests.support.processes import ROOT, WorkerProcess
from tests.support.servers import RedisServer
from tests.support.waiting import until

NAMESPACE = "bull"
# Both libraries keep finished jobs here, each with the time at which it finished.
COMPLETED = "bull:default:completed"
LONG = 100


async def increment(number: int) -> int:
    return number + 1


async def double(number: int) -> int:
    return 2 * number


async def total(numbers: list[int]) -> int:
    return sum(numbers)


def make_app(url):
    app = App(url, namespace=NAMESPACE)
    for function in (increment, double, total):
        app.task(name=function.__name__)(function)
    return app


app = make_app(os.environ.get("BULLWORK_URL", "memory://"))


@contextlib.contextmanager
def fresh_redis(appendonly):
    with (
        RedisServer("--appendonly", appendonly) as server,
        redis.Redis.from_url(server.url) as client,
        contextlib.closing(make_app(server.url)) as app,
    ):
        yield server.url, client, app


def worker(url, concurrency):
    return WorkerProcess("benchmarks.workflows:app", "-c", str(concurrency), cwd=ROOT, env={"BULLWORK_URL": url})


def chain_of(app, length, number=0):
    step = app.tasks["increment"]
    return chain(step.s(number), *[step.s()] * (length - 1))


def steps_a_second(client, steps):
    """From the first step's end to the last one's, so that no worker's start-up counts."""
    until(lambda: client.zcard(COMPLETED) == steps, 600, interval=0.1)
    [(_, first)], [(_, last)] = (client.zrange(COMPLETED, at, at, withscores=True) for at in (0, -1))
    return 1000 * steps / (last - first)


def our_chains(count, concurrency, appendonly):
    with fresh_redis(appendonly) as (url, client, app):
        workflows = [chain_of(app, 3, number).delay() for number in range(count)]
        with worker(url, concurrency):
            rate = steps_a_second(client, 3 * count)
            until(lambda: not app.workflows())
        if any(workflows[number].get(0) != number + 3 for number in range(0, count, 10)):
            raise SystemExit("A chain gave the wrong result.")
    return rate


def bullmq_chains(results, count, concurrency, appendonly):
    env = os.environ | Environment(PEERS["bullmq"], "").variables
    node = ["node", ADAPTERS / "bullmq_flows.js"]
    with fresh_redis(appendonly) as (url, client, _):
        subprocess.run([*node, "add", url, str(count)], env=env, check=True)
        with subprocess.Popen([*node, "work", url, str(concurrency), results], env=env) as process:
            try:
                rate = steps_a_second(client, 3 * count)
            finally:
                process.kill()
        last = client.zrange(COMPLETED, -1, -1)[0].decode()
        if results == "pass" and not 3 <= int(client.hget(f"bull:default:{last}", "returnvalue")) < count + 3:
            raise SystemExit("A flow gave the wrong result.")
    return rate


def report_chains(options):
    runs = {
        "bullwork": our_chains,
        "BullMQ, passing results on": partial(bullmq_chains, "pass"),
        "BullMQ, ignoring results": partial(bullmq_chains, "ignore"),
    }
    rates = {(name, concurrency): [] for concurrency in options.concurrency for name in runs}
    for _ in range(options.rounds):
        for (name, concurrency), found in rates.items():
            found.append(runs[name](options.chains, concurrency, options.appendonly))
    print(f"{options.chains:,} stored chains of three, one worker process at its best concurrency; medians")
    print(f"{'':<28}{'steps/s':>9}  {'concurrency':>11}  bullwork's ratio")
    best = {name: max((statistics.median(rates[name, each]), each) for each in options.concurrency) for name in runs}
    for name, (rate, concurrency) in best.items():
        print(f"{name:<28}{rate:>9,.0f}  {concurrency:>11}  {best['bullwork'][0] / rate:>16.2f}", flush=True)


def report_long_chain(options):
    with fresh_redis(options.appendonly) as (url, client, app), worker(url, 100):

        def run():
            """Returns its id, and the milliseconds from the first step's end to the last one's."""
            workflow = chain_of(app, LONG).delay()
            if workflow.get(60) != LONG:
                raise SystemExit("The long chain gave the wrong result.")
            first, last = (client.zscore(COMPLETED, f"{workflow.id}.{step}") for step in (0, LONG - 1))
            return workflow.id, last - first

        each = statistics.median(run()[1] for _ in range(5 * options.rounds)) / (LONG - 1)
        # In a run of its own, since watching slows Redis down.
        with client.monitor() as monitor:
            id, _ = run()
            calls = calls_between(monitor, f"{id}.0", f"{id}.{LONG - 1}")
    print(f"One chain of {LONG}: {each:.2f} ms and {calls.total() / (LONG - 1):.2f} round trips a step", dict(calls))


def calls_between(monitor, first, last):
    """Those of all clients, from the end of one job to the end of another, by command."""
    calls, has_begun = Counter(), False
    for event in monitor.listen():
        words = event["command"].split()
        if event["client_type"] != "lua":
            calls[words[0]] += has_begun
        elif words[:2] == ["ZADD", COMPLETED]:
            has_begun = has_begun or first in words
            if last in words:
                return +calls


def measure_chord(size, workers, appendonly):
    """Seconds from building the chord to having its result, and the slowest call's milliseconds and name."""
    with fresh_redis(appendonly) as (url, client, app), contextlib.ExitStack() as stack:
        for _ in range(workers):
            stack.enter_context(worker(url, 200))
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


def report_chords(options):
    print(f"{'members':>9}  {'seconds':>8}  {'ratio':>6}  slowest Redis call")
    first = None
    for size in options.sizes:
        seconds, slowest = measure_chord(size, options.workers, options.appendonly)
        first = first or seconds
        print(f"{size:>9,}  {seconds:>8.2f}  {seconds / first:>6.1f}  {slowest}", flush=True)


def main():
    reports = {"chains": report_chains, "long": report_long_chain, "chords": report_chords}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=reports, default=list(reports))
    parser.add_argument("--chains", type=int, default=10_000, help="how many chains of three")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[100, 500, 1000], help="tried for the chains")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000], help="the chords' members")
    parser.add_argument("--workers", type=int, default=2, help="processes for the chords")
    parser.add_argument("--appendonly", choices=["yes", "no"], default="yes", help="Redis's setting; it never syncs")
    options = parser.parse_args()
    print(f"Redis with appendonly {options.appendonly}\n")
    for name in options.only:
        reports[name](options)
        print()


if __name__ == "__main__":
    main()
