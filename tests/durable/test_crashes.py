"""Durable jobs in real processes, which are killed and frozen."""

import contextlib
import signal
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from bullwork.support.bridge import run_blocking
from tests.support.processes import Process, WorkerProcess
from tests.support.waiting import until

HERE = Path(__file__).parent
RESULT = ["charge", 7, "pack", "ship", "mail"]


@pytest.fixture
def app(make_app, shared_url):
    return make_app(shared_url)


@pytest.fixture
def env(shared_url, namespace):
    return {"TEST_URL": shared_url, "TEST_NAMESPACE": namespace}


@pytest.fixture
def start(env, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(Process(sys.executable, HERE / "order_tasks.py", cwd=tmp_path, env=env))


def ran(folder):
    return Counter(line.partition(" ")[2] for line in (folder / "ran").read_text().splitlines())


def test_a_kill_at_each_point_repeats_only_the_step_in_progress(app, start, tmp_path):
    points = ["in charge", "after charge", "after sleep", "after signal", "in ship", "after child", "in mail"]
    for point in points:
        (tmp_path / f"one {point}").write_text(str(signal.SIGKILL.value))
    job = app.send("in_thread", {"order": "one"})
    job.signal("approved", 7)
    for _ in points:
        assert start().wait(60) == -signal.SIGKILL
        # This spares the test the wait for each lease, and counts as a crash all the same.
        for info in app.queue().jobs("started"):
            run_blocking(app.backend.broker.reset_leases(["default"], info.holder, 0))
    start()
    assert job.get(60) == RESULT
    steps = {point: count for point, count in ran(tmp_path).items() if point.startswith("in ")}
    assert steps == {"in charge": 2, "in pack": 1, "in ship": 2, "in mail": 2}


# A process that is frozen in a write to SQLite stops all the others.
@pytest.mark.parametrize("shared_url", ["redis", "postgres"], indirect=True)
def test_a_worker_that_thaws_after_another_took_over_stores_no_step(app, start, tmp_path):
    (tmp_path / "frozen in charge").write_text(str(signal.SIGSTOP.value))
    job = app.send("in_thread", {"order": "frozen"})
    old = start()
    until(lambda: psutil.Process(old.pid).status() == psutil.STATUS_STOPPED, 60)
    new = start()
    until(lambda: (waiting_for := job.info().waiting_for) and waiting_for.kind == "signal", 60)
    before = ran(tmp_path)["after charge"]
    old.signal(signal.SIGCONT)
    old.wait_for_output("its outcome was refused", 60)
    assert ran(tmp_path)["after charge"] == before
    job.signal("approved", 7)
    assert job.get(60)[0] == f"charge by {new.pid}"


def test_it_all_works_in_the_process_executor(app, env, tmp_path):
    (tmp_path / "order_tasks.py").write_text((HERE / "order_tasks.py").read_text())
    jobs = [app.send("in_process", {"order": "one"}), app.send("async_in_process")]
    with WorkerProcess("order_tasks:app", "--concurrency", "1", cwd=tmp_path, env={**env, "TEST_POOL": "1"}):
        for job in jobs:
            until(lambda job=job: (waiting_for := job.info().waiting_for) and waiting_for.kind == "signal", 60)
            job.signal("approved", 7)
        assert [job.get(60) for job in jobs] == [RESULT, 7]
    assert ran(tmp_path)["in charge"] == 1
