"""A button acts once, and on exactly what was shown."""

from playwright.sync_api import expect


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def answer(page, name):
    button(page.get_by_role("dialog"), name).click()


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
