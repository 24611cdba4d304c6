"""Jobs that are not doing what their stored state suggests."""

import signal
import threading

from playwright.sync_api import expect

from bullwork import Backoff
from tests.browser.support import answer, press, row
from tests.support.processes import WorkerProcess
from tests.support.waiting import until

TASKS = """
import asyncio
from bullwork import App

app = App({url!r}, namespace={namespace!r})

@app.task(name="hang")
async def hang():
    await asyncio.Event().wait()
"""


def test_the_oldest_of_many_jobs_and_then_their_only_worker_is_killed(app, tasks, visit, page, tmp_path):
    (tmp_path / "hanging.py").write_text(TASKS.format(url=app.connection[0], namespace=app.namespace))
    oldest = tasks.hang.delay()
    with WorkerProcess("hanging:app", "-c", "200", "--heartbeat-interval", "1", cwd=tmp_path) as worker:
        worker.wait_until(lambda: oldest.info().state == "started", "the first job", 90)
        tasks.hang.delay_many([()] * 150)
        until(lambda: app.queue().counts()["started"] == 151)
        main = visit("workers", "Workers")
        expect(main.locator("tbody tr").first).to_contain_text(oldest.id)
        expect(main.locator(".worker")).to_contain_text("151 of 200 busy")
        worker.signal(signal.SIGKILL)
        until(lambda: not app.workers())

    visit("", "Overview")
    expect(main.locator(".concern")).to_have_text("default has 151 jobs left in mid-run and no known worker")
    expect(main.locator(".head")).to_contain_text("0 running")
    expect(row(page, "151 stalled")).to_be_visible()
    visit("workers", "Workers")
    expect(row(page, oldest.id)).to_contain_text("worker lost")
    visit(f"jobs?state=started&q={oldest.id}", "Jobs")
    expect(row(page, oldest.id)).to_contain_text("worker lost")
    visit(f"job?id={oldest.id}", "worker lost")
    expect(main).to_contain_text("Waiting for another worker to take it over")
    expect(main).not_to_contain_text("Running")


def test_a_revoked_job_runs_on_and_others_say_why_they_wait(app, served, visit, page):
    gate = threading.Event()

    @app.task(name="deaf", max_concurrency=1)
    def deaf():
        gate.wait(150)

    @app.task(name="charge", retries=5, backoff=Backoff.fixed(3600))
    async def charge():
        raise ConnectionError

    try:
        running = deaf.delay()
        served.start_worker()
        until(lambda: running.info().state == "started")
        limited, unknown = deaf.delay(), app.send("stranger")
        charge.delay_many([()] * 3)

        main = visit(f"job?id={running.id}", "running")
        press(page, "Revoke")
        answer(page, "Revoke")
        expect(main.locator("h1")).to_contain_text("asked to stop")
        expect(main).to_contain_text("a stop was asked for, but it is still running")
        visit(f"job?id={unknown.id}", "stranger")
        expect(main).to_contain_text("Waiting for a worker that knows its task")
        visit("", "Overview")
        expect(main.locator(".concern")).to_have_text("charge has failed its last 3 attempts")
        app.queue().pause()
        visit(f"job?id={limited.id}", "deaf")
        expect(main).to_contain_text("Waiting for room under its task's max_concurrency")
        expect(main).to_contain_text("Waiting for its queue to be resumed")
    finally:
        gate.set()
    visit(f"job?id={running.id}", "revoked")
    expect(main).not_to_contain_text("asked to stop")
