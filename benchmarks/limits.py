"""What a throttled backlog costs: `python -m benchmarks.limits [redis] [sqlite] [rabbitmq]`.

For each size it reports how long another customer's job waits behind that many jobs of one throttled customer,
from the start of one worker with default settings, and the CPU time for each job of a backlog let through a limit.
On Redis it also reports what a job costs when `max_concurrency=1` is reached on many keys, beside a plain job:
for quick jobs, which a worker keeps in hand, and for jobs of 10 ms, which wait in lines.
"""

import asyncio
import contextlib
import itertools
import statistics
import sys
import tempfile
import time
import uuid
from typing import Any

import uvloop

from bullwork import App
from tests.support.servers import RabbitServer, RedisServer

SIZES = (1_000, 10_000)
ROUNDS = 3
KEYS, JOBS_PER_KEY = 10_000, 3


async def wait_behind(settings: dict[str, str], size: int) -> float:
    app = App(**settings, namespace=uuid.uuid4().hex)
    started = asyncio.get_running_loop().create_future()

    @app.task(rate_limit="1/hour", limit_key="customer")
    async def call(customer: str) -> None:
        if customer == "small":
            started.set_result(time.perf_counter())

    await call.adelay_many([("big",)] * size + [("small",)])
    worker, began = app.worker(), time.perf_counter()
    running = asyncio.create_task(worker.run())
    waited = await started - began
    await worker.stop()
    await running
    await app.aclose()
    return waited


async def cost_of_draining(settings: dict[str, str], size: int) -> float:
    app = App(**settings, namespace=uuid.uuid4().hex)

    @app.task(rate_limit="200/0.1s")
    async def call() -> None: ...

    await call.adelay_many([()] * size)
    began = time.process_time()
    await app.worker(concurrency=100, burst=True).run()
    spent = time.process_time() - began
    assert (await app.queue().acounts())["success"] == size
    await app.aclose()
    return spent / size


async def cost_on_many_keys(redis: RedisServer, seconds: float, concurrency: int, **limit: Any) -> tuple[float, ...]:
    """Seconds for each job: on the clock, of the worker's CPU, and of Redis's. A key's jobs are adjacent, so that they
    are claimed together. The first starts and the others meet the limit."""
    app, total = App(redis.url, namespace=uuid.uuid4().hex), KEYS * JOBS_PER_KEY
    done, ran = asyncio.Event(), itertools.count(1)

    @app.task(**limit)
    async def call(key: int) -> None:
        if seconds:
            await asyncio.sleep(seconds)
        if next(ran) == total:
            done.set()

    def clocks() -> tuple[float, float, float]:
        with redis.client() as client:
            cpu = client.info("cpu")
        return time.perf_counter(), time.process_time(), cpu["used_cpu_user"] + cpu["used_cpu_sys"]

    await call.adelay_many((key,) for key in range(KEYS) for _ in range(JOBS_PER_KEY))
    worker, before = app.worker(concurrency=concurrency), clocks()
    running = asyncio.create_task(worker.run())
    await done.wait()
    await worker.stop()
    after = clocks()
    await running
    assert (await app.queue().acounts())["success"] == total
    assert not (limit and seconds) or worker.counters["scheduled"] >= KEYS, "the jobs did not wait in lines"
    await app.aclose()
    redis.command("FLUSHALL")
    return tuple((end - start) / total for start, end in zip(before, after, strict=True))


def report_many_keys(redis: RedisServer, seconds: float, concurrency: int) -> None:
    kinds = ({}, {"max_concurrency": 1, "limit_key": "key"})
    rounds = [
        [uvloop.run(cost_on_many_keys(redis, seconds, concurrency, **limit)) for limit in kinds] for _ in range(ROUNDS)
    ]
    print(
        f"redis     max_concurrency=1 reached on {KEYS:,} keys with {JOBS_PER_KEY} jobs of {seconds * 1000:g} ms each, "
        f"at concurrency {concurrency:,}, for each job:"
    )
    for index, what in enumerate(("elapsed", "worker CPU", "Redis CPU")):
        plain, limited = (statistics.median(each[kind][index] for each in rounds) for kind in (0, 1))
        print(
            f"{what:>20}: {limited * 1e6:.0f} µs, {limited / plain:.1f} times a plain job's {plain * 1e6:.1f} µs",
            flush=True,
        )


def main(names: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(RedisServer("--appendonly", "no"))
        for name in names:
            if name == "rabbitmq":
                settings = {"url": stack.enter_context(RabbitServer(erlang_flags="")).url, "results": redis.url}
            elif name == "sqlite":
                settings = {"url": f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/limits.db"}
            else:
                settings = {"url": redis.url}
            for size in SIZES:
                waited = statistics.median(uvloop.run(wait_behind(settings, size)) for _ in range(ROUNDS))
                cost = uvloop.run(cost_of_draining(settings, size))
                print(
                    f"{name:9} {size:>6,} throttled: another customer starts after {waited:.2f} s; "
                    f"draining them takes {cost * 1e6:.0f} µs of worker CPU a job",
                    flush=True,
                )
            if name == "redis":
                report_many_keys(redis, 0, 100)
                report_many_keys(redis, 0.01, 1000)


if __name__ == "__main__":
    main(sys.argv[1:] or ["redis", "sqlite", "rabbitmq"])
