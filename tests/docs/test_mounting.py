"""The example of a mounted dashboard, served by uvicorn and sent real requests."""

import signal
import sys

import httpx
import pytest

from tests.docs.pages import ROOT, blocks
from tests.support.ports import free_port, is_listening
from tests.support.processes import Process


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_only_staff_get_in_and_an_open_stream_does_not_hold_up_a_stop(tmp_path, stop):
    [example] = [each for each in blocks(ROOT / "docs/dashboard.md", {"python"}) if "auth=is_staff" in each.code]
    (tmp_path / "shop.py").write_text(f"{example.code}\nstaff_sessions.add('of-ada')\n")
    port = free_port()
    with (
        Process(sys.executable, "-m", "uvicorn", "--port", port, "shop:api", cwd=tmp_path) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/ops/jobs/", timeout=30, trust_env=False) as client,
    ):
        server.wait_until(lambda: is_listening(port), "it listens", 90)
        assert client.get("").status_code == 403
        client.cookies["session"] = "of-a-customer"
        assert client.get("api/queues").status_code == 403
        client.cookies["session"] = "of-ada"
        assert "<title>bullwork" in client.get("").text
        assert client.get("api/queues", headers={"host": "shop.example.com"}).json()["queues"] == []

        # This stream has no end of its own.
        with client.stream("GET", "api/events") as stream:
            lines = stream.iter_lines()
            assert "event: ready" in lines
            server.signal(stop)
            server.wait()
            assert list(lines) == ["data: {}", ""]
        assert "Application shutdown complete" in server.output and "Traceback" not in server.output
