"""What the pages say of a job's wait and options, and filters as people type them."""

from playwright.sync_api import expect

from bullwork import Backoff, Signal, current
from tests.browser.support import row
from tests.support.waiting import until

verdict = Signal("browser verdict", bool)


def test_a_wait_that_is_not_for_a_time_has_no_due_time_and_cannot_be_skipped(app, served, visit, page):
    @app.task(name="ask", durable=True)
    async def ask():
        await current().areceive(verdict, timeout=3600)

    @app.task(name="sync", rate_limit="1/hour", time_limit=30, retry_on=OSError, retries=1)
    async def sync(): ...

    asking, first = ask.delay(), sync.delay()
    served.start_worker()
    first.get(30)
    limited = sync.using(retries=2, backoff=Backoff.fixed(7)).delay()
    _, blocked = sync.using(queue="idle", order_key="k").delay_many([(), ()])
    until(lambda: asking.info().waiting_for and limited.info().state == "scheduled")

    for route in ("jobs", "jobs?state=scheduled"):
        visit(route, "Jobs")
        expect(row(page, asking.id)).to_contain_text("waits for the signal browser verdict")
        expect(row(page, blocked.id)).to_contain_text("waits for its turn")
        expect(row(page, blocked.id).get_by_role("button")).to_have_text(["Revoke"])
    main = visit(f"job?id={asking.id}", "ask")
    expect(main.locator("[data-key=Timeline]")).to_contain_text("Waitingfor the signal")
    expect(main.locator("[data-key=Details]")).not_to_contain_text("Due")

    visit(f"job?id={limited.id}", "sync")
    expect(main.locator("[data-key=Options] dd")).to_have_text(["2", "fixed, 7 s"])
    expect(main.locator("[data-key='From its task'] dd")).to_have_text(["OSError", "30 s", "1 in 1 h"])
    expect(main.locator(".head").get_by_role("button")).to_have_text(["Revoke"])


def test_filters_as_people_type_them(app, tasks, served, visit, page):
    def enter(label, text):
        page.get_by_label(label, exact=True).fill(text)
        page.keyboard.press("Enter")

    app.task(name="shop.pay.charge")(lambda: None).delay()
    tasks.fail.delay_many([("returned 402",), ("returned 503",)])
    served.drain()
    rows = visit("jobs", "Jobs").locator("tbody tr")
    enter("Task", " Charge ")
    expect(rows.locator(".name")).to_have_text(["shop.pay.charge"])
    enter("Task", "pay")
    page.get_by_role("link", name="Search for “pay”").click()
    expect(rows.locator(".name")).to_have_text(["shop.pay.charge"])

    main = visit("dead", "Dead letters")
    enter("Text in the error", "“Returned 402”")
    expect(main).to_contain_text("1 of 2 dead letters match")


def test_the_link_to_a_schedules_run_says_when_that_is_gone(app, tasks, served, visit, page):
    app.save_schedule("night", tasks.fail.s("no"), cron="30 2 29 2 *")
    app.run_schedule("night")
    served.drain()
    assert app.delete_dead_letters() == 1
    main = visit("schedules", "Schedules")
    row(page, "night").get_by_role("link").click()
    expect(main).to_contain_text("This run is no longer stored")
    page.get_by_role("link", name="The schedule night").click()
    expect(row(page, "night")).to_contain_text("ValueError")
