"""Telemetry through the real commands, and on every set-up."""

import json
import re
import sys

import httpx

from bullwork import stats
from bullwork.integrations import prometheus
from tests.integrations.metrics import Metrics
from tests.integrations.test_otel import Traced
from tests.support.processes import Process, WorkerProcess

TASKS = """
import logging, os
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
import bullwork
from bullwork.integrations import otel

app = bullwork.App(os.environ["BULLWORK_URL"], namespace=os.environ["NAMESPACE"])
otel.instrument(app, tracer_provider=TracerProvider())

@app.task
def noop() -> None: ...

@app.task(executor="process")
def apart() -> str:
    logging.getLogger("shop").warning("from another process")
    return hex(trace.get_current_span().get_span_context().trace_id)
"""


def scraper(process):
    url = process.wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+", process.output), "its address")[0]
    return lambda: Metrics(httpx.get(f"{url}/metrics", trust_env=False, timeout=30).raise_for_status().content)


def place(tmp_path, url, namespace):
    (tmp_path / "tasks.py").write_text(TASKS)
    return {"cwd": tmp_path, "env": {"BULLWORK_URL": url, "NAMESPACE": namespace}}


def test_metrics_of_the_worker_and_dashboard_commands(make_app, redis_server, namespace, tmp_path):
    app, where = make_app(redis_server.url), place(tmp_path, redis_server.url, namespace)
    app.send_many("tasks.noop", [{}] * 20)
    app.send("tasks.noop", countdown=3600)
    with (
        WorkerProcess("tasks:app", "-p", "2", "--max-jobs", "5", "--health-port", "0", **where) as worker,
        Process(sys.executable, "-m", "bullwork", "dashboard", "tasks:app", "--port", "0", **where) as dashboard,
    ):
        scrape, counts = scraper(worker), []

        def all_counted():
            counts.append(scrape()("bullwork_worker_jobs_total", task="tasks.noop", outcome="success") or 0)
            return counts[-1] >= 20

        worker.wait_until(all_counted, "20 jobs in /metrics", 60)
        assert counts == sorted(counts) and counts[-1] == 20
        assert scrape()("bullwork_queue_jobs", queue="default", state="scheduled") == 1
        worker.signal()
        assert worker.wait() == 0
        metric = scraper(dashboard)()
    assert metric("bullwork_jobs_total", outcome="success") == metric("bullwork_job_wait_seconds_count") == 20
    assert metric("bullwork_queue_jobs", state="scheduled") == 1


def test_the_trace_and_log_fields_reach_the_process_executor(make_app, namespace, tmp_path):
    url = f"sqlite:///{tmp_path / 'jobs.db'}"
    traced = Traced(make_app(url))
    job = traced.app.send("tasks.apart")
    with WorkerProcess("tasks:app", "--burst", "--log-format", "json", **place(tmp_path, url, namespace)) as worker:
        assert worker.wait(60) == 0
    assert job.get(0) == hex(traced.named("send default")[0].context.trace_id)
    [record] = [json.loads(line) for line in worker.output.splitlines() if "from another process" in line]
    assert (record["job_id"], record["job_task"]) == (job.id, "tasks.apart")


async def test_telemetry_on_every_set_up(make_app, setup):
    traced = Traced(app := make_app(**setup))
    await app.task(name="t")(lambda: None).adelay()
    await traced.work()
    assert traced.named("process default")[0].parent.span_id == traced.named("send default")[0].context.span_id
    assert [(each.task, each.success) for each in await stats.atasks(app)] == [("t", 1)]
    metric = Metrics(prometheus.render(prometheus.AppCollector(app)))
    assert (metric("bullwork_jobs_total"), metric("bullwork_queue_jobs", state="pending")) == (1, 0)
