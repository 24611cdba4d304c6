"""`bullwork dashboard`, and the examples that serve one."""

import re
import signal
import socket
import sys

import httpx
import pytest
from click.testing import CliRunner

from bullwork.cli import dashboard, main
from tests.support.ports import free_port
from tests.support.processes import ROOT, Process, WorkerProcess
from tests.support.waiting import until


@pytest.fixture
def http():
    with httpx.Client(trust_env=False, timeout=30) as client:
        yield client


def address_of(process):
    process.wait_for_output("http://127.0.0.1:", 60)
    return re.search(r"http://127\.0\.0\.1:\d+/", process.output)[0]


def start(*args, **options):
    return Process(sys.executable, "-m", "bullwork", "dashboard", *args, "--port", 0, **options)


def test_it_serves_an_app_on_loopback(tmp_path, http):
    (tmp_path / "tasks.py").write_text("import bullwork\napp = bullwork.App()\n@app.task\ndef ping(): ...\n")
    with start("tasks:app", cwd=tmp_path) as process:
        url = address_of(process)
        assert http.post(f"{url}api/enqueue", json={"task": "tasks.ping"}).status_code == 200
        assert http.get(f"{url}api/queues").json()["queues"][0]["counts"]["pending"] == 1
        assert http.get(url, headers={"x-forwarded-for": "127.0.0.1"}).status_code == 403
        process.signal(signal.SIGINT)
        assert process.wait() == 0
        assert "asked for /api/enqueue" in process.output
        assert "Traceback" not in process.output


def test_a_url_with_a_password_file_as_editors_save_it(tmp_path, http):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbfopen sesame\r\n")
    flags = ["--password-file", "secret", "--read-only", "--allow-host", "a.test, b.test"]
    with start("--url", "memory://", *flags, cwd=tmp_path) as process:
        url = address_of(process)
        assert http.get(url).status_code == 401
        reply = http.get(f"{url}api/meta", auth=("admin", "open sesame"), headers={"host": "b.test"})
        assert reply.json()["read_only"] is True
        assert "sesame" not in process.output


def invoke(*args, env=None):
    return CliRunner().invoke(main, ["dashboard", "--url", "memory://", *map(str, args)], env=env)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "jobs.test"])
def test_other_addresses_need_a_password(host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    for flags in ([], ["--behind-proxy"]):
        result = invoke("--host", host, *flags)
        assert (result.exit_code, "needs a password" in result.output) == (2, True)
    assert "password is empty" in invoke("--host", host, env={dashboard.PASSWORD_VARIABLE: " "}).output


def test_a_password_file_that_nobody_could_sign_in_with(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    for content, problem in [("sesame".encode("utf-16"), "not UTF-8"), (b"admin\r\nsesame\r\n", "several lines")]:
        (tmp_path / "secret").write_bytes(content)
        result = invoke("--password-file", tmp_path / "secret")
        assert (result.exit_code, problem in result.output, "sesame" in result.output) == (2, True, False)


def test_a_taken_port_and_a_missing_extra_are_plain_errors(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --host or --port" in invoke("--port", taken.getsockname()[1]).output
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = invoke()
    assert (result.exit_code, "pip install 'bullwork[dashboard]'" in result.output) == (1, True)


def test_the_demo_has_live_work(tmp_path, http):
    with Process(sys.executable, ROOT / "examples/dashboard_demo.py", "--port", 0, cwd=tmp_path) as demo:
        url = address_of(demo)
        until(lambda: len(http.get(f"{url}api/workers").json()["workers"]) == 4)
        until(lambda: http.get(f"{url}api/dead?queue=webhooks").json()["groups"])
        demo.signal(signal.SIGINT)
        assert demo.wait() == 0
        assert "Traceback" not in demo.output


def test_the_fastapi_example(tmp_path, http):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    where = {"cwd": tmp_path, "env": {"PYTHONPATH": ROOT / "examples", "DASHBOARD_PASSWORD": "sesame"}}
    with (
        Process(sys.executable, "-m", "uvicorn", "fastapi_app:api", "--port", port, **where) as server,
        WorkerProcess("fastapi_app:jobs", **where),
    ):
        server.wait_for_output("Uvicorn running", 60)
        assert http.post(f"{url}/reports", json={"title": "Sales", "pages": 0}).status_code == 422
        assert http.get(f"{url}/reports/nothing").status_code == 404
        accepted = http.post(f"{url}/reports", json={"title": "Sales", "pages": 2})
        assert accepted.status_code == 202

        def status(reply):
            return http.get(reply.headers["location"]).json()

        assert until(lambda: status(accepted)["report"], 60) == {"title": "Sales", "words": 600}
        last_event = http.get(accepted.headers["location"] + "/events").text.split("data: ")[-1]
        assert '"state":"success"' in last_event
        long = http.post(f"{url}/reports", json={"title": "Long", "pages": 1000})
        assert until(lambda: status(long)["progress"])["total"] == 1000
        assert status(long)["state"] == "started"

        assert http.get(f"{url}/dashboard/").status_code == 401
        revoked = http.post(f"{url}/dashboard/api/job/revoke", json={"id": long.json()["id"]}, auth=("admin", "sesame"))
        assert revoked.status_code == 200
        until(lambda: status(long)["state"] == "revoked")
