import asyncio
import os
import signal

import pytest

from bullwork.supervisor.lease_keeper import LeaseKeeper
from bullwork.supervisor.protocol import Loaded
from bullwork.support.bridge import cancel_and_wait
from tests.supervisor.helpers import is_gone
from tests.support.waiting import until


def test_an_idle_worker_exits_with_0_and_checks_out(any_site):
    worker = any_site.start("--reserve-timeout", "10m", "--shutdown-timeout", "10m")
    worker.signal()
    assert worker.wait(10) == 0
    assert any_site.app.workers() == []
    assert len(any_site.runs("closed")) == 1


def test_ctrl_c_reaches_every_process_and_counts_once(site):
    worker = site.start("-p", "2", ready=2)
    job, pid = site.begin(worker, "gated")
    worker.signal_group(signal.SIGINT)
    worker.wait_until(lambda: len(worker.children()) == 1, "the idle process's exit")
    later = site.send("pid")
    site.open_gate()
    assert worker.wait() == 0
    assert job.get(1) == pid
    assert later.info().state == "pending"
    assert "Traceback" not in worker.output


def test_a_signal_during_a_slow_import_stops_it(site):
    (site.folder / "tasks.py").write_text("import time\nprint('importing')\ntime.sleep(600)\n")
    worker = site.start(ready=0)
    worker.wait_for_output("importing")
    worker.signal_group(signal.SIGINT)
    assert worker.wait(10) == 0
    assert "Traceback" not in worker.output


def test_jobs_are_available_at_once_after_the_shutdown_timeout(any_site):
    worker = any_site.start("-c", "2", "--shutdown-timeout", "0.2", "--visibility-timeout", "10m")
    stoppable, _ = any_site.begin(worker, "gated", "loop")
    unstoppable, _ = any_site.begin(worker, "gated_thread", "thread")
    worker.signal()
    assert worker.wait() == 0
    found = [(info.state, info.retries, info.redeliveries) for info in (stoppable.info(), unstoppable.info())]
    assert found == [("pending", 0, 0), ("pending", 0, 0)]


def test_a_lifespan_that_fails_on_the_way_out_costs_no_job_a_redelivery(site):
    source = site.folder / "tasks.py"
    source.write_text(source.read_text().replace('note("closed")', "raise ConnectionError"))
    worker = site.start("--shutdown-timeout", "0", "--visibility-timeout", "10m")
    job, _ = site.begin(worker, "gated_thread")
    worker.signal()
    assert worker.wait() == 1
    assert (job.info().state, job.info().redeliveries) == ("pending", 0)


@pytest.mark.parametrize(("task", "data"), [("gated", {}), ("gil", {"seconds": 600})])
def test_a_second_signal_stops_at_once(site, task, data):
    worker = site.start("--shutdown-timeout", "10m", "--visibility-timeout", "10m")
    job, pid = site.begin(worker, task, **data)
    worker.signal()
    worker.wait_for_output("Got SIGTERM")
    # Two signals in the same instant count as one, and any after the second change nothing.
    until(lambda: not worker.is_running or worker.signal(), 15, interval=0.002)
    assert worker.wait() == 128 + signal.SIGTERM
    assert worker.output.count("second signal. Stopping") == 1
    assert is_gone(pid)
    assert job.info().state == "pending"


async def test_a_release_that_the_exit_cuts_short_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(LeaseKeeper, "_set_leases", lambda *_: asyncio.Event().wait())
    worker = Loaded("box", "holder", ("memory://", "shop", None), "memory", ("default",), (), 1, 600)
    release = asyncio.create_task(LeaseKeeper().release(worker, planned=False))
    await asyncio.sleep(0)
    await cancel_and_wait(release)
    assert "Could not release the jobs of box" in caplog.text


def test_a_killed_supervisor_leaves_no_orphan_even_if_it_holds_the_gil(site):
    worker = site.start("-c", "2", SAMPLE_POOL="1")
    site.begin(worker, "stuck", "pooled")
    site.begin(worker, "gil", seconds=600)
    family = [process.pid for process in worker.children(recursive=True)]
    assert len(family) >= 4
    os.kill(worker.pid, signal.SIGKILL)
    until(lambda: all(map(is_gone, family)), 10)


def test_a_process_drained_by_command_is_not_replaced(site):
    worker = site.start("-p", "2", ready=2)
    first, second = site.app.workers()
    site.app.drain_worker(first.id)
    worker.wait_until(lambda: is_gone(first.pid), "the first exit")
    site.app.drain_worker(second.id)
    assert worker.wait() == 0
    assert worker.output.count("is ready") == 2


@pytest.mark.parametrize("task", ["gated_thread", "gated_loop"])
def test_a_drain_by_command_ends_at_the_shutdown_timeout(site, task):
    worker = site.start("--shutdown-timeout", "0.1", "--id", "box")
    job, _ = site.begin(worker, task)
    site.app.drain_worker("box")
    assert worker.wait() == 0
    assert worker.output.count("is ready") == 1
    assert (job.info().state, job.info().redeliveries) == ("pending", 0)
