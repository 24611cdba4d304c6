import contextlib
import re
import shutil
from pathlib import Path

import pytest

from tests.support.processes import WorkerProcess


class Site:
    """A folder with tasks.py in it, an app to send it jobs, and the workers that run there."""

    def __init__(self, folder, app, url, stack):
        self.folder, self.app, self._stack = folder, app, stack
        self.env = {"BULLWORK_URL": url, "SAMPLE_NAMESPACE": app.namespace}
        shutil.copy(Path(__file__).with_name("sample_tasks.py"), folder / "tasks.py")

    def start(self, *flags, ready=1, **env):
        worker = WorkerProcess("tasks:app", *flags, cwd=self.folder, env=self.env | env)
        # pytest shows it if the test fails.
        self._stack.callback(lambda: print(worker.output))
        self._stack.enter_context(worker)
        worker.wait_for_output("is ready", count=ready)
        return worker

    def send(self, task, **data):
        return self.app.send(f"tasks.{task}", data)

    def runs(self, name):
        """The process id of each run that noted this name."""
        notes = self.folder / f"{name}.notes"
        return [int(line) for line in notes.read_text().split()] if notes.exists() else []

    def begin(self, worker, task, name="job", **data):
        """Sends a job and waits until its handler runs. Returns the job and the process that runs it."""
        job = self.send(task, name=name, **data)
        return job, worker.wait_until(lambda: self.runs(name), f"the start of {name}")[0]

    def open_gate(self):
        (self.folder / "gate").touch()

    @staticmethod
    def health_port(worker):
        return int(re.search(r"http://127.0.0.1:(\d+)", worker.output)[1])


@pytest.fixture
def make_site(tmp_path, make_app):
    with contextlib.ExitStack() as stack:
        yield lambda url, **options: Site(tmp_path, make_app(url, **options), url, stack)


@pytest.fixture
def site(make_site, tmp_path):
    """On SQLite, for what does not depend on the broker."""
    return make_site(f"sqlite:///{tmp_path / 'bullwork.db'}")


@pytest.fixture
def any_site(make_site, shared_url):
    return make_site(shared_url)
