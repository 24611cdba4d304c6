"""A worker whose handler has used up every file descriptor."""

import time

import pytest

from tests.chaos.rig import STEADY_LEASE, WITH_STORE, on


@pytest.fixture(autouse=True)
def stubborn_handlers(rig):
    rig.module = "tests.chaos.stubborn"


@on(*WITH_STORE)
def test_it_still_renews_settles_and_stops(rig):
    """It has no supervisor that could renew in its place."""
    worker = rig.worker(STEADY_LEASE, concurrency=4, max_requeues=0, heartbeat_interval=0.5)
    rig.send("hoard")
    began = rig.wait_for("started").time
    for task in ("quick", "spin", "misspelt"):
        rig.send(task, task)
    rig.wait_for("recorded", "quick", timeout=15)
    rig.until(lambda: rig.app.queue().status().dead_letters == 2, 15)
    rival = rig.worker(STEADY_LEASE)
    rig.until(lambda: time.time() > began + 2 * STEADY_LEASE)
    rival.signal()
    rival.wait()
    rig.open_gate()
    assert rig.wait_for("recorded", timeout=15).pid == worker.pid
    assert rig.pids("started") == [worker.pid]
    worker.signal()
    assert worker.wait() == 0
    assert "Too many open files" not in worker.output
