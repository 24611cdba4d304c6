"""What a throttled backlog costs: `python -m benchmarks.limits [redis] [sqlite] [rabbitmq]`.

For each size it reports how long another customer's job waits behind that many jobs of one throttled customer,
from the start of one worker with default settings, and the CPU time for each job of a backlog let through a limit.
"""

import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
import uuid

import uvloop

from bullwork import App
from tests.support.servers import RabbitServer, RedisServer

SIZES = (1_000, 10_000)
ROUNDS = 3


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


if __name__ == "__main__":
    main(sys.argv[1:] or ["redis", "sqlite", "rabbitmq"])
