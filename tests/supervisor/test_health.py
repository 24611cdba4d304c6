import http.client
import os
import signal
import socket
import time
from contextlib import closing

from tests.support.proxy import FaultProxy


def fetch(port, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def probes(port):
    return fetch(port, "/livez")[0], fetch(port, "/readyz")[0]


def wait_for(worker, port, live, ready):
    worker.wait_until(lambda: probes(port) == (live, ready), f"livez {live} and readyz {ready}")


def test_busy_is_healthy_and_frozen_is_not_live(site):
    worker = site.start("--health-port", "0", "--frozen-after", "2")
    port = site.health_port(worker)
    job, pid = site.begin(worker, "spin_loop")
    busy_until = time.monotonic() + 3
    while time.monotonic() < busy_until:
        assert probes(port) == (200, 200)
        time.sleep(0.1)
    os.kill(pid, signal.SIGSTOP)
    wait_for(worker, port, 503, 503)
    os.kill(pid, signal.SIGCONT)
    site.open_gate()
    job.get(30)
    wait_for(worker, port, 200, 200)

    (site.folder / "gate").unlink()
    site.begin(worker, "gated_loop", "blocked")
    wait_for(worker, port, 503, 503)
    site.open_gate()
    wait_for(worker, port, 200, 200)


def test_cut_off_or_draining_is_live_but_not_ready(make_site, redis_server):
    site = make_site(redis_server.url)
    with FaultProxy(redis_server.port) as proxy:
        url = f"redis://127.0.0.1:{proxy.port}"
        worker = site.start("--health-port", "0", "--visibility-timeout", "3", BULLWORK_URL=url)
        port = site.health_port(worker)
        wait_for(worker, port, 200, 200)
        proxy.refuse()
        proxy.cut()
        wait_for(worker, port, 200, 503)
        proxy.heal()
        wait_for(worker, port, 200, 200)
        site.begin(worker, "gated")
        worker.signal()
        wait_for(worker, port, 200, 503)
        site.open_gate()
        assert worker.wait() == 0


def test_metrics_add_up_over_processes_that_come_and_go(site):
    site.app.send_many("tasks.pid", [{}] * 5)
    worker = site.start("--health-port", "0", "--max-jobs", "2", "-p", "2")
    port = site.health_port(worker)
    line = 'bullwork_worker_jobs_total{outcome="success",queue="default",task="tasks.pid"} 5.0'
    worker.wait_until(lambda: line in fetch(port, "/metrics")[1], line)
    assert "bullwork_broker_up 1.0" in fetch(port, "/metrics")[1]
    assert fetch(port, "/other")[0] == 404


def test_a_port_in_use_is_named(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        worker = site.start("--health-port", taken.getsockname()[1], ready=0)
        assert worker.wait() == 2
    assert "Choose another --health-port" in worker.output
