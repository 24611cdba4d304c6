import subprocess
import sys
import time

from prometheus_client import CollectorRegistry

from bullwork.integrations import prometheus
from bullwork.stats.recorder import snapshot
from bullwork.stats.tally import BOUNDS
from tests.integrations.metrics import Metrics

NAME = 'say "hi" \\ <b>'


def scrape(collector):
    return Metrics(prometheus.render(collector))


def declare(app):
    @app.task(name=NAME)
    def work(fail: bool = False) -> None:
        time.sleep(0.011)
        if fail:
            raise ValueError

    return work


async def test_the_store_speaks_for_every_worker(app):
    work = declare(app)
    for calls in ([(), (True,)], [(), ()]):
        work.delay_many(calls)
        await app.worker(burst=True).run()
    work.delay()
    work.using(countdown=60).delay()
    app.queue().pause()
    time.sleep(0.02)

    metric = scrape(prometheus.AppCollector(app, queues=["from-node"]))
    assert metric("bullwork_broker_up") == 1
    assert metric("bullwork_jobs_total", queue="default", task=NAME, outcome="success") == 3
    assert metric("bullwork_jobs_total", outcome="failure") == metric("bullwork_queue_dead_letters") == 1
    assert metric("bullwork_queue_jobs", state="pending") == metric("bullwork_queue_jobs", state="scheduled") == 1
    assert metric("bullwork_queue_paused", queue="default") == 1
    assert 0.015 < metric("bullwork_queue_oldest_job_age_seconds", queue="default") < 60
    assert metric("bullwork_queue_oldest_job_age_seconds", queue="from-node") == 0
    assert metric("bullwork_job_run_seconds_bucket", le="0.01") == 0
    assert metric("bullwork_job_run_seconds_bucket", le="+Inf") == metric("bullwork_job_wait_seconds_count") == 4
    assert metric("bullwork_job_run_seconds_sum") >= 0.044


def test_bucket_counts_are_exact():
    assert set(prometheus._BUCKETS) <= set(BOUNDS)


async def test_an_embedded_workers_counters_outlive_a_run(make_app):
    app = make_app("memory://")
    work, worker = declare(app), app.worker(burst=True)
    registry = CollectorRegistry()
    registry.register(prometheus.WorkerCollector(worker))
    labels = {"queue": "default", "task": NAME, "outcome": "success"}
    for runs in (1, 2):
        work.delay()
        await worker.run()
        assert registry.get_sample_value("bullwork_worker_jobs_total", labels) == runs
    assert registry.get_sample_value("bullwork_queue_jobs", {"queue": "default", "state": "success"}) == 2


async def test_a_supervisors_counters_outlive_its_children(make_app):
    app = make_app("memory://")
    work, collector = declare(app), prometheus.SupervisorCollector()
    collector.watch(app.backend, ["default"])
    for done in (2, 4):
        work.delay_many([(), ()])
        await (worker := app.worker(burst=True)).run()
        collector.update("child", snapshot(worker))
        collector.update("child", snapshot(worker))
        assert scrape(collector)("bullwork_worker_jobs_total") == done
        collector.retire("child")
        collector.retire("child")
        assert scrape(collector)("bullwork_worker_jobs_total") == done
    assert scrape(collector)("bullwork_queue_jobs", state="success") == 4


def test_a_broker_that_is_down_gives_no_false_zeros(make_app, tmp_path):
    (tmp_path / "junk.db").write_text("not a database " * 100)
    app = make_app(f"sqlite:///{tmp_path / 'junk.db'}")
    for collector in (prometheus.AppCollector(app), prometheus.WorkerCollector(app.worker())):
        assert [(sample.name, sample.value) for sample in scrape(collector).samples] == [("bullwork_broker_up", 0)]


def test_a_worker_imports_no_telemetry_unless_asked():
    code = """
import asyncio, sys, bullwork
app = bullwork.App("memory://")
app.task(name="t")(lambda: None).delay()
asyncio.run(app.worker(burst=True).run())
assert not (app.middlewares or app.enqueue_wrappers)
print([name for name in ("prometheus_client", "opentelemetry", "django") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
