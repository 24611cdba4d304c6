"""A worker that has started needs no further file descriptor to claim, renew or settle."""

import sys

import pytest

from tests.support.processes import Process

WORKER = """
import asyncio, os, resource, sys
from bullwork import App, Backoff, current

url, results, namespace = sys.argv[1:]
app = App(url, results=results or None, namespace=namespace, visibility_timeout=1.5)
steps = []

@app.task(name="leak", retries=1, backoff=Backoff.fixed(0.1))
async def leak():
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    await asyncio.sleep(0 if current().retries else 1.2)  # Two renewals.
    steps.append((current().retries, current().redeliveries))
    raise ValueError

async def main():
    running = asyncio.create_task((worker := app.worker()).run())
    while not worker.counters.get("failure"):
        await asyncio.sleep(0.02)
    print("ended", steps, flush=True)
    os._exit(0)

asyncio.run(main())
"""


@pytest.mark.parametrize("has_store", [False, True])
def test_a_job_is_retried_and_dead_lettered_with_no_descriptor_left(
    make_app, rabbit_server, redis_server, namespace, has_store
):
    results = redis_server.url if has_store else None
    app = make_app(rabbit_server.url, results=results)
    app.send("leak")
    with Process(sys.executable, "-c", WORKER, rabbit_server.url, results or "", namespace) as worker:
        worker.wait_for_output("ended", 30)
        assert "ended [(0, 0), (1, 0)]" in worker.output
    assert [letter.reason for letter in app.dead_letters()] == ["retries_exhausted"]
