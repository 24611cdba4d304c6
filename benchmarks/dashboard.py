"""How long each of the dashboard's API calls takes with a million jobs stored, and how long it holds Redis.

python -m benchmarks.dashboard [--jobs 1000000] [--only redis]

It then times whole searches, through the dashboard and through `find_jobs`.
The exit code is 1 if a median misses its target.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import re
import statistics
import sys
import tempfile
import time
from unittest import mock

import httpx
import psutil

from bullwork import App, ErrorInfo, Reason, State, group
from bullwork.brokers.contracts import MAX_BATCH, Subscriber
from bullwork.model.message import FailedAttempt
from bullwork.model.transitions import Finish
from bullwork.stats.store import Deposit
from bullwork.stats.tally import Histogram, Tally
from tests.support.processes import Process
from tests.support.servers import PostgresServer, RedisServer

STORES = ("redis", "sqlite", "postgres")
TARGET_MS = 200
#: This call reads every dead letter and reports its progress, so the target for a bounded call does not apply.
WHOLE_COUNT = "dead?queue=default"
#: For a search, in seconds for each 100,000 jobs.
SEARCH_TARGET = 2.0
#: The words typed into the dashboard, and the like search by `find_jobs`. None fills a page, so all jobs are read.
SEARCHES = {
    "order 1041": {"data": {"order": 1041}},
    "order=1": {"data": {"order": 1}},
    '"card declined"': {"error": "card declined"},
}
#: One queue has nearly all the jobs, which is the hard case. These are its shares.
SUCCEEDED, DEAD, PENDING, SCHEDULED = 0.4, 0.2, 0.3, 0.1
SMALL_QUEUES, TASKS, RUNNING, WORKFLOWS, WORKFLOW_STEPS = 10, 100, 500, 50, 2000
TRACEBACK = 'Traceback (most recent call last):\n  File "shop/tasks.py", line 12, in charge\n    gateway.post()\n' * 5


async def add(app, count, **options):
    for start in range(0, count, 10 * MAX_BATCH):
        numbers = range(start, min(start + 10 * MAX_BATCH, count))
        datas = [{"order": number, "email": f"u{number}@example.com", "token": f"t{number:08}"} for number in numbers]
        jobs = await app.asend_many(f"task{start // MAX_BATCH % 7}", datas, **options)
    return jobs[-1]


def failure(message):
    error = ErrorInfo(random.choice(("OSError", "KeyError", "TimeoutError")), f"job {message.id} broke", TRACEBACK)
    message.history = (FailedAttempt(error),)
    return Finish(message, State.FAILURE, error=error, reason=Reason.ERROR, dead_letter="dead_letter")


async def fill(app, total):
    """Settles jobs through the broker, since a million handlers would only make the set-up slow."""
    consumer = app.backend.broker.consumer(Subscriber(("default",), "filler", 86_400))
    await consumer.open()
    for share, end in ((SUCCEEDED, lambda message: Finish(message, State.SUCCESS)), (DEAD, failure)):
        await add(app, int(total * share))
        taken = []
        while taken := (await consumer.exchange([end(message) for message in taken], MAX_BATCH)).deliveries:
            pass
    last = await add(app, int(total * PENDING))
    await consumer.exchange([], RUNNING)
    await add(app, int(total * SCHEDULED), countdown=86_400)
    for number in range(SMALL_QUEUES):
        await add(app, 10, queue=f"small{number}")
    large = await app.asend("large", {"text": "x" * (16 * 2**20 - 100)}, queue="large")
    for _ in range(4):
        await app.asend("large", {"text": "x" * (16 * 2**20 - 100)}, queue="large")

    @app.task(name="step", queue="flows")
    async def step(number: int) -> None: ...

    for _ in range(WORKFLOWS):
        await group([step.s(number) for number in range(5)]).adelay()
    workflow = await group([step.s(number) for number in range(WORKFLOW_STEPS)]).adelay()
    await fill_statistics(app.backend.ledger)
    await consumer.close()
    await app.aclose()
    return last.id, large.id, workflow.id


async def fill_statistics(ledger):
    spread = Histogram.of([random.lognormvariate(-2, 1) for _ in range(200)])
    tallies = {("default", f"task{number}"): Tally(190, 4, 6, 0, spread, spread) for number in range(TASKS)}
    now = time.time()
    for ago in [*range(86_400, 3600, -900), *range(3600, -1, -60)]:
        with mock.patch.object(ledger, "now", mock.AsyncMock(return_value=now - ago)):
            await Deposit(tallies).try_to_store(ledger)


def calls(total, job, large, workflow):
    listing = "jobs?queue=default&state="
    return {
        "queues (every page)": "queues",
        "charts and tasks, hour": "stats?window=hour",
        "charts and tasks, day": "stats?window=day",
        **{f"jobs, {state}": listing + state for state in ("pending", "scheduled", "started", "success", "failure")},
        "jobs of a task that has none": listing + "success&task=absent",
        "a search, one call": "jobs?q=order+1041&queue=default",
        "jobs of 16 MiB": "jobs?queue=large&state=pending",
        "job by id alone": f"job?id={job}",
        "job by id, missing": "job?id=absent",
        "job of 16 MiB": f"job?id={large}&queue=large",
        f"dead letters, all {int(total * DEAD):,}": WHOLE_COUNT,
        "workers with running jobs": "workers?jobs=true",
        "schedules": "schedules",
        "workflows": "workflows",
        f"workflow of {WORKFLOW_STEPS:,} steps": f"workflow?id={workflow}",
    }


def measure(url, redis, total, rounds):
    """Prints a table, and returns how many calls missed the target."""
    ids, missed = asyncio.run(fill(App(url), total)), 0
    with Process(sys.executable, "-m", "bullwork", "dashboard", "--url", url, "--port", 0) as dashboard:
        dashboard.wait_for_output("http://", 60)
        client = httpx.Client(base_url=re.search(r"http://\S+", dashboard.output)[0] + "api/", trust_env=False)
        process = psutil.Process(dashboard.pid)
        print("| Call | Median ms | Slowest ms | Dashboard CPU ms | Longest Redis command ms |\n|---|--:|--:|--:|--:|")
        # The first call starts the search for Node's queues, so the first rows are measured while it runs.
        for name, path in calls(total, *ids).items():
            if redis:
                redis.command("SLOWLOG", "RESET")
            times, cpu = [], sum(process.cpu_times()[:2])
            for _ in range(1 if path == WHOLE_COUNT else rounds):
                began = time.perf_counter()
                reply = client.get(path)
                times.append(1000 * (time.perf_counter() - began))
                if reply.status_code != (404 if path == "job?id=absent" else 200):
                    sys.exit(f"{path} answered {reply.status_code}: {reply.text}")
            cpu = 1000 * (sum(process.cpu_times()[:2]) - cpu) / len(times)
            median, held = statistics.median(times), longest_command(redis) if redis else ""
            verdict = " MISSED" if median > TARGET_MS and path != WHOLE_COUNT else ""
            missed += bool(verdict)
            print(f"| {name} | {median:.0f}{verdict} | {max(times):.0f} | {cpu:.0f} | {held} |", flush=True)
        return missed + measure_searches(client, App(url), redis)


def measure_searches(client, app, redis):
    def by_dashboard(text, cursor):
        reply = client.get("jobs", params={"q": text, "cursor": cursor}).raise_for_status().json()
        return reply["cursor"], reply["scanned"]

    def by_api(text, cursor):
        page = app.find_jobs(**SEARCHES[text], cursor=cursor)
        return page.cursor, page.scanned

    print("\n| Search | Through | Jobs | Median s for 100,000 | Longest Redis command ms |\n|---|---|--:|--:|--:|")
    missed = 0
    for text, (way, ask) in itertools.product(SEARCHES, {"dashboard": by_dashboard, "find_jobs": by_api}.items()):
        if redis:
            redis.command("SLOWLOG", "RESET")
        times = []
        for _ in range(3):
            began, (cursor, total) = time.perf_counter(), ask(text, None)
            while cursor:
                cursor, scanned = ask(text, cursor)
                total += scanned
            times.append((time.perf_counter() - began) * 100_000 / total)
        median, held = statistics.median(times), longest_command(redis) if redis else ""
        missed += median > SEARCH_TARGET
        verdict = " MISSED" if median > SEARCH_TARGET else ""
        print(f"| {text} | {way} | {total:,} | {median:.2f}{verdict} | {held} |", flush=True)
    app.close()
    return missed


def longest_command(redis):
    with redis.client() as client:
        durations = [entry["duration"] for entry in client.slowlog_get(10_000)]
    return f"{max(durations) / 1000:.0f}" if durations else "<1"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=STORES)
    options, missed = parser.parse_args(), 0
    for store in [options.only] if options.only else STORES:
        print(f"\n{store}, {options.jobs:,} jobs; the target is {TARGET_MS} ms\n", flush=True)
        with contextlib.ExitStack() as stack:
            if store == "redis":
                slow_log = ("--slowlog-log-slower-than", 1000, "--slowlog-max-len", 10_000)
                redis = stack.enter_context(RedisServer("--appendonly", "no", *slow_log))
                url = redis.url
            elif store == "postgres":
                redis, url = None, stack.enter_context(PostgresServer()).url
            else:
                redis, url = None, f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/jobs.db"
            missed += measure(url, redis, options.jobs, options.rounds)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
