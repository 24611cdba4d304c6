import os
import signal
import sys

import pytest

from bullwork import InvalidOption, JobFailed, JobRevoked
from tests.supervisor.helpers import is_gone
from tests.support.processes import Process
from tests.support.waiting import until


def test_a_handler_has_its_types_context_middleware_lifespan_and_logging(any_site):
    site = any_site
    worker = site.start(SAMPLE_POOL="1")
    order = {"number": 1, "at": "2030-01-01T00:00:00Z"}
    assert site.send("next_order", order=order).get(30) == {**order, "number": 2}
    job = site.send("introspect")
    pid = job.get(30)["pid"]
    assert job.get() == {"pid": pid, "id": job.id, "resources": f"opened in {pid}"}
    assert pid != worker.children()[0].pid
    assert (job.info().progress, job.logs()) == ({"done": 1}, ["a line"])
    assert site.runs(f"middleware-{job.id}") == [pid]
    assert worker.output.count(f"[{pid}] shop (tasks.introspect {job.id}): from the pool") == 1
    assert site.send("polite").get(30) == "wound up"
    chatter = site.send("chatter", lines=900)
    assert len(chatter.get(30)) == 3_000_000
    assert [int(line.split()[0]) for line in chatter.logs()] == list(range(900))
    assert site.send("introspect").get(30)["pid"] == pid
    worker.signal()
    assert worker.wait() == 0
    assert pid in site.runs("closed")


def test_errors_retries_and_rejects_are_as_in_the_worker(site):
    site.start(SAMPLE_POOL="1")
    for how, error, retries in (
        ("key", "KeyError", 1),
        ("value", "ValueError", 0),
        ("retry", "Retry", 1),
        ("unencodable", "InvalidResult", 0),
    ):
        job = site.send("fail", how=how)
        with pytest.raises(JobFailed) as raised:
            job.get(30)
        assert (raised.value.type, job.info().retries) == (error, retries)
        assert how == "unencodable" or "in fail" in raised.value.traceback
    with pytest.raises(JobRevoked):
        site.send("fail", how="reject").get(30)
    with pytest.raises(JobFailed, match="Give its task retries="):
        site.app.send("tasks.fail", {"how": "retry"}, retries=0).get(30)


def test_a_crash_ends_that_job_only_and_gives_the_cause(site):
    worker = site.start("-c", "2", SAMPLE_POOL="1")
    neighbour, pid = site.begin(worker, "isolated_gate")
    for how, cause in (("segfault", r"(?s)SIGSEGV.*in die"), ("kill", "SIGKILL.*memory"), ("exit", "code 7")):
        job = site.send("die", how=how)
        with pytest.raises(JobFailed, match=cause) as raised:
            job.get(30)
        assert (raised.value.type, job.logs()) == ("ProcessDied", ["last line"])
    site.open_gate()
    assert neighbour.get(30) == pid


def test_the_time_limit_and_revoke_kill_a_c_call_and_its_descendants(any_site):
    site = any_site
    worker = site.start("-c", "2", SAMPLE_POOL="1")
    neighbour, neighbours_pid = site.begin(worker, "isolated_gate")
    overdue, pid = site.begin(worker, "overdue", "overdue")
    with pytest.raises(JobFailed, match="TimeLimitExceeded"):
        overdue.get(30)
    until(lambda: is_gone(pid), 5)
    stuck, pid = site.begin(worker, "stuck", "escaping")
    stuck.revoke()
    with pytest.raises(JobRevoked):
        stuck.get(30)
    family = [pid, *map(int, (site.folder / "escaping.helpers").read_text().split())]
    until(lambda: all(map(is_gone, family)), 5)
    site.open_gate()
    assert neighbour.get(30) == neighbours_pid


def test_a_process_that_died_while_idle_costs_no_job(site):
    site.start(SAMPLE_POOL="1")
    pid = site.send("introspect").get(30)["pid"]
    os.kill(pid, signal.SIGKILL)
    until(lambda: is_gone(pid))
    assert site.send("introspect").get(30)["pid"] != pid


def test_a_handler_outlives_sigterm_until_the_shutdown_timeout_and_is_then_handed_back(site):
    worker = site.start("--shutdown-timeout", "0.5", SAMPLE_POOL="1")
    job, pid = site.begin(worker, "isolated_gate")
    os.kill(pid, signal.SIGTERM)
    worker.signal()
    assert worker.wait() == 0
    assert is_gone(pid)
    assert (job.info().state, job.info().retries, job.info().redeliveries) == ("pending", 0, 0)


SCRIPT = """
import asyncio, dataclasses
from bullwork import App

app = App("memory://")

@dataclasses.dataclass
class Point:
    x: int

def double(point: Point) -> Point:
    return Point(2 * point.x)

def main():
    double.delay(Point(21))
    worker = app.worker(burst=True)
    worker.on_success(lambda message, result: print("hook got", result.value))
    asyncio.run(worker.run())
"""
REGISTER = "double = app.task(executor='process')(double)"


@pytest.mark.parametrize(
    ("ending", "code", "expected"),
    [
        (f"{REGISTER}\nif __name__ == '__main__': main()", 0, "hook got Point(x=42)"),
        (f"if __name__ == '__main__': {REGISTER}; main()", 1, "importing its module does not define it"),
        (f"{REGISTER}\nmain()", 1, "starts a worker when it is imported"),
    ],
    ids=["guarded", "task under the guard", "unguarded"],
)
def test_in_a_script(tmp_path, ending, code, expected):
    (tmp_path / "my-script.py").write_text(SCRIPT + ending)
    with Process(sys.executable, tmp_path / "my-script.py") as script:
        assert script.wait() == code
        assert expected in script.output


async def test_a_task_that_cannot_be_imported_is_refused_when_the_worker_starts(make_app):
    app = make_app("memory://")

    @app.task(executor="process")
    def local():
        pass

    with pytest.raises(InvalidOption, match=r"local.*another process cannot import it.*top level"):
        await app.worker().run()


def test_a_process_that_dies_before_it_has_read_its_job_costs_no_job(site):
    site.start(SAMPLE_POOL="1")
    pid = site.send("introspect").get(30)["pid"]
    os.kill(pid, signal.SIGSTOP)
    job = site.send("introspect")
    until(lambda: job.info().state == "started")
    os.kill(pid, signal.SIGKILL)
    assert job.get(30)["pid"] != pid
