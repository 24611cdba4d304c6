"""Times durable jobs on PostgreSQL beside DBOS, and on Redis and SQLite.

python -m benchmarks.durable [--only many long signal sleepers] [--stores postgres redis sqlite] [--rounds 3]
    [--jobs 1000] [--sleepers 1000000] [--drain 30000] [--idle 3] [--without-dbos]
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from benchmarks.catalog import Peer
from benchmarks.environments import ADAPTERS, Environment
from bullwork import App, Signal, current
from bullwork.brokers.contracts import Append
from bullwork.model.history import FORMAT_VERSION, Entry, Event, Identity, Kind, encode
from bullwork.support.bridge import run_blocking
from tests.support.postgres import run_sql
from tests.support.processes import ROOT, WorkerProcess
from tests.support.servers import PostgresServer, RedisServer
from tests.support.waiting import until

DBOS = Peer("dbos", "DBOS", ("dbos==3.9.0", "uvloop==0.24.0"))
STORES = {"postgres": "PostgreSQL", "redis": "Redis", "sqlite": "SQLite"}
STYLES = {"async": "async def", "sync": "def"}
CONCURRENCY = 100
SIGNALS = 30
MONTH = 30 * 86_400
#: How many of the sleeping jobs the worker itself runs up to their sleep.
REALLY_RUN = 20_000

go = Signal("go")


def make_app(url):
    app = App(url)

    @app.step(name="increment")
    def increment(number: int) -> int:
        return number + 1

    @app.task(name="count-sync", durable=True)
    def count(steps: int) -> tuple[int, float, float]:
        began, number = time.time(), 0
        for _ in range(steps):
            number = increment(number)
        return number, began, time.time()

    @app.step(name="aincrement")
    async def aincrement(number: int) -> int:
        return number + 1

    @app.task(name="count-async", durable=True)
    async def acount(steps: int) -> tuple[int, float, float]:
        began, number = time.time(), 0
        for _ in range(steps):
            number = await aincrement(number)
        return number, began, time.time()

    @app.task(name="listen", durable=True)
    async def listen() -> float:
        await current().areceive(go)
        return time.time()

    @app.task(name="stamp")
    async def stamp() -> float:
        return time.time()

    @app.task(name="sleep", durable=True)
    async def sleep() -> None:
        await current().asleep(MONTH)

    return app


app = make_app(os.environ.get("BULLWORK_URL", "memory://"))


class Rig:
    """One PostgreSQL with its shipped settings, for bullwork and DBOS alike. Each trial gets an empty store."""

    def __init__(self, options, stack):
        self.options = options
        self.stores = {store: STORES[store] for store in options.stores}
        if "postgres" in self.stores:
            self._postgres = stack.enter_context(PostgresServer(stock=True))
        has_dbos = "postgres" in self.stores and not options.without_dbos
        self.dbos = Environment(DBOS, sys.executable) if has_dbos else None

    @contextlib.contextmanager
    def empty(self, store):
        """Gives its URL, and a function that counts the server's work so far, if there is a server."""
        if store == "postgres":
            url = self._postgres.new_database()
            sql = "SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = %s"
            yield url, lambda: run_sql(self._postgres.url, sql, (url.rpartition("/")[2],))[0][0]
            self._postgres.drop_database(url)
        elif store == "redis":
            with RedisServer() as server, server.client() as client:
                yield server.url, lambda: client.info("stats")["total_commands_processed"]
        else:
            with tempfile.TemporaryDirectory() as folder:
                yield f"sqlite:///{folder}/jobs.db", None

    def run_dbos(self, row, style, jobs, steps=0):
        with self.empty("postgres") as (url, _):
            command = [self.dbos.python, ADAPTERS / "dbos_durable.py", url, row, style, str(jobs), str(steps)]
            done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"DBOS failed:\n{done.stderr}")
        return json.loads(done.stdout)

    def run_counts(self, store, row, style, jobs, steps):
        """Each job's result. They are all stored before the worker starts."""
        with self.empty(store) as (url, _), contextlib.closing(make_app(url)) as app:
            sent = app.tasks[f"count-{style}"].delay_many([(steps,)] * jobs)
            with worker(url, CONCURRENCY if row == "many" else 1):
                sent[-1].get(600)
                results = [job.get(600) for job in sent]
            if len(sent[0].history()) != steps:
                raise SystemExit("A job's steps were not all stored.")
        return results


def worker(url, concurrency=CONCURRENCY):
    return WorkerProcess("benchmarks.durable:app", "-c", str(concurrency), cwd=ROOT, env={"BULLWORK_URL": url})


def compare_steps(rig, row, jobs, steps, measure, form):
    """Prints each library's median for each style, and returns its figures for the two."""

    def checked(results):
        if len(results) != jobs or any(number != steps for number, _, _ in results):
            raise SystemExit("A job gave the wrong result.")
        return measure(results)

    runners = {f"bullwork, {label}": partial(rig.run_counts, store) for store, label in rig.stores.items()}
    runners |= {"DBOS, PostgreSQL": rig.run_dbos} if rig.dbos else {}
    found = {name: {style: [] for style in STYLES} for name in runners}
    for round in range(rig.options.rounds):
        for name, run in runners.items():
            # A trial of DBOS is long, so after the first round it keeps to its better style.
            is_slow = round and row == "many" and run == rig.run_dbos
            for style in [max(STYLES, key=lambda each: found[name][each][0])] if is_slow else STYLES:
                found[name][style].append(checked(run(row, style, jobs, steps)))
    print(f"{'':<24}" + "".join(f"{label:>12}" for label in STYLES.values()))
    medians = {name: list(map(statistics.median, by_style.values())) for name, by_style in found.items()}
    for name, values in medians.items():
        print(f"{name:<24}" + "".join(f"{value:>12{form}}" for value in values))
    return medians


def verdict(text, is_met):
    print(f"{text}: {'met' if is_met else 'MISSED'}")


def report_many(rig):
    def steps_a_second(results):
        return 10 * len(results) / (max(end for _, _, end in results) - min(began for _, began, _ in results))

    print(f"{rig.options.jobs:,} jobs of 10 steps at concurrency {CONCURRENCY}, in steps a second")
    rates = compare_steps(rig, "many", rig.options.jobs, 10, steps_a_second, ",.0f")
    if rig.dbos:
        ratio = max(rates["bullwork, PostgreSQL"]) / max(rates["DBOS, PostgreSQL"])
        verdict(f"{ratio:.1f} times DBOS, each in its better style; the target is 25", ratio >= 25)


def report_long(rig):
    def milliseconds_a_step(results):
        return statistics.median(1000 * (end - began) / 100 for _, began, end in results[1:])

    print("One job of 100 steps, in ms a step")
    times = compare_steps(rig, "long", 6, 100, milliseconds_a_step, ".3f")
    if rig.dbos:
        share = min(times["bullwork, PostgreSQL"]) / min(times["DBOS, PostgreSQL"])
        verdict(f"{share:.2f} of DBOS's time, each in its better style; the target is a third", share <= 1 / 3)


def delays_on_idle_worker(rig, store):
    """From the call to the handler, for a signal and for an enqueue, in turns."""
    signals, enqueues = [], []
    with rig.empty(store) as (url, _), contextlib.closing(make_app(url)) as app, worker(url):
        listeners = app.tasks["listen"].delay_many([()] * SIGNALS * rig.options.rounds)
        until(lambda: all(job.info().waiting_for for job in listeners), 120)
        for listener in listeners:
            for delays in (signals, enqueues):
                time.sleep(0.03)
                began = time.time()
                job = listener.signal(go) or listener if delays is signals else app.tasks["stamp"].delay()
                # Asking for the result at once would compete with the worker.
                time.sleep(0.01)
                delays.append(job.get(60) - began)
    return 1000 * statistics.median(signals), 1000 * statistics.median(enqueues)


def report_signal(rig):
    print(
        f"From the call to the handler on an idle worker, median ms\n{'':<24}{'signal':>12}{'enqueue':>12}{'ratio':>8}"
    )
    for store, label in rig.stores.items():
        signal, enqueue = delays_on_idle_worker(rig, store)
        print(f"{'bullwork, ' + label:<24}{signal:>12.2f}{enqueue:>12.2f}{signal / enqueue:>8.2f}", flush=True)
    if rig.dbos:
        delay = 1000 * statistics.median(rig.run_dbos("signal", "sync", SIGNALS))
        print(f"{'DBOS, PostgreSQL':<24}{delay:>12.2f}   (its workflow waits in a thread)")


def plain_drain(app, process, count):
    """Jobs a second, between the first tenth and the last of a backlog."""
    app.queue().pause()
    sent = app.tasks["stamp"].delay_many([()] * count)
    app.queue().resume()
    first, last = (sent[at] for at in (count // 10, -1))
    process.wait_until(lambda: time.sleep(0.1) or last.info().state.is_final, "the drain", 600)
    return (count - count // 10) / (last.get(60) - first.get(60))


def when_idle(process, count_calls, seconds):
    """The worker's megabytes, its milliseconds of CPU a second, and its server's calls a second."""
    child = psutil.Process(process.children()[-1].pid)
    # An idle session of PostgreSQL reports its last calls 10 s late, and a worker its statistics a few seconds late.
    time.sleep(min(seconds, 11.0))
    calls, cpu = count_calls and count_calls(), sum(child.cpu_times()[:2])
    time.sleep(seconds)
    calls = count_calls and (count_calls() - calls) / seconds
    return child.memory_info().rss / 1e6, 1000 * (sum(child.cpu_times()[:2]) - cpu) / seconds, calls


def put_to_sleep(app, process, count):
    """Running them all would take minutes, so most are stored as a sleep leaves them: delayed, and with its entry."""
    sleep, identity, now = app.tasks["sleep"], Identity(Kind.SLEEP, "", 1), time.time()
    key, entry = identity.entry_key(0), encode(Entry(FORMAT_VERSION, identity, Event.BEGAN, now, until=now + MONTH))

    def store(size):
        sent = sleep.using(countdown=MONTH).delay_many([()] * size)
        run_blocking(app.backend.jobs.append("default", [Append(job.id, key, entry) for job in sent]))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(store, [min(left, 1000) for left in range(count - REALLY_RUN, 0, -1000)]))
    last = sleep.delay_many([()] * min(count, REALLY_RUN))[-1]
    process.wait_until(lambda: time.sleep(0.1) or last.info().waiting_for, "the last sleep", 600)
    until(lambda: app.queue().counts()["scheduled"] == count, 600, interval=0.5)


def report_sleepers(rig):
    options = rig.options
    print(f"One worker, before and after {options.sleepers:,} jobs sleep on its queue")
    print(f"{'':<24}{'worker MB':>12}{'idle CPU ms/s':>15}{'idle calls/s':>14}{'plain jobs/s':>14}")
    for store, label in rig.stores.items():
        rates = []
        with rig.empty(store) as (url, count_calls), contextlib.closing(make_app(url)) as app, worker(url) as process:
            process.wait_for_output("is ready", 120)
            for sleepers in (0, options.sleepers):
                if sleepers:
                    put_to_sleep(app, process, sleepers)
                if store == "postgres":
                    run_sql(url, "VACUUM ANALYZE")
                    run_sql(url, "CHECKPOINT")
                rates.append(statistics.median(plain_drain(app, process, options.drain) for _ in range(options.rounds)))
                memory, cpu, calls = when_idle(process, count_calls, options.idle)
                calls = "" if calls is None else f"{calls:.1f}"
                name = f"{label}, {sleepers:,}"
                print(f"{name:<24}{memory:>12.1f}{cpu:>15.1f}{calls:>14}{rates[-1]:>14,.0f}", flush=True)
        verdict(f"The drain keeps {rates[1] / rates[0]:.0%} of its rate; the target is 80%", rates[1] >= 0.8 * rates[0])


def main():
    reports = {"many": report_many, "long": report_long, "signal": report_signal, "sleepers": report_sleepers}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=reports, default=list(reports))
    parser.add_argument("--stores", nargs="+", choices=STORES, default=list(STORES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1000, help="how many jobs of 10 steps")
    parser.add_argument("--sleepers", type=int, default=1_000_000, help="how many sleeping jobs")
    parser.add_argument("--drain", type=int, default=30_000, help="the plain jobs in one drain beside them")
    parser.add_argument("--idle", type=float, default=11, help="the seconds for which an idle worker is watched")
    parser.add_argument("--without-dbos", action="store_true")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        rig = Rig(options, stack)
        for name in options.only:
            began = time.monotonic()
            reports[name](rig)
            print(f"({time.monotonic() - began:.0f} s)\n", flush=True)


if __name__ == "__main__":
    main()
