"""Without a fault a job runs once, and with one it has one outcome."""

import signal
import time
from collections import Counter

from bullwork.brokers.contracts import Subscriber
from bullwork.model.message import State
from bullwork.model.transitions import Delay
from tests.chaos.rig import LONG_LEASE, RABBITMQ, SHORT_LEASE, STEADY_LEASE, on
from tests.support.waiting import auntil


def test_a_delay_longer_than_the_lease_waits_unleased_and_runs_once_on_three_workers(rig):
    rig.several(3)
    due = time.time() + (delay := 2.5 * SHORT_LEASE)
    rig.send("quick", options={"countdown": delay})
    while time.time() < due - 0.5:
        counts = rig.counts()
        # RabbitMQ alone counts a message nowhere in the moment that it moves between two queues.
        assert counts == {"scheduled": 1} or time.time() >= due or (not rig.has_store and "started" not in counts)
        time.sleep(0.2)
    assert rig.wait_for("started").time >= due - 0.002
    rig.wait_for("recorded")
    rig.assert_drained(1)
    assert len(rig.notes("started")) == 1


@on("rabbitmq-alone")
def test_an_async_def_that_blocks_the_loop_for_longer_than_the_lease_runs_once(rig):
    rig.several(2, STEADY_LEASE)
    rig.send("blocking", seconds=STEADY_LEASE + 2)
    owner = rig.wait_for("recorded").pid
    rig.assert_drained(1)
    assert rig.pids("started") == [owner]


def test_sigstop_past_the_lease_then_sigcont_refuses_the_old_owners_outcome(rig):
    frozen = rig.worker()
    job = rig.send("gated")
    rig.wait_for("started")
    rig.freeze(frozen.pid)
    heir = rig.worker(STEADY_LEASE)
    # The old owner's handler returns as soon as it wakes, racing the news that the job is lost.
    rig.open_gate()
    rig.wait_for("recorded")
    frozen.signal(signal.SIGCONT)
    frozen.wait_for_output("its outcome was refused")
    heir.close()
    rig.send("quick", "next")
    assert rig.wait_for("recorded", "next").pid == frozen.pid
    assert rig.pids("recorded") == [heir.pid]
    rig.assert_drained(2)
    assert not rig.has_store or job.get(1) == heir.pid


@on(*RABBITMQ)
def test_renewal_lasts_until_the_drain_after_sigterm_ends(rig):
    draining = rig.supervised(lease=STEADY_LEASE)
    rig.send("gated")
    owner = rig.wait_for("started").pid
    draining.signal(signal.SIGTERM)
    lapsed_by = time.time() + STEADY_LEASE + 2
    rig.worker()
    # Nothing is meant to happen, so there is no condition to wait for.
    time.sleep(max(lapsed_by - time.time(), SHORT_LEASE))
    rig.open_gate()
    assert draining.wait() == 0
    assert rig.pids("started") == rig.pids("recorded") == [owner]
    rig.assert_drained(1)


def test_a_job_that_kills_its_process_among_19_healthy_ones_is_dead_lettered_alone(rig):
    healthy = rig.send_many("quick", 9, prefix="before", seconds=0.1)
    poison = rig.send("poison")
    healthy += rig.send_many("quick", 10, prefix="after", seconds=0.1)
    # Each death costs a restart, so only one set-up waits for the default number of them.
    allowed = 5 if rig.kind == "redis" else 3
    flags = [] if rig.kind == "redis" else ["--max-redeliveries", allowed]
    rig.supervised("-c", "20", *flags, lease=None if rig.kind == "redis" else STEADY_LEASE, ready=False)
    rig.until(lambda: rig.app.queue().status().dead_letters, 120)
    rig.assert_drained(19, dead=1)
    assert [(each.id, each.reason) for each in rig.app.dead_letters()] == [(poison.id, "too_many_redeliveries")]
    assert len(rig.notes("started", "job")) <= allowed + 1
    if rig.has_store:
        # A death between storing an outcome and its hook loses the note.
        assert not rig.tally("recorded") - Counter(healthy)
    else:
        rig.until(lambda: set(rig.tally("recorded")) == set(healthy))


@on("redis")
def test_jobs_that_saw_several_deaths_do_not_lose_their_place_to_a_backlog(rig):
    """They are run one at a time, and the worker that had put the others off dies too."""
    neighbours = rig.send_many("gated", 6)
    rig.send_many("quick", 2000, prefix="backlog", seconds=0.5)
    supervisor = rig.supervised("-c", "6", lease=STEADY_LEASE, ready=False)
    for started in (6, 12, 18, 19):
        rig.until(lambda: sum(rig.tally("started")[name] for name in neighbours) >= started)  # noqa: B023
        supervisor.children()[0].kill()
    rig.open_gate()
    rig.until(lambda: rig.tally("recorded").keys() >= set(neighbours), 30)


async def at_its_last_chance(rig):
    """A healthy job that was beside five deaths, as a few poison jobs in a row bring about. It is due in an hour."""
    broker, job = rig.app.backend.broker, rig.send("quick", "innocent")
    consumer = broker.consumer(Subscriber(("default",), "doomed", LONG_LEASE))

    async def claim():
        return (await consumer.exchange([], 1)).deliveries

    for _ in range(5):
        await auntil(claim)
        await broker.reset_leases(["default"], "doomed", 0)
    [message] = await auntil(claim)
    await consumer.exchange([Delay(message, State.SCHEDULED, delay=3600)], 0)
    await consumer.close()
    return job


@on("sqlite")
async def test_a_job_at_its_last_chance_is_not_blamed_for_a_poison_job_that_was_claimed_with_it(rig):
    innocent = await at_its_last_chance(rig)
    rig.send("poison")
    innocent.run_now()
    rig.supervised("-c", "4", ready=False)
    assert innocent.get(45)


@on("sqlite")
async def test_a_job_at_its_last_chance_is_not_blamed_for_a_poison_job_that_was_already_running(rig):
    innocent = await at_its_last_chance(rig)
    claimed_at = innocent.info().started_at
    rig.supervised("-c", "4", ready=False)
    rig.send("poison", waits=True)
    rig.wait_for("started")
    innocent.run_now()
    rig.until(lambda: (info := innocent.info()).started_at != claimed_at and info.state != "started")
    rig.open_gate()
    assert innocent.get(45)


@on("rabbitmq-alone")
def test_a_frozen_owners_failure_is_not_sent_on(rig):
    """Without a store, a retry is a new message, and nothing could tell it from the redelivered one."""
    frozen = rig.worker()
    rig.send("gated_failure", options={"retries": 1})
    rig.wait_for("started")
    rig.freeze(frozen.pid)
    heir = rig.worker(LONG_LEASE)
    rig.wait_for("started", count=2)
    rig.open_gate(frozen.pid)
    frozen.signal(signal.SIGCONT)
    frozen.wait_for_output("its outcome was refused")
    assert rig.counts() == {}
    assert rig.pids("started") == [frozen.pid, heir.pid]
