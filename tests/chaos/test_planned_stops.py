"""A stop that was asked for spends nothing, whatever the handlers do."""

import signal

import pytest

from tests.chaos.rig import LONG_LEASE, on
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def stubborn_handlers(rig):
    rig.module = "tests.chaos.stubborn"


def start_all(rig, *tasks):
    for task in tasks:
        rig.send(task, task)
        rig.wait_for("started", task)


def assert_they_finish_with_nothing_spent(rig, *tasks):
    rig.open_gate()
    rig.worker(LONG_LEASE, concurrency=4)
    for task in tasks:
        rig.wait_for("started", task, count=2)
    rig.until(lambda: set(rig.tally("recorded")) >= set(tasks))
    assert set(rig.tally("spent")) == {f"{task}/0" for task in tasks}


@on("redis")
def test_many_deploys_over_a_long_job_leave_it_healthy_and_hold_up_no_other(rig):
    job = rig.send("thread")
    # With this limit, one stop that counted would make the job a suspect, and two a dead letter.
    flags = ("-c", "8", "--shutdown-timeout", "0.05", "--max-redeliveries", "1")
    for deploy in range(1, 4):
        worker = rig.supervised(*flags, lease=LONG_LEASE, ready=False)
        rig.wait_for("started", count=deploy)
        assert rig.send("quick", "other").get(30)
        worker.signal()
        assert worker.wait() == 0
    assert (job.info().state, job.info().redeliveries) == ("pending", 0)


@pytest.mark.parametrize(
    ("rig", "task"),
    [
        ("sqlite", "blocks_loop"),
        ("postgres", "holds_gil"),
        ("redis", "holds_gil"),
        ("rabbitmq", "holds_gil"),
        ("rabbitmq", "deaf"),
        ("rabbitmq-alone", "blocks_loop"),
    ],
    indirect=["rig"],
)
def test_sigterm(rig, task):
    worker = rig.supervised("-c", "4", "--shutdown-timeout", "0.1", lease=LONG_LEASE)
    start_all(rig, "thread", task)
    worker.signal()
    assert worker.wait() == 0
    assert_they_finish_with_nothing_spent(rig, "thread", task)


@on("sqlite", "rabbitmq-alone")
def test_a_second_signal_during_a_drain_by_command(rig):
    worker = rig.supervised("-c", "4", "--id", "box", lease=LONG_LEASE)
    start_all(rig, "thread", "deaf")
    rig.app.drain_worker("box")
    worker.wait_for_output("Draining")
    until(lambda: not worker.is_running or worker.signal(), interval=0.1)
    assert worker.wait() == 128 + signal.SIGTERM
    assert_they_finish_with_nothing_spent(rig, "thread", "deaf")


@on("sqlite")
def test_the_job_starts_elsewhere_only_once_its_process_is_gone(rig):
    worker = rig.supervised("--shutdown-timeout", "0", lease=LONG_LEASE)
    rig.send("thread")
    rig.wait_for("started")
    [child] = worker.children()
    rig.worker(LONG_LEASE)
    worker.signal()
    until(lambda: len(rig.notes("started")) == 2, interval=0.001)
    assert not child.is_running()


@on("sqlite")
def test_a_crash_in_the_course_of_a_stop_still_counts(rig):
    worker = rig.supervised(lease=LONG_LEASE)
    job = rig.send("poison", waits=True)
    rig.wait_for("started")
    worker.signal()
    worker.wait_for_output("Got SIGTERM")
    rig.open_gate()
    worker.wait()
    assert (job.info().state, job.info().redeliveries) == ("pending", 1)


@on("redis", "rabbitmq-alone")
def test_stop_in_the_users_own_process(rig):
    worker = rig.worker(2, concurrency=4)
    start_all(rig, "thread", "deaf")
    worker.signal()
    worker.wait_for_output("has stopped")
    assert rig.counts() == {"scheduled": 2}
    worker.close()
    assert_they_finish_with_nothing_spent(rig, "thread", "deaf")
