"""Children that die, stall, freeze or grow."""

import os
import re
import signal
import sqlite3
import sys
from collections import Counter
from contextlib import closing

import psutil
import pytest

from tests.supervisor.helpers import is_gone
from tests.support.processes import Process
from tests.support.waiting import until


def test_a_dead_childs_job_permit_and_presence_are_freed_long_before_its_lease_ends(any_site):
    worker = any_site.start("--visibility-timeout", "10m")
    job, pid = any_site.begin(worker, "limited")
    os.kill(pid, signal.SIGKILL)
    worker.wait_until(lambda: len(any_site.runs("job")) == 2, "the second run", timeout=10)
    any_site.open_gate()
    successor = job.get(30)
    assert (job.info().redeliveries, job.info().retries) == (1, 0)
    assert [each.pid for each in any_site.app.workers()] == [successor]
    assert f"{pid} was killed by SIGKILL" in worker.output


def test_restarts_back_off_until_the_cause_has_mended(site):
    worker = site.start()
    (site.folder / "database-down").touch()
    worker.children()[0].kill()
    output = worker.wait_for_output("Restarting in", count=3)
    assert re.findall(r"Restarting in (\S+) s", output)[:3] == ["0.1", "0.2", "0.4"]
    assert "the database is down" in output
    (site.folder / "database-down").unlink()
    assert site.send("pid").get(30) == worker.children()[0].pid


def test_a_handler_that_holds_the_gil_keeps_its_lease_also_during_a_drain(any_site):
    lease = ("--visibility-timeout", "1.5")
    worker = any_site.start(*lease)
    job, pid = any_site.begin(worker, "gil", seconds=5)
    rival = any_site.start(*lease)
    worker.signal()
    assert job.get(30) == "done"
    assert any_site.runs("job") == [pid]
    assert job.info().redeliveries == 0
    assert worker.wait() == 0
    assert rival.is_running


def test_a_handler_that_holds_the_gil_keeps_its_permit(any_site):
    lease = ("--visibility-timeout", "1.5")
    worker = any_site.start("-p", "2", "-c", "1", *lease, ready=2)
    first, _ = any_site.begin(worker, "limited_gil", seconds=4)
    second = any_site.send("limited_gil", name="second", seconds=0)
    assert second.get(30) > first.get(30)


def test_a_stopped_child_loses_its_lease(any_site):
    worker = any_site.start("-p", "2", "--visibility-timeout", "0.6", ready=2)
    job, pid = any_site.begin(worker, "gated")
    stop_outside_a_transaction(any_site, pid)
    any_site.open_gate()
    other = job.get(30)
    os.kill(pid, signal.SIGCONT)
    worker.signal()
    assert worker.wait() == 0
    assert job.get(1) == other != pid


def stop_outside_a_transaction(site, pid):
    """A process that is stopped while it writes to SQLite would keep every other one out."""
    if not (database := site.folder / "bullwork.db").exists():
        return os.kill(pid, signal.SIGSTOP)
    with closing(sqlite3.connect(database, timeout=30)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        os.kill(pid, signal.SIGSTOP)
        until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")
def test_as_a_containers_first_process_it_leaves_no_zombies(site):
    # PR_SET_CHILD_SUBREAPER gives it the orphans that process 1 would get.
    as_init = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); os.execv(sys.argv[1], sys.argv[1:])"
    command = (sys.executable, "-c", as_init, sys.executable, "-m", "bullwork", "worker", "tasks")
    with Process(*command, cwd=site.folder, env=site.env | {"SAMPLE_POOL": "1"}) as worker:
        job, _ = site.begin(worker, "stuck")
        job.revoke()
        helpers = [int(pid) for pid in (site.folder / "job.helpers").read_text().split()]
        worker.wait_until(lambda: not any(map(psutil.pid_exists, helpers)), "the helpers' reaping")


def test_max_jobs_recycles_without_loss_or_redelivery(any_site):
    jobs = any_site.app.send_many("tasks.pid", [{}] * 7)
    worker = any_site.start("--max-jobs", "3", "--burst", ready=0)
    assert worker.wait() == 0
    assert sorted(Counter(job.get(1) for job in jobs).values()) == [1, 3, 3]
    assert {job.info().redeliveries for job in jobs} == {0}


def test_max_memory_lets_running_jobs_finish_and_then_recycles(site):
    worker = site.start("--max-memory", "100MB", "-c", "2", "--shutdown-timeout", "0")
    running, pid = site.begin(worker, "gated")
    assert site.send("grow", megabytes=100).get(30) == pid
    worker.wait_for_output("Recycling")
    site.open_gate()
    assert running.get(30) == pid
    worker.wait_until(lambda: is_gone(pid), "its exit")
    assert site.send("pid").get(30) != pid


def test_reload_picks_up_changes_and_outlives_a_broken_one(site):
    source = site.folder / "tasks.py"
    good = source.read_text()
    worker = site.start("--reload")
    source.write_text(good + "def broken(:\n")
    worker.wait_for_output("SyntaxError")
    source.write_text(good + "@app.task\ndef added():\n    return 'new'\n")
    assert site.send("added").get(30) == "new"
    worker.signal()
    assert worker.wait() == 0


def test_a_reload_spends_nothing_of_a_job_that_it_cuts_short(site):
    worker = site.start("--reload", "--shutdown-timeout", "0", "--visibility-timeout", "10m")
    job, _ = site.begin(worker, "gated_thread")
    with (site.folder / "tasks.py").open("a") as source:
        source.write("# changed\n")
    worker.wait_until(lambda: len(site.runs("job")) == 2, "the second run")
    assert job.info().redeliveries == 0
