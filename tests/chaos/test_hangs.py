"""Workers outlive outages, and resume by themselves."""

import asyncio
import signal
import time
from collections import Counter

import pytest

from bullwork import BrokerUnavailable
from tests.chaos.rig import LONG_LEASE, NETWORKED, RABBITMQ, STEADY_LEASE, on

EACH_CONNECTION = pytest.mark.parametrize(
    ("rig", "role"), [*((kind, "url") for kind in NETWORKED), ("rabbitmq", "results")], indirect=["rig"]
)


@EACH_CONNECTION
def test_work_resumes_after_three_cuts_one_of_them_during_start_up(rig, role):
    proxy, through = rig.proxied(role)
    names = rig.send_many("quick", 300, seconds=0.02)
    first_reply = proxy.drop_next_reply()
    worker = rig.worker(STEADY_LEASE, app=through, concurrency=10, ready=False)
    rig.until(first_reply.is_set)
    for progress in (50, 150):
        rig.wait_for("started", None, progress)
        proxy.cut()
    rig.until(lambda: set(rig.tally("recorded")) == set(names))
    rig.assert_drained(300)
    assert not rig.has_store or rig.tally("recorded") == Counter(names)
    assert worker.is_running


@on("postgres", "redis", "rabbitmq-alone")
async def test_a_deadline_notices_swallowed_traffic_for_claims_subscriptions_and_enqueues(rig):
    proxy, through = rig.proxied()
    worker = rig.worker(STEADY_LEASE, app=through, id="deaf", reserve_timeout=1, heartbeat_interval=0.2)
    listener, producer = rig.producer(**through), rig.producer(**through)
    await producer.asend("quick", {"name": "before"})
    rig.wait_for("recorded", "before")
    async with listener.events() as events, asyncio.timeout(90):
        proxy.swallow()
        enqueue = asyncio.create_task(producer.asend("quick", {"name": "swallowed"}))
        await asyncio.sleep(0.1)
        # The old connections stay open and silent for good.
        proxy.heal()
        await rig.app.asend("quick", {"name": "after"})
        await asyncio.to_thread(rig.wait_for, "recorded", "after")
        [enqueued] = await asyncio.gather(enqueue, return_exceptions=True)
        if not isinstance(enqueued, BrokerUnavailable):
            await asyncio.to_thread(rig.wait_for, "recorded", "swallowed")
        healed_at = time.time()
        async for event in events:
            if event.type == "worker_heartbeat" and event.time > healed_at:
                break
        # Commands are lossy, so it is repeated until the worker's own subscription is back.
        while worker.is_running:
            await rig.app.adrain_worker("deaf")
            await asyncio.sleep(0.2)
    assert worker.returncode == 0


@on("postgres", "redis", "rabbitmq")
def test_the_store_restarts_while_jobs_run_and_their_outcomes_are_saved_afterwards(rig, own_store):
    """The outage outlasts the leases, and one job ends within it."""
    rig.several(2, STEADY_LEASE)
    jobs = {name: rig.send("gated", name) for name in ("ends-during", "ends-after")}
    owners = {name: rig.wait_for("started", name).pid for name in jobs}
    own_store.kill()
    lapsed_by = time.time() + STEADY_LEASE
    rig.open_gate(owners["ends-during"])
    rig.wait_for("returned", "ends-during")
    time.sleep(max(lapsed_by - time.time(), 0))
    own_store.start()
    rig.wait_for("recorded", "ends-during")
    # Long enough for recovery to take the other job, were it going to.
    time.sleep(1.5)
    rig.open_gate()
    assert {name: job.get(30) for name, job in jobs.items()} == owners
    assert rig.tally("started") == Counter(jobs.keys())


def refuse_writes(rig, server, refuses):
    if rig.kind == "postgres":
        server.sql(f"ALTER SYSTEM SET default_transaction_read_only = {refuses}")
        server.sql("SELECT pg_reload_conf()")
    else:
        server.command("CONFIG", "SET", "min-replicas-to-write", int(refuses))


@on("postgres", "redis", "rabbitmq")
def test_the_store_refuses_writes_as_a_delayed_job_falls_due_and_every_loop_outlives_it(rig, own_store):
    doomed = rig.worker()
    rig.send("gated", "orphan")
    rig.wait_for("started", "orphan")
    survivor = rig.worker(STEADY_LEASE, app={"result_ttl": 0.5}, heartbeat_interval=0.2, concurrency=2)
    rig.send("quick", "delayed", options={"countdown": 0.5})
    due = time.time() + 0.5
    refuse_writes(rig, own_store, True)
    doomed.close()
    rig.open_gate()
    survivor.wait_for_output("will keep trying")
    rig.until(lambda: time.time() > due)
    refuse_writes(rig, own_store, False)
    mended_at = time.time()
    # Promotion, recovery, heartbeats and expiry, in turn.
    rig.wait_for("recorded", "delayed")
    rig.wait_for("recorded", "orphan")
    rig.until(lambda: any(each.pid == survivor.pid and each.seen_at > mended_at for each in rig.app.workers()))
    rig.assert_drained(0)


@on(*RABBITMQ)
def test_sigterm_on_an_idle_queue_exits_with_0_at_once(rig):
    worker = rig.supervised("--reserve-timeout", "10m", "--shutdown-timeout", "10m", lease=LONG_LEASE)
    worker.signal(signal.SIGTERM)
    assert worker.wait(10) == 0


@on("postgres", "redis")
def test_sigterm_ends_an_idle_worker_whose_traffic_is_swallowed(rig):
    proxy, through = rig.proxied()
    worker = rig.supervised("--shutdown-timeout", "10m", lease=LONG_LEASE, app=through)
    proxy.swallow()
    worker.signal(signal.SIGTERM)
    assert worker.wait(10) == 0


@on(*RABBITMQ)
def test_sigterm_with_a_short_grace_hands_a_long_job_back_with_no_retry_spent(rig):
    worker = rig.supervised("--shutdown-timeout", "0.3", lease=LONG_LEASE)
    job = rig.send("gated")
    rig.wait_for("started")
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    rig.open_gate()
    # It would dead-letter a job that had been charged with a redelivery.
    rig.worker(LONG_LEASE, max_redeliveries=0)
    rig.wait_for("recorded")
    assert not rig.has_store or job.info().retries == 0
