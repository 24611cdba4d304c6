"""Producers under real gevent, each in a process of its own."""

import http.client
import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.ports import free_port, is_listening
from tests.support.processes import ROOT, Process, WorkerProcess
from tests.support.waiting import until

HERE = Path(__file__).parent
on_each_broker = pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis", "rabbitmq"], indirect=True)


@pytest.fixture
def env(setup):
    packages = next((ROOT / ".venv-django").glob("lib/*/site-packages"), None)
    assert packages, "Run scripts/setup, which makes .venv-django."
    # By name, so that connecting has to look the host up.
    env = {"SETUP": json.dumps(setup).replace("127.0.0.1", "localhost"), "DJANGO_PACKAGES": packages}
    with WorkerProcess("green_tasks:app", "--concurrency", "20", "--queues", "default", cwd=HERE, env=env):
        yield env


@on_each_broker
@pytest.mark.parametrize("patched", ["first", "imported", "used"])
def test_many_greenlets_enqueue_wait_and_listen(env, patched):
    with Process(sys.executable, "green_producer.py", patched, cwd=HERE, env=env) as producer:
        assert (producer.wait(90), "done" in producer.output.splitlines()) == (0, True)
        # gevent itself complains of any thread that was started before it patched.
        assert patched == "used" or producer.output == "done\n"


@on_each_broker
def test_gunicorns_gevent_worker(env, make_app, setup, tmp_path):
    port = free_port()

    def get(path):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET", f"/{path}")
            return connection.getresponse().read().decode()

    command = [sys.executable, "-m", "gunicorn", "-k", "gevent", "--preload", "-b", f"127.0.0.1:{port}"]
    env = {**env, "HOME": tmp_path, "XDG_RUNTIME_DIR": tmp_path}
    with Process(*command, "green_site:site", cwd=HERE, env=env) as server, ThreadPoolExecutor(20) as clients:
        server.wait_until(lambda: is_listening(port), "its port", 60)
        waiting, queue = clients.submit(get, "wait"), make_app(**setup).queue()
        until(lambda: queue.counts()["scheduled"])
        assert list(clients.map(get, range(40))) == [str(n + 1) for n in range(40)]
        assert (get("release"), waiting.result()) == ("True", "42")
        server.signal()
        assert server.wait() == 0
        assert "Traceback" not in server.output


WAIT_FOR_THE_LOCK = """
import bullwork, sys
app = bullwork.App(sys.argv[1])
app.backend
from gevent import monkey; monkey.patch_all()
import gevent, sqlite3

app.send("t")
other = sqlite3.connect("q.db", isolation_level=None)
other.execute("BEGIN IMMEDIATE")
senders = [gevent.spawn(app.send, "t") for _ in range(20)]
gevent.sleep(0)
assert not any(sender.ready() for sender in senders)
other.execute("COMMIT")
gevent.joinall(senders, raise_error=True)
"""


def test_waiting_for_sqlites_write_lock_lets_other_greenlets_run(tmp_path):
    subprocess.run([sys.executable, "-c", WAIT_FOR_THE_LOCK, "sqlite:///q.db"], cwd=tmp_path, check=True, timeout=60)
    with closing(sqlite3.connect(tmp_path / "q.db")) as db:
        assert db.execute("SELECT count(*) FROM bullwork_jobs").fetchall() == [(21,)]


def test_gevent_is_not_imported_for_those_who_do_not_use_it():
    program = "import bullwork, sys\nwith bullwork.App('memory://').events(): print('gevent' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"False\n"


def test_calls_leave_the_hubs_count_of_watchers_as_it_was():
    """A count that drifts down makes gevent raise LoopExit in the middle of a wait."""
    with Process(sys.executable, "green_calls.py", cwd=HERE) as calls:
        assert (calls.wait(90), calls.output.split()) == (0, ["0"])
