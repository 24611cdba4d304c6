"""What every Python adapter shares: the settings of one trial and the task bodies.

An adapter registers one task and defines `work()`, which runs its worker. It then defines whichever
of these its library offers: `start`, `enqueue`, `enqueue_many` and `result` (all awaited),
`enqueue_sync` and `result_sync`. A `result` function takes what an `enqueue` function returned.
"""

import asyncio
import os
import time

URL = os.environ["BENCH_URL"]
RESULTS_URL = os.environ.get("BENCH_RESULTS_URL", URL)
TASK = os.environ.get("BENCH_TASK", "noop")
CONCURRENCY = int(os.environ.get("BENCH_CONCURRENCY", "100"))
# "throughput", "network", "latency", "concurrent" or "idle": most libraries are best in each on other settings.
GOAL = os.environ.get("BENCH_GOAL", "throughput")

# Where no job waits for anything, several libraries are faster with fewer slots than they are allowed.
JOBS_WAIT = TASK == "mix" or GOAL == "network"
ON_RABBITMQ = URL.startswith("amqp")
RESULT_TTL = 86_400
RESULT_TIMEOUT = 20


async def noop(x: int) -> int:
    return x


def noop_sync(x: int) -> int:
    return x


async def mix(x: int, payload: str) -> int:
    await asyncio.sleep(0.01)
    return _fail_one_in_a_hundred(x)


def mix_sync(x: int, payload: str) -> int:
    time.sleep(0.01)
    return _fail_one_in_a_hundred(x)


def _fail_one_in_a_hundred(x: int) -> int:
    if x % 100 == 99:
        raise ValueError("a planned failure")
    return x


def clock(x: int) -> float:
    return time.time()


async def stamp(x: int) -> int:
    now = time.monotonic()
    with open("starts", "a") as starts:
        starts.write(f"{x} {now}\n")
    return x


async def hang(x: int) -> int:
    await asyncio.sleep(3600)
    return x


ASYNC_BODY = {"noop": noop, "mix": mix, "clock": clock, "stamp": stamp, "hang": hang}.get(TASK, noop_sync)
SYNC_BODY = {"mix": mix_sync, "clock": clock}.get(TASK, noop_sync)
