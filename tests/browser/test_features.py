"""The pages for workflows, schedules, durable jobs and keys."""

from dataclasses import dataclass

from playwright.sync_api import expect

from bullwork import Backoff, Signal, chain, current, group
from tests.browser.support import answer, press
from tests.support.waiting import until

MARKUP = "<img src=x onerror=alert(1)>"


@dataclass
class Approval:
    note: str


approval = Signal("browser approval", Approval)


def test_failed_workflows_are_found_retried_and_revoked(app, tasks, served, visit, page):
    outages = ["down", "down"]

    @app.task(name="publish")
    async def publish(number: int) -> int:
        if outages:
            raise ConnectionError(outages.pop())
        return number

    mended = group(publish.s(7), publish.s(8)).delay()
    long = chain(*[tasks.fail.si("no") if n == 100 else tasks.add.si(1, 1) for n in range(140)]).delay()
    served.drain()
    for _ in range(50):
        group(tasks.add.using(queue="idle").s(1, 1)).delay()
    main = visit("workflows", "Workflows")
    rows = main.locator("tbody tr")
    expect(rows).to_have_count(50)
    press(page, "Next")
    expect(rows).to_have_count(2)
    page.get_by_role("link", name="Failed", exact=True).click()
    page.get_by_label("Task or id").fill("PUB")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("publishConnectionError, and 1 more")

    visit(f"workflow?id={mended.id}", "failed")
    expect(rows).to_have_count(2)
    press(page, "Retry 2 failed steps")
    expect(page.locator("#toasts")).to_contain_text("Retried 2 steps")
    served.drain()
    expect(main.locator(".json")).to_have_text("[ 7, 8 ]")

    visit(f"workflow?id={long.id}", "failed")
    expect(main.locator(".node.failure")).to_be_in_viewport()
    expect(main.locator(".note")).to_have_text(["11 more steps", "9 more steps"])
    press(page, "Revoke workflow")
    answer(page, "Revoke")
    expect(main.locator("h1")).to_contain_text("revoked")


def test_schedules_tell_their_last_and_next_run_and_can_be_operated(app, tasks, served, visit, page):
    app.save_schedule("night", tasks.fail.s("no"), cron="30 2 29 2 *", tz="Asia/Tokyo")
    app.schedule("odd", tasks.add.s(1, 1), every=10.5 * 3600)
    app.schedule("odder", tasks.add.s(1, 1), every=86_400 + 60.5)
    app.pause_schedule("odd")
    app.pause_schedule("odder")
    main = visit("schedules", "Schedules")
    night = main.locator("tbody tr").first
    expect(main.locator("td[data-label=When]")).to_contain_text(["Asia/Tokyo", "Every 10 h 30 min", "1 d 1 min 500 ms"])
    expect(night).to_contain_text("29 Feb, 02:30")
    expect(main.get_by_role("button", name="Delete")).to_have_count(1)

    press(night, "Run now")
    answer(page, "Run now")
    expect(night).to_contain_text("pending")
    served.drain()
    assert app.delete_dead_letters() == 1
    page.mouse.move(0, 0)
    expect(night).to_contain_text("failedValueError")

    press(night, "Pause")
    expect(night).to_contain_text("paused")
    press(night, "Delete")
    app.resume_schedule("night")
    answer(page, "Delete")
    expect(page.locator("#toasts")).to_contain_text("has changed since it was shown")
    expect(night).not_to_contain_text("paused")
    press(night, "Delete")
    answer(page, "Delete")
    expect(main.locator("tbody tr")).to_have_count(2)


def test_a_durable_job_shows_its_history_and_takes_a_signal(app, tasks, served, visit, page):
    glitches = ["once"]

    @app.step(name="count", retries=1, backoff=Backoff.none())
    async def count(number: int) -> int:
        if number == 3 and glitches:
            raise OSError(glitches.pop())
        return number

    @app.task(name="review", durable=True)
    async def review() -> str:
        for number in range(120):
            await count(number)
        await current().acall(tasks.add.si(1, 2))
        return (await current().areceive(approval)).note

    job = review.using(time_limit=37_800, order_key=MARKUP, headers={"tenant": MARKUP}).delay()
    served.start_worker()
    until(lambda: (wait := job.info().waiting_for) and wait.kind == "signal")
    main = visit(f"job?id={job.id}", "review")
    expect(main.locator("[data-key=Options]")).to_contain_text(f"order_key{MARKUP}time_limit10 h 30 min")
    expect(main.locator("[data-key=Headers]")).to_contain_text(f"tenant{MARKUP}")
    history = main.locator("[data-key=History]")
    expect(history).to_contain_text("73 to 122 of 122")
    expect(history.get_by_role("link", name="add")).to_be_visible()
    press(history, "Oldest")
    expect(history).to_contain_text("1 to 50 of 122")
    press(history, "Show the 1 with errors")
    expect(history.locator("li")).to_contain_text(["2 attempts"])
    press(history, "Show all")

    expect(main).to_contain_text("Waiting for the signal browser approval")
    expect(main.get_by_role("button", name="Run now")).to_have_count(0)
    press(page, "Send the signal")
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_label("Value")).to_have_value('{\n  "note": null\n}')
    answer(page, "Send")
    expect(dialog).to_contain_text("does not fit")
    dialog.get_by_label("Value").fill(f'{{"note": "{MARKUP}"}}')
    answer(page, "Send")
    assert job.get(30) == MARKUP
    expect(history.locator("li").last).to_contain_text(MARKUP)
    assert main.locator("img").count() == 0


def test_keys_are_read_only_when_asked(tasks, visit, page):
    tasks.add.using(queue="hooks", order_key=MARKUP).delay(1, 1)
    tasks.add.using(queue="hooks", fair_key="acme").delay_many([(1, 1)] * 3)
    reads = []
    page.on("request", lambda sent: "api/keys" in sent.url and reads.append(sent.url))
    main = visit("keys", "Keys")
    busiest = main.locator("[data-key=Busiest] tbody tr")
    expect(busiest).to_contain_text(["acmefair3", f"{MARKUP}order1"])
    tasks.add.using(queue="hooks", fair_key="acme").delay(1, 1)
    for _ in range(2):
        with page.expect_response("**/api/queues"):
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    press(page, "Read again")
    expect(busiest.first).to_contain_text("acmefair4")
    assert len(reads) == 2
