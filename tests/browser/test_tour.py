"""The pages and their main actions on PostgreSQL, on RabbitMQ with a store, and over jobs that Node added."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from bullwork import chain
from tests.browser.support import answer, on_setups, press, row
from tests.interop.node import Node
from tests.support.redis_servers import RedisServer
from tests.support.waiting import until


@on_setups("postgres", "rabbitmq")
def test_a_tour(app, tasks, served, visit, page):
    app.schedule("leap", tasks.add.s(1, 1), cron="0 0 29 2 *")
    failed, flow = tasks.fail.delay("order 1041"), chain(tasks.add.s(1, 2), tasks.add.s(4)).delay()
    late = tasks.add.using(countdown=3600).delay(20, 22)
    served.drain()

    main = visit("", "Overview")
    expect(main.locator(".concern")).to_have_text("default has 1 dead letter")
    expect(row(page, "fail")).to_contain_text("100%")
    press(page, "Pause default")
    expect(main).to_contain_text("default is paused")
    visit(f"job?id={late.id}", "scheduled")
    press(page, "Run now")
    expect(main).to_contain_text("Waiting for its queue to be resumed")
    visit("", "Overview")
    press(page, "Resume default")
    until(lambda: not app.queue().status().paused)

    visit("events", "live")
    worker = served.start_worker(id="alpha")
    expect(row(page, late.id)).to_contain_text("succeeded")
    visit("jobs?q=1041", "Jobs")
    page.get_by_role("link", name=failed.id).click()
    expect(main.locator(".trace")).to_contain_text("ValueError: order 1041")
    first_end = failed.info().finished_at
    press(page, "Retry")
    until(lambda: failed.info().finished_at not in (None, first_end))
    visit("dead", "Dead letters")
    press(row(page, "order 1041"), "Delete")
    answer(page, "Delete")
    expect(main).to_contain_text("No dead letters")

    visit(f"workflow?id={flow.id}", "succeeded")
    expect(main.locator(".json")).to_have_text("7")
    visit("schedules", "Schedules")
    expect(row(page, "leap")).to_contain_text("29 Feb")

    stuck = tasks.hang.delay()
    visit("workers", "Workers")
    expect(row(page, stuck.id)).to_contain_text("alpha")
    press(page, "Drain alpha")
    answer(page, "Drain")
    until(lambda: app.workers()[0].draining)
    page.get_by_role("link", name=stuck.id).click()
    press(page, "Revoke")
    answer(page, "Revoke")
    expect(main.locator("h1")).to_contain_text("revoked")
    until(lambda: not worker.is_running)


@pytest.fixture
def small_redis():
    """The dashboard's first search for Node's queues covers all of it."""
    with RedisServer() as server:
        yield server


def test_a_tour_of_nodes_jobs(make_app, small_redis, namespace, serve, page):
    # Playwright holds this thread's event loop.
    with Node("4.16.5") as node, ThreadPoolExecutor(1) as thread:

        def run(call):
            return thread.submit(asyncio.run, call).result()

        def visit(route, heading):
            page.goto(f"{served.url}#/{route}")
            expect(page.locator("#page[aria-busy=false] h1")).to_contain_text(heading)

        run(node.begin(small_redis, namespace, "video"))
        failed = run(node.add({"failures": 9, "message": "no codec for clip 1041", "password": "hunter22"}))
        late = run(node.add({"value": {"frames": 3}}, delay=3_600_000, jobId="a/b #1"))
        slow = run(node.add({"sleep": 600}, name="render", jobId="slow-one"))
        run(node.work(2))
        run(node.until_state(failed, "failed"))
        run(node.until_state(slow, "active"))
        app, main = make_app(small_redis.url), page.locator("main")
        served = serve(app)

        # Node's worker does not check in, and yet is not taken for a lost one.
        visit("", "Overview")
        expect(main.locator(".concern")).to_have_text("video has 1 dead letter")
        visit("workers", "Workers")
        expect(row(page, slow)).to_contain_text("Node")
        visit(f"job?id={slow}", "running")

        visit("jobs?state=scheduled", "Jobs")
        press(page, f"Run now job {late}")
        run(node.until_state(late, "completed"))
        visit("jobs?q=1041", "Jobs")
        row(page, "no codec").get_by_role("link", name=failed, exact=True).click()
        expect(main.locator(".trace").last).to_contain_text("driver.js")
        assert "hunter22" not in page.content()

        visit("", "Overview")
        press(page, "Pause video")
        until(lambda: run(node("return q.isPaused()")))
        visit("dead", "Dead letters")
        press(row(page, "no codec"), "Replay")
        answer(page, "Replay")
        expect(main).to_contain_text("No dead letters")
        visit(f"job?id={failed}", "pending")
        expect(main).to_contain_text("Waiting for its queue to be resumed")
        press(page, "Revoke")
        answer(page, "Revoke")
        expect(main.locator("h1")).to_contain_text("revoked")
        assert run(node.report(failed))["state"] == "failed"
