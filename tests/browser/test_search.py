"""Finding a job, as someone on call would."""

from playwright.sync_api import expect

from bullwork import chain
from bullwork.dashboard import search
from tests.browser.support import on_setups, press, row
from tests.support.waiting import until


def look_up(page, text):
    page.locator("#lookup input").fill(text)
    page.keyboard.press("Enter")


@on_setups("sqlite", "postgres", "rabbitmq")
def test_order_1041_is_one_search_away(app, tasks, served, visit, page):
    failed = tasks.fail.using(queue="billing").delay("Invalid token: expired at 12:00 for order 1041")
    tasks.echo.delay_many([({"order_id": number, "token_count": 7, "pin": "9876"},) for number in (104, 1041, 10410)])
    served.drain(queues=["default", "billing"])
    tasks.echo.using(countdown=600).delay({"order_id": 1041})
    main = visit("", "Overview")
    look_up(page, " Order #1041 ")
    expect(main.locator(".head")).to_contain_text("3 found among 5 jobs")
    expect(row(page, failed.id)).to_contain_text("ValueError Invalid token: expired at 12:00")
    expect(row(page, "succeeded")).to_contain_text('token_count: 7, pin: "********"')
    page.get_by_role("link", name="Failed").click()
    expect(main.locator("tbody tr")).to_have_count(1)
    look_up(page, "9876")
    expect(main).to_contain_text("No job matches")


def test_ids_lead_to_their_pages(app, tasks, visit, page):
    flow, numbered = chain(tasks.add.s(1, 2), tasks.add.s(3)).delay(), tasks.add.using(numbered=True).delay(5, 5)
    main = visit("", "Overview")
    look_up(page, flow.id)
    expect(main.locator("h1")).to_contain_text("Workflow")
    look_up(page, numbered.id)
    page.get_by_role("link", name="Open it").click()
    expect(main.locator("h1")).to_contain_text("add")
    expect(visit(f"jobs?workflow={flow.id}", "Jobs").locator("tbody tr")).to_contain_text([flow.id])


def test_a_long_search_shows_progress_and_can_be_stopped(app, tasks, visit, page, monkeypatch):
    monkeypatch.setattr(search, "_SCANNED_IN_A_CALL", 30)
    last = tasks.add.delay_many([(number, 0) for number in range(200)])[-1]
    calls = []

    def hold_the_fourth(route):
        calls.append(route)
        if len(calls) != 4:
            route.continue_()

    page.route("**/api/jobs?*", hold_the_fourth)
    main = visit("jobs?state=pending&q=x%3D199", "Jobs")
    expect(main.locator(".searching")).to_contain_text("Searched 90 of 200 jobs")
    press(page, "Stop")
    until(lambda: page.title() and calls[3:])[0].continue_()
    expect(main.locator(".searching")).to_contain_text("Stopped after 90 of 200 jobs")
    press(page, "Search on")
    expect(main.locator(".head")).to_contain_text("1 found among 200 jobs")
    expect(row(page, last.id)).to_be_visible()
    page.unroute_all(behavior="ignoreErrors")


def test_the_overviews_counts_lead_to_their_jobs(app, tasks, served, visit, page):
    app.task(name="fail_too")(tasks.fail.function).delay("another task")
    tasks.fail.using(queue="a").delay("in a")
    tasks.fail.using(queue="b", retries=1).delay("in b")
    served.drain(queues=["default", "a", "b"])
    for column, messages in (("Failed", ["in a", "in b"]), ("Retried", ["in b"])):
        main = visit("", "Overview")
        counts = main.locator("tr", has=page.get_by_role("link", name="fail", exact=True))
        counts.locator(f"[data-label={column}] a").click()
        expect(main.locator(".head")).to_contain_text(f"{len(messages)} found")
        expect(main.locator("tbody tr")).to_contain_text(messages)
