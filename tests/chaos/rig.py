"""One set-up under test: its servers, its worker processes, and the notes that their handlers write."""

import base64
import json
import os
import signal
import sqlite3
import sys
from collections import Counter, defaultdict
from contextlib import closing, nullcontext
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil
import pytest

from bullwork import App
from tests.support.processes import ROOT, Process, WorkerProcess
from tests.support.proxy import FaultProxy
from tests.support.waiting import until

#: "rabbitmq" keeps its jobs' states in Redis; "rabbitmq-alone" has no store.
EVERY = ("sqlite", "postgres", "redis", "rabbitmq", "rabbitmq-alone")
WITH_STORE = EVERY[:-1]
NETWORKED = EVERY[1:]
RABBITMQ = EVERY[-2:]

#: For a lease that is meant to run out.
SHORT_LEASE = 1
#: For one that is meant to be renewed, on a busy machine too.
STEADY_LEASE = 2.5
#: For one that must play no part.
LONG_LEASE = 600


def on(*kinds):
    return pytest.mark.parametrize("rig", kinds, indirect=True)


def sized(full, usual):
    """Cases that are about volume run at their full size with BULLWORK_TEST_FULL_SIZE=1."""
    return full if os.environ.get("BULLWORK_TEST_FULL_SIZE") else usual


class Note(NamedTuple):
    name: str
    pid: int
    time: float


class Rig:
    def __init__(self, kind, folder, namespace, urls, stack):
        self.kind, self.folder, self._stack = kind, folder, stack
        self.has_store = kind != "rabbitmq-alone"
        self.settings = {**urls, "namespace": namespace}
        #: Knows no task, and reaches the servers directly.
        self.app = self.producer()
        self.workers = []
        #: The module that its workers run.
        self.module = "tests.chaos.tasks"
        (folder / "notes").touch()
        self._notes_file = stack.enter_context((folder / "notes").open())
        self._notes, self._unread = defaultdict(list), ""

    def producer(self, **settings):
        app = App(**self.settings | settings)
        self._stack.callback(app.close)
        return app

    def proxied(self, role="url"):
        """A proxy before the broker, or with "results" the store, and the app settings that lead through it."""
        port = urlsplit(self.settings[role]).port
        proxy = self._stack.enter_context(FaultProxy(port))
        return proxy, {role: self.settings[role].replace(f":{port}", f":{proxy.port}")}

    def as_sent(self, value):
        """The bytes of a request that carries this JSON as a job's data or result."""
        return base64.b64encode(value.encode()) if self.kind == "postgres" else value.encode()

    def worker(self, lease=SHORT_LEASE, *, app=(), without=(), ready=True, **options):
        """A lone worker process."""
        env = self._environment(lease, app, without, options)
        return self._started(Process(sys.executable, "-m", self.module, cwd=ROOT, env=env), ready)

    def supervised(self, *flags, lease=SHORT_LEASE, app=(), ready=True, dies_after=None):
        """`bullwork worker`. A lease of None is the default one. Each process `dies_after` that many successes."""
        env = self._environment(lease, app, (), {}) | {"CHAOS_DIES_AFTER": dies_after}
        return self._started(WorkerProcess(f"{self.module}:app", *flags, cwd=ROOT, env=env), ready)

    def several(self, count, *args, **options):
        workers = [self.worker(*args, ready=False, **options) for _ in range(count)]
        for worker in workers:
            worker.wait_for_output("is ready", 60)
        return workers

    def send(self, task, name="job", *, options=(), **data):
        return self.app.send(task, {"name": name, **data}, **dict(options))

    def send_many(self, task, count, *, prefix="job", options=(), **data):
        """Returns their names."""
        names = [f"{prefix}{number}" for number in range(count)]
        self.app.send_many(task, ({"name": name, **data} for name in names), **dict(options))
        return names

    def notes(self, event, name=None):
        *lines, self._unread = (self._unread + self._notes_file.read()).split("\n")
        for line in lines:
            noted, noted_name, pid, time = line.split()
            self._notes[noted].append(Note(noted_name, int(pid), float(time)))
        return self._notes[event] if name is None else [note for note in self._notes[event] if note.name == name]

    def tally(self, event):
        return Counter(note.name for note in self.notes(event))

    def pids(self, event, name="job"):
        return [note.pid for note in self.notes(event, name)]

    def wait_for(self, event, name="job", count=1, timeout=45):
        """The `count`th such note. A name of None stands for any."""
        self.until(lambda: len(self.notes(event, name)) >= count, timeout)
        return self.notes(event, name)[count - 1]

    def until(self, condition, timeout=45):
        return until(condition, timeout, interval=0.03)

    def open_gate(self, pid=None):
        (self.folder / ("gate" if pid is None else f"gate-{pid}")).touch()

    def freeze(self, pid):
        """SIGSTOP, but not within a SQLite write: that would hold the file's lock and stop every other process too."""
        is_sqlite = self.kind == "sqlite"
        with closing(sqlite3.connect(self.folder / "jobs.db", timeout=30)) if is_sqlite else nullcontext() as db:
            if is_sqlite:
                db.execute("BEGIN IMMEDIATE")
            os.kill(pid, signal.SIGSTOP)
            until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)

    def counts(self, queue=None):
        return {str(state): count for state, count in self.app.queue(queue).counts().items() if count}

    def assert_drained(self, successes, dead=0, queue=None):
        """Nothing is left waiting or started, and the store, if there is one, has exactly these outcomes."""
        expected = {"success": successes, "failure": dead} if self.has_store else {}
        expected = {state: count for state, count in expected.items() if count}
        until(lambda: self.counts(queue) == expected, 45, interval=0.1, message=lambda: f"{self.counts(queue)}")
        assert self.app.queue(queue).status().dead_letters == dead

    def _environment(self, lease, app, without, options):
        app = self.settings | ({"visibility_timeout": lease} if lease else {}) | dict(app)
        without = [*without, *([] if self.has_store else ["limited"])]
        settings = {"folder": str(self.folder), "app": app, "without": without, "worker": options}
        return {"CHAOS_SETTINGS": json.dumps(settings)}

    def _started(self, worker, ready):
        self._stack.callback(lambda: print(f"--- worker {worker.pid}\n{worker.output[-3000:]}"))
        self._stack.callback(worker.close)
        self.workers.append(worker)
        if ready:
            worker.wait_for_output("is ready", 60)
        return worker
