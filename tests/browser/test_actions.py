"""A button acts once, and on exactly what was shown."""

from playwright.sync_api import expect

from bullwork import chain
from bullwork.admin import dead_letters as selection
from bullwork.dashboard import dead_letters
from tests.browser.support import answer, on_setups
from tests.support.waiting import until


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def test_a_double_click_acts_once(app, tasks, served, visit, page):
    first, second = tasks.add.using(countdown=600).delay_many([(1, 2)] * 2)
    main = visit("jobs?queue=default&state=scheduled", "Jobs")
    posts = []
    page.on("request", lambda sent: sent.method == "POST" and posts.append(sent.url.partition("/api/")[2]))

    # The second click comes once the first has put another button in its place.
    button(main, f"Run now job {first.id}").click()
    expect(main.locator("tbody tr")).to_have_count(1)
    button(main, f"Run now job {second.id}").dispatch_event("click", {"detail": 2})
    button(main, "Pause queue default").click()
    expect(button(main, "Resume queue default")).to_be_enabled()
    button(main, "Resume queue default").dispatch_event("click", {"detail": 2})
    button(main, f"Revoke job {second.id}").click()
    button(page.get_by_role("dialog"), "Revoke").dispatch_event("click", {"detail": 2})
    answer(page, "Cancel")
    expect(page.locator("dialog")).to_have_count(0)

    # Two taps are not counted as a double click, so every action rests for a moment after the first.
    page.evaluate(
        "for (const name of ['Resume queue', 'Run now']) document.querySelector(`[data-key='${name}']`).click()"
    )
    expect(button(main, "Pause queue default")).to_be_enabled()
    assert posts == ["job/run-now", "queue/pause", "queue/resume"]
    assert second.info().state == "scheduled"


@on_setups("sqlite", "redis", "postgres", "rabbitmq")
def test_a_group_that_has_failed_in_another_way_is_not_deleted(app, tasks, served, visit, page):
    errors = [LookupError("card declined")]

    @app.task(name="charge")
    async def charge() -> None:
        raise errors[-1]

    charge.delay_many([()] * 3)
    served.drain()
    main = visit("dead", "Dead letters")
    button(main, "Delete charge LookupError").click()
    expect(page.get_by_role("dialog")).to_contain_text("3 charge jobs that failed with LookupError")
    errors.append(ConnectionError("no route"))
    app.replay_dead_letters()
    served.drain()
    answer(page, "Delete")
    expect(page.get_by_role("status")).to_contain_text("Nothing was done, because 3 of these 3 have been replayed")
    button(main, "Replay charge ConnectionError").click()
    answer(page, "Replay")
    expect(main).to_contain_text("No dead letters")
    assert app.queue().counts()["pending"] == 3


def test_a_large_group_is_counted_narrowed_and_deleted(app, tasks, served, visit, page, monkeypatch):
    monkeypatch.setattr(selection, "_PAGE", 7)
    monkeypatch.setattr(dead_letters, "_BETWEEN_REPORTS", 0)
    tasks.fail.delay_many([(f"returned {status} for order {n}",) for n in range(100, 120) for status in (402, 503)])
    chain(tasks.fail.s("disk full", "OSError"), tasks.add.si(1, 2)).delay()
    served.drain()
    main = visit("dead", "Dead letters")
    expect(main.locator(".size")).to_have_text(["40", "1"])
    expect(main.locator(".messages").first).to_have_text("returned {402, 503} for order {100…119}")
    page.get_by_label("Text in the error").fill("Returned 402")
    page.keyboard.press("Enter")
    expect(main.locator(".size")).to_have_text(["20"])
    button(main, "Delete fail ValueError").click()
    answer(page, "Delete")
    page.get_by_role("link", name="Show them all").click()
    expect(main.locator(".messages").first).to_have_text("returned 503 for order {100…119}")

    button(main, "Delete all dead letters").click()
    expect(page.get_by_role("dialog")).to_contain_text("1 workflow step. A workflow that failed at a deleted step")
    late = tasks.fail.delay("late")
    served.drain()
    answer(page, "Delete all")
    expect(page.get_by_role("status")).to_contain_text("Deleted 21 jobs.")
    assert [job.id for job in app.dead_letters()] == [late.id]


def test_a_retry_of_what_someone_else_has_retried_does_nothing(app, served, visit, page):
    runs = []

    @app.task(name="flaky")
    async def flaky() -> None:
        runs.append(1)
        assert len(runs) > 1

    job = flaky.delay()
    served.drain()
    main = visit(f"job?id={job.id}", "flaky")

    def after_someone_else(route):
        app.replay_dead_letters(job.id)
        served.drain()
        route.continue_()

    page.route("**/api/job/retry", after_someone_else)
    button(main, f"Retry job {job.id}").click()
    expect(page.get_by_role("status")).to_contain_text(
        "Nothing was done, because the job has changed: it has succeeded"
    )
    assert app.queue().counts()["pending"] == 0


def test_a_steps_page_offers_no_copy_and_says_what_deleting_does(app, tasks, served, visit, page):
    flow = chain(tasks.add.s(1, 2), tasks.fail.si("no")).delay()
    served.drain()
    done, failed = flow.graph().steps
    expect(visit(f"job?id={done.id}", "add").locator("[data-action]")).to_have_count(0)
    button(visit(f"job?id={failed.id}", "fail"), f"Delete job {failed.id}").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"It is a step of workflow {flow.id}. A workflow that failed")


def test_purge_leaves_the_jobs_that_came_while_it_asked(app, tasks, served, visit, page):
    tasks.add.delay_many([(1, 2)] * 2)
    button(visit("", "Overview"), "Purge default").click()
    expect(page.get_by_role("dialog")).to_contain_text("the 2 jobs")
    late = tasks.add.delay(3, 4)
    answer(page, "Purge")
    expect(page.get_by_role("status")).to_contain_text("Purged 2 jobs")
    assert late.info().state == "pending"


def test_data_that_looks_like_a_job_is_shown(tasks, visit):
    tasks.echo.delay({"enqueued_at": 1, "data": {"amount": 10.0}})
    expect(visit("jobs", "Jobs").locator("tbody tr")).to_contain_text('{"amount":10.0}')


def test_enqueue_keeps_numbers_questions_a_queue_and_can_be_cancelled(app, tasks, served, visit, page):
    main, dialog, held = visit("", "Overview"), page.get_by_role("dialog"), []

    def fill(queue):
        button(page, "Enqueue a job").click()
        dialog.get_by_label("Task").fill("echo")
        dialog.get_by_label("Data").fill("[10.0, 10, 123456789012345678901234567890]")
        dialog.get_by_label("Queue").fill(queue)

    page.route("**/api/enqueue", lambda route: held.append(route), times=1)
    fill("default")
    answer(page, "Enqueue")
    until(lambda: page.title() and held)
    answer(page, "Cancel")
    with page.expect_response("**/api/enqueue"):
        held[0].continue_()

    fill("defualt")
    answer(page, "Enqueue")
    expect(dialog.get_by_role("alert")).to_contain_text("Did you mean 'default'?")
    button(dialog, "Enqueue anyway").dispatch_event("click", {"detail": 2})
    dialog.get_by_label("Queue").fill("fresh")
    answer(page, "Enqueue")
    answer(page, "Enqueue anyway")
    expect(main.locator("pre.json").first).to_have_text("[ 10.0, 10, 123456789012345678901234567890 ]")
    [job] = app.find_jobs()
    assert (job.queue, repr(job.data)) == ("fresh", "[10.0, 10, 123456789012345678901234567890]")
