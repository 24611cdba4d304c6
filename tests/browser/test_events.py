"""The Events page shows everything, or says what it has missed."""

import math

from playwright.sync_api import expect

from bullwork.dashboard import stream
from tests.browser.support import press, row
from tests.support.waiting import until


def set_hidden(page, is_hidden):
    page.evaluate(
        """(value) => {
            Object.defineProperty(document, "hidden", { value, configurable: true });
            document.dispatchEvent(new Event("visibilitychange"));
        }""",
        is_hidden,
    )


def test_nothing_is_lost_or_doubled_when_one_stream_follows_another(app, tasks, visit, page, monkeypatch):
    streams, real = [], stream._frames

    async def frames(site, events, length):
        """A stream that warns of its end, and ends, when the test says."""
        streams.append(orders := [])
        async for frame in real(site, events, math.inf):
            yield frame
            if b"ready" in frame:
                orders.append("ready")
            if "warn" in orders:
                orders.remove("warn")
                yield b"event: ending\ndata: {}\n\n"
            if "end" in orders:
                orders.append("ended")
                return

    def revoke_one():
        tasks.add.delay(1, 2).revoke()

    monkeypatch.setattr(stream, "_frames", frames)
    monkeypatch.setattr(stream, "_KEEP_ALIVE", 0)
    main = visit("events", "live")
    revoke_one()
    streams[0].append("warn")
    until(lambda: len(streams) == 2 and "ready" in streams[1])
    revoke_one()
    expect(row(page, "revoked")).to_have_count(2)
    streams[0].append("end")
    until(lambda: "ended" in streams[0])
    revoke_one()
    expect(main.locator("tbody .badge")).to_have_text(["revoked"] * 3)

    streams[1].append("end")
    expect(row(page, "gap")).to_contain_text("are missing, because the connection was down")
    expect(main.locator("h1")).to_contain_text("live")


def test_one_task_while_paused_and_hidden(app, tasks, served, visit, page):
    main = visit("events", "live")
    page.get_by_label("Task", exact=True).select_option("fail")
    expect(page.get_by_label("Kind of event")).to_have_value("all")
    expect(main.locator("h1")).to_contain_text("live")
    press(page, "Pause")
    tasks.add.delay(1, 2)
    job = tasks.fail.delay("no")
    served.drain()
    expect(main.locator(".head")).to_contain_text("3 new events since you paused")
    expect(main).to_contain_text("Nothing yet")
    press(page, "Resume")
    expect(row(page, job.id).locator(".badge")).to_have_text(["failed", "started", "received"])

    with page.expect_event("requestfailed", lambda request: "api/events" in request.url):
        set_hidden(page, True)
    set_hidden(page, False)
    expect(row(page, "gap")).to_contain_text("are missing, because this tab was hidden")
    page.get_by_role("link", name=job.id).first.click()
    expect(main.locator("h1")).to_contain_text("failed")
