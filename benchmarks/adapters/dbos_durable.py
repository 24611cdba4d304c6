"""`python dbos_durable.py URL ROW STYLE COUNT STEPS`: DBOS's side of benchmarks/durable.py. Prints its times as JSON.

Workflows are called directly, which spares them DBOS's queue and its polling.
"""

import asyncio
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import uvloop
from dbos import DBOS

CONCURRENCY = 100


@DBOS.step()
def increment(number):
    return number + 1


@DBOS.workflow()
def count(steps):
    began, number = time.time(), 0
    for _ in range(steps):
        number = increment(number)
    return number, began, time.time()


@DBOS.step()
async def aincrement(number):
    return number + 1


@DBOS.workflow()
async def acount(steps):
    began, number = time.time(), 0
    for _ in range(steps):
        number = await aincrement(number)
    return number, began, time.time()


@DBOS.workflow()
def listen():
    DBOS.recv("go", timeout_seconds=600)
    return time.time()


def run_counts(style, jobs, steps, concurrency):
    async def run_all():
        slots = asyncio.Semaphore(concurrency)

        async def run():
            async with slots:
                return await acount(steps)

        return await asyncio.gather(*(run() for _ in range(jobs)))

    if style == "async":
        return uvloop.run(run_all())
    with ThreadPoolExecutor(concurrency) as threads:
        return list(threads.map(count, [steps] * jobs))


def signal_delays(samples):
    for _ in range(samples):
        handle = DBOS.start_workflow(listen)
        time.sleep(0.05)
        began = time.time()
        DBOS.send(handle.workflow_id, None, "go")
        yield handle.get_result() - began


def main(url, row, style, jobs, steps):
    DBOS(config={"name": "benchmark", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    if row == "signal":
        print(json.dumps(list(signal_delays(int(jobs)))))
    else:
        print(json.dumps(run_counts(style, int(jobs), int(steps), CONCURRENCY if row == "many" else 1)))
    DBOS.destroy()


if __name__ == "__main__":
    main(*sys.argv[1:])
