"""Every page and action, as someone on call would use them."""

from urllib.parse import quote

from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from bullwork import chain, chord
from bullwork.admin import alerts
from bullwork.dashboard import BasicAuth, endpoints
from tests.browser.support import answer, press, row
from tests.support.proxy import FaultProxy
from tests.support.waiting import until

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"


def test_empty_states(visit, page):
    for route, heading, text in [
        ("", "Overview", "No queues yet"),
        ("jobs", "Jobs", "No jobs here"),
        ("dead", "Dead letters", "No dead letters"),
        ("workers", "Workers", "No workers are running"),
        ("schedules", "Schedules", "No schedules"),
        ("workflows", "Workflows", "No open workflows"),
        ("events", "Events", "Nothing yet"),
        ("job?id=nothing", "Job", "There is no job 'nothing'"),
        ("workflow?id=nothing", "Workflow", "There is no workflow"),
    ]:
        expect(visit(route, heading)).to_contain_text(text)


def test_overview_and_queue_actions(app, tasks, served, visit, page):
    tasks.add.delay_many([(1, 2)] * 3)
    tasks.fail.delay("no")
    served.drain()
    tasks.add.using(queue="later").delay_many([(1, 2)] * 2)
    main = visit("", "Overview")
    expect(main.locator(".chart .figure")).to_contain_text(["4finished", "1failed for good, 25%", "latest p95"])
    expect(main.locator(".chart canvas")).to_have_count(3)
    expect(row(page, "fail")).to_contain_text("100%")
    expect(main.locator(".concerns")).to_contain_text("default has 1 dead letter")
    main.locator(".u-over").first.hover()
    expect(main.locator(".tip").first).to_contain_text("jobs a minute")
    page.get_by_role("link", name="Last day").click()
    expect(main.locator(".segments [aria-current]")).to_have_text("Last day")
    expect(main.locator(".chart canvas")).to_have_count(3)

    # Where only two charts fit in a row, the third fills the next.
    page.set_viewport_size({"width": 1100, "height": 800})
    first, _, third = (chart.bounding_box() for chart in main.locator(".chart").all())
    assert third["width"] > 2 * first["width"]

    press(page, "Pause later")
    expect(main).to_contain_text("later is paused, with 2 jobs pending")
    press(page, "Resume later")
    expect(row(page, "later")).not_to_contain_text("paused")
    press(page, "Purge later")
    expect(page.get_by_role("dialog")).to_contain_text("2 jobs")
    answer(page, "Cancel")
    assert app.queue("later").counts()["pending"] == 2
    press(page, "Purge later")
    answer(page, "Purge")
    expect(page.get_by_role("status")).to_contain_text("Purged 2 jobs from later.")
    assert app.queue("later").counts()["pending"] == 0


def test_the_overview_hides_no_trouble(app, tasks, served, visit, page, monkeypatch):
    monkeypatch.setattr(alerts, "NEW_FOR", -1)
    for name in "abcdefg":
        app.queue(name).pause()
    tasks.fail.using(queue="z").delay("no")
    served.drain(queues=["z"])
    tasks.add.using(queue="z").delay(1, 2)

    def edit(path, change):
        def answer_with(route):
            reply = route.fetch().json()
            change(reply)
            route.fulfill(json=reply)

        page.route(f"**/api/{path}*", answer_with)

    def a_minute_has_just_begun(stats):
        *_, before, last = stats["points"]
        before["wait"], last["wait"], last["seconds"] = {"p50": 1, "p95": 2}, {"p50": 0, "p95": 0}, 1

    edit("stats", a_minute_has_just_begun)
    edit("queues", lambda reply: reply.update(unusable=["a,b"]))
    main = visit("", "Overview")
    expect(main.locator(".concern").first).to_have_text("z has 1 job pending and no known worker")
    expect(main.locator(".concerns")).to_contain_text("and 3 more")
    expect(main.locator(".chart .figure").last).to_have_text("2 slatest p95")
    expect(main).to_contain_text('Not shown: 1 queue whose name bullwork cannot use ("a,b")')
    page.get_by_label("Queue", exact=True).select_option("z")
    expect(main.locator(".concern").last).to_have_attribute("href", "#/dead?queue=z")
    page.unroute_all(behavior="wait")


def test_a_slow_action_held_rows_and_another_days_time_are_marked(app, tasks, served, visit, page):
    job, requests = tasks.add.using(countdown=3 * 86_400).delay(1, 2), []
    page.clock.install()
    main = visit("jobs?state=scheduled", "Jobs")
    row(page, job.id).hover()
    page.clock.fast_forward(15_000)
    expect(main.locator(".head")).to_contain_text("not refreshed while you point at the rows")

    page.route("**/api/queue/pause", lambda route: requests.append(route))
    press(page, "Pause queue")
    expect(page.get_by_role("button", name="Pause queue")).to_be_disabled()
    until(lambda: page.title() and requests)[0].continue_()
    expect(page.get_by_role("button", name="Resume queue")).to_be_enabled()

    visit(f"job?id={job.id}", "add")
    expect(main.locator(".step time").last).to_contain_text(str(job.info().eta.astimezone().year))


def test_jobs_in_pages_and_their_actions(app, tasks, served, visit, page):
    jobs = tasks.add.delay_many([(number, 0) for number in range(60)])
    rare, late = tasks.fail.delay("rare"), tasks.add.using(countdown=600).delay(1, 1)
    rows = visit("jobs?state=pending", "Jobs").locator("tbody tr")
    expect(rows).to_have_count(50)
    press(page, "Next")
    expect(rows).to_have_count(11)
    expect(rows.first).to_contain_text(jobs[50].id)
    press(page, "Previous")
    expect(rows.first).to_contain_text(jobs[0].id)
    page.get_by_label("Task").fill(" FAIL ")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(1)
    press(page, f"Revoke job {rare.id}")
    answer(page, "Revoke")
    page.get_by_role("link", name="Show every task").click()
    assert rare.info().state == "revoked"
    expect(rows).to_have_count(50)
    expect(page.get_by_label("Task")).to_have_value("")
    page.get_by_role("link", name="Scheduled").click()
    press(page, f"Run now job {late.id}")
    until(lambda: late.info().state == "pending")


def test_a_job_from_enqueue_to_result(app, tasks, served, visit, page):
    main = visit("", "Overview")
    press(page, "Enqueue a job")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Task").fill("add")
    data = dialog.get_by_label("Data")
    expect(data).to_have_value('{\n  "x": null,\n  "y": null\n}')
    for text, problem in [("{x: 1}", "not JSON"), ('{"x": 1}', "Invalid arguments for add")]:
        data.fill(text)
        answer(page, "Enqueue")
        expect(dialog.get_by_role("alert")).to_contain_text(problem)
    data.fill('{"x": 9007199254740993, "y": 2}')
    answer(page, "Enqueue")
    expect(main).to_contain_text("Waiting for a worker")
    served.drain()
    expect(main.locator(".card", has_text="Result").locator("pre")).to_have_text("9007199254740995")
    press(page, "Run again")
    answer(page, "Run again")
    expect(main).to_contain_text("Waiting for a worker")
    assert [job.data for job in app.queue().jobs("pending")] == [{"x": 9007199254740993, "y": 2}]


def test_a_failed_job(app, tasks, served, visit, page):
    job = tasks.login.using(retries=1).delay("ada", "correct-horse")
    served.drain()
    main = visit(f"job?id={job.id}", "login")
    steps = ["Enqueued", "Attempt 1 failed", "Attempt 2 failed", "Dead-lettered"]
    expect(main.locator(".step strong")).to_have_text(steps)
    expect(main.locator(".trace").last).to_be_visible()
    expect(main.locator(".trace").last).to_contain_text("raise PermissionError")
    expect(main.locator(".log")).to_contain_text("trying ********")
    assert "correct-horse" not in page.content()
    press(page, "Retry")
    expect(main).to_contain_text("Waiting for a worker")
    served.drain()
    press(page, "Delete")
    answer(page, "Delete")
    expect(main).to_contain_text("No dead letters")


def test_many_schedules_are_paged_and_searched(app, tasks, visit, page):
    for number in range(101):
        app.save_schedule(f"customer:{number:03}", tasks.add.s(1, 1), cron="0 0 29 2 *")
    app.pause_schedule("customer:100")
    app.run_schedule("customer:100")
    rows = visit("schedules", "Schedules").locator("tbody tr")
    expect(rows).to_have_count(100)
    press(page, "Next")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("paused")
    page.get_by_label("Name starts with").fill("customer:05")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(10)


def test_workers_schedules_and_events(app, tasks, served, visit, page):
    app.schedule("yearly", tasks.add.s(1, 1), cron="0 0 29 2 *")
    worker = served.start_worker(id="alpha")
    expect(visit("schedules", "Schedules").locator("tbody")).to_contain_text("29 Feb")
    main = visit("events", "live")
    tasks.fail.delay("no")
    expect(row(page, "failed")).to_contain_text("ValueError")
    press(page, "Pause")
    expect(main.locator("h1")).to_contain_text("paused")

    job = tasks.hang.delay()
    until(lambda: job.info().progress)
    visit("workers", "Workers")
    expect(main.locator(".worker")).to_contain_text("1 of 8 busy")
    expect(main.locator(".running li")).to_contain_text("hang3/4")
    press(page, "Drain alpha")
    answer(page, "Drain")
    expect(main.locator(".worker h2")).to_contain_text("drain")
    job.revoke()
    until(lambda: not worker.is_running)


def test_a_workflow_is_drawn_as_a_graph(app, tasks, served, visit, page):
    parts = [tasks.add.si(1, 2), tasks.fail.si("no luck")]
    flow = chain(tasks.add.s(0, 0), chord(parts, tasks.total.s())).delay()
    served.drain()
    main = visit("workflows", "Workflows")
    page.get_by_role("link", name=flow.id).click()
    expect(main.locator(".node .status")).to_have_text(["succeeded", "succeeded", "failed", "skipped"])
    expect(main.locator(".edge")).to_have_count(5)
    first, upper, lower, last = (node.bounding_box() for node in main.locator(".node rect").all())
    assert first["x"] < upper["x"] == lower["x"] < last["x"]
    assert upper["y"] + upper["height"] < lower["y"]
    expect(main.locator(".notice")).to_contain_text("no luck")
    page.get_by_role("link", name="fail, failed").click()
    page.get_by_role("link", name="Show the graph").click()
    expect(main.locator("h1")).to_contain_text("Workflow")

    # The short branch's edge has a row of its own, and does not pass behind the long branch.
    uneven = chord([tasks.add.si(0, 0), chain(tasks.echo.si(1), tasks.fail.si("x"))], tasks.total.s()).delay()
    visit(f"workflow?id={uneven.id}", "running")
    rows = {name: main.locator(".node", has_text=name).bounding_box()["y"] for name in ("add", "echo", "fail")}
    assert rows["add"] < rows["echo"] == rows["fail"]

    waiting = chain(*[tasks.add.si(1, 2)] * 150).delay()
    visit(f"workflow?id={waiting.id}", "running")
    expect(main.locator(".note")).to_have_text("30 more steps")
    press(page, "Revoke workflow")
    answer(page, "Revoke")
    expect(main.locator("h1")).to_contain_text("revoked")


def test_the_keyboard_is_enough(app, tasks, served, visit, page):
    jobs = tasks.add.delay_many([(1, 2)] * 3)
    main = visit("", "Overview")
    keys, focused = page.keyboard, page.locator(":focus")
    keys.press("Tab")
    expect(focused).to_have_text("Skip to the content")
    keys.type("gj")
    expect(main.locator("h1")).to_have_text("Jobs")
    page.get_by_role("link", name="Pending").press("Enter")
    expect(main.locator(".tabs [aria-current]")).to_contain_text("Pending")
    keys.type("jjjk")
    expect(focused).to_have_text(jobs[1].id)
    # A refresh that removes the row above leaves the focus where it was.
    jobs[0].revoke()
    expect(main.locator("tbody tr")).to_have_count(2)
    expect(focused).to_have_text(jobs[1].id)
    keys.press("Tab")
    keys.press("Enter")
    expect(focused).to_have_text("Cancel")
    keys.press("Escape")
    expect(focused).to_have_text("Revoke")
    for key in ("Enter", "Tab", "Enter"):
        keys.press(key)
    until(lambda: jobs[1].info().state == "revoked")
    expect(page.locator("dialog")).to_have_count(0)
    keys.type(f"/ {jobs[2].id}\n")
    expect(main.locator(".head")).to_contain_text(jobs[2].id)
    for key, title in (("?", "Keyboard shortcuts"), ("n", "Enqueue a job")):
        keys.press(key)
        expect(page.get_by_role("dialog", name=title)).to_be_visible()
        keys.press("Escape")
        expect(page.locator("dialog")).to_have_count(0)


def test_markup_stays_text_and_pages_fit_a_phone(app, tasks, served, visit, page):
    page.set_viewport_size({"width": 360, "height": 740})
    name = MARKUP + "w" * 100
    named = app.task(name=name, queue=name)(tasks.fail.function)
    app.schedule(name, named.s(name), every=86_400)
    served.start_worker(id=name, queues=[name])
    failed, done = named.using(id=f"{name}/?#").delay(name), tasks.echo.using(queue=name).delay({name: name})
    flow = chain(named.s(name), tasks.add.si(1, 2)).delay()
    until(lambda: len(app.dead_letters()) == 2 and done.info().state == "success")

    def check(main):
        expect(main).to_contain_text(MARKUP)
        assert main.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, page.url

    for route, heading in [
        ("", "Overview"),
        (f"job?id={quote(failed.id, safe='')}", MARKUP),
        (f"jobs?queue={quote(name)}&state=failure", "Jobs"),
        (f"job?id={done.id}", "echo"),
        ("dead", "Dead letters"),
        (f"job?id={quote(name)}", "Job"),
        ("workers", "Workers"),
        ("workflows", "Workflows"),
        ("schedules", "Schedules"),
        (f"workflow?id={flow.id}", "Workflow"),
    ]:
        check(visit(route, heading))
    main = visit("events", "live")
    named.delay(name)
    expect(row(page, "failed")).to_be_visible()
    check(main)


def test_light_and_dark(visit, page):
    visit("", "Overview")
    body, light, dark = page.locator("body"), "rgb(246, 247, 249)", "rgb(14, 16, 21)"
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    press(page, "Switch theme")
    page.reload()
    expect(body).to_have_css("background-color", light)


def test_mounted_with_a_password_and_read_only(app, tasks, serve, page):
    job = tasks.add.delay(1, 2)

    def mount(dashboard):
        return Starlette(routes=[Mount("/ops/jobs", dashboard)])

    served = serve(app, mount, auth=BasicAuth("admin", "sesame"), read_only=True)
    page.context.set_extra_http_headers({"authorization": "Basic YWRtaW46c2VzYW1l"})
    page.goto(f"{served.url}ops/jobs#/jobs")
    expect(row(page, job.id)).to_be_visible()
    expect(page.locator("#tools")).to_contain_text("read-only")
    expect(page.locator("main button, #tools .primary")).to_have_text(["Search"])


def test_a_broker_that_goes_down_and_comes_back(make_app, redis_server, serve, page, monkeypatch):
    monkeypatch.setattr(endpoints, "READ_TIMEOUT", 0.5)
    with FaultProxy(redis_server.port) as proxy:
        app = make_app(f"redis://127.0.0.1:{proxy.port}")
        app.send("ping", queue="mail")
        served = serve(app)
        page.goto(served.url)
        expect(row(page, "mail")).to_be_visible()
        proxy.refuse()
        expect(page.locator("#banner")).to_contain_text("The broker is not answering")
        expect(row(page, "mail")).to_be_visible()
        page.reload()
        expect(page.locator(".empty")).to_contain_text("The broker is not answering")
        proxy.heal()
        expect(row(page, "mail")).to_be_visible()
        expect(page.locator("#where")).to_contain_text("Connected")
        served.close()
        expect(page.locator("#banner")).to_contain_text("server is not answering")


def test_a_set_up_without_a_store(make_app, rabbit_server, serve, page):
    app = make_app(rabbit_server.url)
    app.send("ping", queue="mail")
    page.goto(serve(app).url)
    expect(page.locator("main")).to_contain_text("Charts and task statistics need a store")
    row(page, "mail").get_by_role("link", name="mail").click()
    expect(page.locator(".empty")).to_contain_text("Not available with this set-up")
