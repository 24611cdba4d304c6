"""Numbered ids, declared keys, and scripts that need no file once the broker is open."""

import sys

import pytest

from bullwork.model.message import Message, State
from bullwork.model.transitions import Delay, Finish
from tests.conformance.conftest import Bench
from tests.support.processes import Process


@pytest.mark.parametrize("setup", ["redis", "cluster", "split"], indirect=True)
def test_each_job_raises_the_counter_once(make_app, setup):
    app = make_app(**setup)
    assert [app.send("work", numbered=True).id for _ in range(3)] == ["1", "2", "3"]
    assert [job.id for job in app.send_many("work", [{}] * 1500, numbered=True)] == list(map(str, range(4, 1504)))
    app.send("work")
    assert app.send("work", numbered=True).id == "1505"


async def test_a_number_is_given_out_once_whatever_becomes_of_its_add(make_app, own_server):
    app = make_app(own_server.url)
    broker = app.backend.broker
    message = Message(str(await broker.take_numbers("default", 5)), "work", "default", b"{}", 1.0)
    own_server.command("FLUSHALL")
    for _ in range(2):  # The second is a repeat after a lost reply.
        await broker.enqueue([message])
    assert (await app.asend("work", numbered=True)).id == "6"
    assert (await broker.queues(), (await app.queue().acounts())["pending"]) == (["default"], 2)
    own_server.command("FLUSHALL")
    assert ((await app.asend("work", numbered=True)).id, await broker.queues()) == ("1", ["default"])


async def test_scripts_declare_every_key_with_a_fixed_name(make_app, own_server, namespace):
    app = make_app(own_server.url)
    bench = Bench(app.backend)
    with own_server.client(decode_responses=True, protocol=2) as redis, redis.monitor() as monitor:
        await bench.add("job1", "job2", "job3", "job4", "job5", priority=1, follow_up="flow")
        await bench.add("job6", "job7", delay=60)
        taker = await bench.taker()
        done, retried, dead, running = await taker.claim(4)
        await taker.settle(Finish(done, State.SUCCESS), Delay(retried, State.RETRY, delay=60))
        await taker.fail(dead)
        await taker.renew(running)
        await taker.recover()
        for id in ("job4", "job5"):
            await bench.jobs.revoke("q", id)
        for state in State:
            await bench.jobs.page("q", state, None, 10)
            await bench.jobs.scan("q", state, None, 10)
        await bench.jobs.get("q", [f"job{n}" for n in range(8)])
        await bench.jobs.follow_ups("q", 0, 10)
        await bench.jobs.run_now("q", ["job6"])
        await bench.jobs.sweep("q", 0)
        await bench.broker.replay("q", ["job3"])
        await bench.broker.reset_leases(["q"], taker.holder, 0)
        await bench.broker.set_paused("q", True)
        await bench.broker.purge("q")
        await app.backend.ledger.get("group", "key")
        await app.backend.ledger.items("group")
        await taker.consumer.close()
        own_server.command("ECHO", "the end")
        used, undeclared = set(), set()
        while (entry := monitor.next_command())["command"] != "ECHO the end":
            name, *words = entry["command"].split(" ")
            if name == "EVAL" or name == "EVALSHA":
                declared = words
            elif entry["client_type"] == "lua" and name not in ("PUBLISH", "PUBSUB"):
                keys = {word for word in words if word.startswith(f"{namespace}:")}
                used |= keys
                undeclared |= keys.difference(declared)
    assert {f"{namespace}:q:wait", f"{namespace}:@bullwork:group:ledger"} < used
    assert {key for key in undeclared if ":q:job" not in key and ":bw:promise:" not in key} == set()


_OUT_OF_DESCRIPTORS = """
import asyncio, resource, sys
from bullwork import App
from bullwork.brokers.contracts import Subscriber

async def main():
    app = App(sys.argv[1], namespace=sys.argv[2])
    await app.asend("work")
    consumer = app.backend.broker.consumer(Subscriber(("default",), "me", 60))
    held = (await consumer.exchange([], 1)).deliveries
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    print("lost:", (await consumer.renew(held)).lost, "suspects:", await consumer.recover(1), flush=True)

asyncio.run(main())
"""


def test_leases_are_renewed_when_no_file_can_be_opened(redis_server, namespace):
    with Process(sys.executable, "-c", _OUT_OF_DESCRIPTORS, redis_server.url, namespace) as process:
        process.wait()
        assert "lost: [] suspects: 0" in process.output
