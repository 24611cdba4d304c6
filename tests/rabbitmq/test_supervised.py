"""Real `bullwork worker` processes, one of them held up by the GIL."""

from contextlib import ExitStack

import pytest

from tests.support.processes import WorkerProcess
from tests.support.waiting import until

TASKS = """
import ctypes, os
from bullwork import App

app = App({url!r}, namespace={namespace!r}, results={results!r}, visibility_timeout=1.5)

def note(line):
    with open("notes", "a") as notes:
        print(line, os.getpid(), file=notes)

@app.task(name="hog")
def hog():
    note("start")
    ctypes.PyDLL(None).sleep(8)  # PyDLL keeps the GIL.
    note("end")

@app.task(name="ping")
def ping():
    note("ping")
"""


class Fleet:
    def __init__(self, app, folder):
        self.app, self.folder = app, folder

    def pids(self, word):
        lines = (self.folder / "notes").read_text().splitlines()
        return [int(line.split()[1]) for line in lines if line.startswith(word)]


@pytest.fixture
def fleets(make_app, rabbit_server, redis_server, namespace, tmp_path):
    """Two workers without a store and two with one."""
    with ExitStack() as processes:
        fleets = []
        for n, results in enumerate((None, redis_server.url)):
            (folder := tmp_path / str(n)).mkdir()
            (folder / "notes").touch()
            settings = {"url": rabbit_server.url, "namespace": f"{namespace}{n}", "results": results}
            (folder / "tasks.py").write_text(TASKS.format(**settings))
            processes.enter_context(WorkerProcess("tasks:app", "--processes", "2", cwd=folder))
            fleets.append(Fleet(make_app(**settings), folder))
        until(lambda: all(len(fleet.app.workers()) == 2 for fleet in fleets), 60)
        yield fleets


def test_a_handler_that_holds_the_gil_for_several_leases_runs_once(fleets):
    for fleet in fleets:
        fleet.app.send("hog")
    until(lambda: all(fleet.pids("end") for fleet in fleets))
    for fleet in fleets:
        fleet.app.send_many("ping", [{}] * 10)
    until(lambda: all(len(fleet.pids("ping")) == 10 for fleet in fleets))
    assert [len(fleet.pids("start")) for fleet in fleets] == [1, 1]
