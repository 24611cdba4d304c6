"""No job is lost."""

import asyncio
import signal
import time
from collections import Counter

from bullwork.brokers.contracts import Subscriber
from bullwork.model.message import Message
from bullwork.support.bridge import on_io_loop, run_blocking
from tests.chaos.rig import EVERY, LONG_LEASE, RABBITMQ, STEADY_LEASE, WITH_STORE, on, sized


def test_sigkill_in_mid_job_on_an_idle_queue_runs_it_again_within_20_s_on_pure_defaults(make_rig):
    """The supervisor dies too, so only the lease can tell. The set-ups share the wait."""
    rigs, killed_at = [make_rig(kind) for kind in EVERY], {}
    doomed = {rig: rig.supervised(lease=None, ready=False) for rig in rigs}
    for rig in rigs:
        rig.send("gated")
    for rig in rigs:
        rig.wait_for("started")
    for rig in rigs:
        killed_at[rig] = time.time()
        doomed[rig].close()
        rig.open_gate()
        rig.supervised(lease=None, ready=False)
    for rig in rigs:
        assert rig.wait_for("started", count=2).time - killed_at[rig] < 20, rig.kind
        rig.wait_for("recorded")
        rig.assert_drained(1)


def test_5000_jobs_each_run_once_while_workers_are_stopped_with_sigterm_and_replaced(rig):
    names = rig.send_many("quick", total := sized(5000, 1500 if rig.kind in RABBITMQ else 5000), seconds=0.02)
    stopped = []
    for quarter in range(1, 4):
        stopped.append(worker := rig.supervised("-c", "50", "--log-level", "warning", lease=LONG_LEASE, ready=False))
        rig.until(lambda: len(rig.notes("started")) >= total * quarter / 4)  # noqa: B023
        worker.signal(signal.SIGTERM)
    rig.worker(LONG_LEASE, concurrency=50)
    assert [worker.wait() for worker in stopped] == [0] * 3
    rig.wait_for("recorded", None, total)
    rig.assert_drained(total)
    assert rig.tally("started") == rig.tally("recorded") == Counter(names)


@on(*WITH_STORE)
async def test_50000_short_jobs_on_several_workers_run_once_while_recovery_never_rests(rig):
    """Recovery runs back to back with no grace at all, which no setting of a worker would allow."""
    rig.several(3, LONG_LEASE, concurrency=100)
    total = sized(50_000, 3000 if rig.kind in RABBITMQ else 20_000)
    recoverer = rig.app.backend.broker.consumer(Subscriber(("default",), "recoverer", LONG_LEASE))
    sending = asyncio.create_task(asyncio.to_thread(rig.send_many, "quick", total))
    try:
        async with asyncio.timeout(150):
            while len(rig.notes("recorded")) < total:
                assert await on_io_loop(recoverer.recover(0)) == 0 or rig.kind in RABBITMQ
                await asyncio.sleep(0.005)
    finally:
        await recoverer.close()
    assert rig.tally("started") == rig.tally("recorded") == Counter(await sending)
    await asyncio.to_thread(rig.assert_drained, total)


def test_a_worker_that_knows_other_tasks_recovers_a_job_intact_for_the_deploy_that_knows_it(rig):
    doomed = rig.worker(queues="mail")
    job = rig.send("gated", "né", options={"queue": "mail", "retries": 3})
    rig.wait_for("started", "né")
    stranger = rig.worker(queues="other,mail", without=["gated"], unknown_task_backoff=0.2)
    doomed.close()
    stranger.wait_for_output("cannot run here")
    rig.open_gate()
    stranger.close()
    heir = rig.worker(queues="mail")
    assert rig.wait_for("recorded", "né").pid == heir.pid
    rig.assert_drained(1, queue="mail")
    assert rig.counts("other") == {}
    if rig.has_store:
        info = job.info()
        assert (info.queue, info.data, info.value, info.retries) == ("mail", {"name": "né"}, heir.pid, 0)


def test_undecodable_messages_among_good_ones_and_then_a_kill(rig):
    bad = {"binary": b"\xff\x00{", "cut-short": b'{"name": "a', "wrong-shape": b"[1]", "wrong-type": b'{"name":5}'}
    before = rig.send_many("gated", 2, prefix="before")
    messages = [Message(id, "gated", "default", data, time.time()) for id, data in bad.items()]
    run_blocking(rig.app.backend.broker.enqueue(messages))
    after = rig.send_many("gated", 2, prefix="after")
    doomed = rig.worker(concurrency=8)
    rig.wait_for("started", None, 4)
    doomed.close()
    rig.open_gate()
    rig.worker(concurrency=8)
    rig.wait_for("recorded", None, 4)
    assert rig.tally("recorded") == Counter(before + after)

    def dead_letters():
        page = run_blocking(rig.app.backend.broker.dead_letters("default", None, 100))
        return {record.message.id: (record.message.data, record.reason) for record in page.items}

    rig.until(lambda: len(dead_letters()) == len(bad))
    assert dead_letters() == {id: (data, "invalid_data") for id, data in bad.items()}


@on(*WITH_STORE)
def test_a_dead_workers_max_concurrency_permits_come_back(rig):
    doomed = rig.worker(concurrency=4)
    names = rig.send_many("limited", 5)
    rig.wait_for("started", None, 2)
    heir = rig.worker(STEADY_LEASE, concurrency=4)
    doomed.close()
    rig.until(lambda: sum(note.pid == heir.pid for note in rig.notes("started")) == 2)
    rig.open_gate()
    rig.wait_for("recorded", None, 5)
    assert rig.tally("recorded") == Counter(names)
    rig.assert_drained(5)
