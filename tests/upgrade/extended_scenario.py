"""Fills a store with the jobs of `shop_extension`, for `write_stores`."""

import psycopg

from bullwork import chain, chord, group
from tests.support.waiting import until
from tests.upgrade.shop import DECADES, ORDER
from tests.upgrade.shop_extension import DECISION, LARGE, NOTED

WAITING = "extra-waiting"


def play(scenario):
    """Only the queue `extra` has a worker."""
    with scenario.worker("extra"):
        for part in (values, debounced_jobs, keyed_jobs, error_handlers, workflows, saved_schedules, durable_jobs):
            part(scenario, scenario.shop)
    if scenario.url.startswith("postgres"):
        jobs_from_a_transaction(scenario, scenario.shop)


def values(scenario, shop):
    for kind, (_, value) in {**NOTED, "text": (str, LARGE)}.items():
        scenario.add(f"result {kind}", shop.echo[kind].using(queue="extra").delay(value), "success")
        scenario.add(f"argument {kind}", shop.echo[kind].using(queue=WAITING).delay(value))


def debounced_jobs(scenario, shop):
    for name in ("debounced", "debounced again"):
        add = shop.add.using(queue="extra", dedupe_key=name, debounce=DECADES, debounce_max=DECADES)
        scenario.add(name, add.delay(1, 1))
        add.delay(2, 2)


def keyed_jobs(scenario, shop):
    first_jobs = {"started": {}, "pending": {"queue": WAITING}, "scheduled": {}}
    for account, options in first_jobs.items():
        post = shop.post.using(**options)
        first = post.using(countdown=DECADES) if account == "scheduled" else post
        scenario.add(f"post {account} 0", first.delay(account, 0), account)
        for entry in (1, 2):
            scenario.add(f"post {account} {entry}", post.delay(account, entry), "scheduled")
    scenario.add("vendor first", shop.call_vendor.delay("first"), "started")
    for label in ("a1", "a2", "a3", "b1", "b2"):
        key = {} if scenario.is_rabbitmq else {"fair_key": label[0]}
        scenario.add(f"vendor {label}", shop.call_vendor.using(**key).delay(label), "scheduled")
        scenario.add(f"fair {label}", shop.in_line.using(queue="extra-fair", **key).delay(label))


def error_handlers(scenario, shop):
    hopeless, alert = shop.hopeless.using(queue="extra"), shop.alert
    scenario.add("to be revoked", shop.sell.using(countdown=DECADES).delay("4A"))
    scenario.add("to fail", hopeless.using(queue=WAITING).s().on_error(alert.s("to fail")).delay())
    scenario.add("failed", hopeless.s().on_error(alert.s("failed")).delay(), "failure")


def workflows(scenario, shop):
    add, hopeless = shop.add.using(queue="extra"), shop.hopeless.using(queue="extra")
    later, hopeless_later = add.using(queue=WAITING), hopeless.using(queue=WAITING)
    scenario.start("to fail", (add.s(1, 1) | hopeless_later.si()).on_error(shop.alert.s("chain")), done=1)
    members = group([add.s(1, 1), hopeless.s(), later.s(2, 2), hopeless_later.s()], allow_failures=True)
    flow = scenario.workflows["allowing failures"] = chord(members, shop.summarize.s()).delay()
    until(lambda: [step.state for step in flow.steps()[:2]] == ["success", "failure"])
    scenario.start("own id", (add.s(1, 1) | later.s(1)).using(id="report-17"), done=1)
    # A workflow's steps are stored 64 to an entry.
    scenario.start("long", chain(add.s(0, 1), *[add.s(1)] * 61, later.s(1), *[add.s(1)] * 7), done=62)
    text = shop.echo["text"]
    scenario.start("large", text.using(queue="extra").s(LARGE) | text.using(queue=WAITING).s(), done=1)


def saved_schedules(scenario, shop):
    app, add = shop.app, shop.add.using(queue="extra")
    app.save_schedule("saved often", add.s(20, 22), every=2)
    app.save_schedule("saved flow", add.s(1, 2) | add.s(4), every=2, overlap=False)
    app.save_schedule(
        "saved paused", shop.echo["model"].using(queue="extra").s(ORDER), cron="0 9 * * mon", tz="Asia/Tokyo"
    )
    app.pause_schedule("saved paused")
    until(lambda: all(app.schedule_info(name).last_state == "success" for name in ("saved often", "saved flow")))


def durable_jobs(scenario, shop):
    kinds = {"sleep": "sleep", "backoff": "backoff", "signal": "signal", "signal with timeout": "signal"}
    kinds |= {"early signal": "sleep", "child": "child", "child workflow": "child", "short sleep": "sleep"}
    scenario.add("durable finished child", shop.fulfil.delay("finished child"), "success")
    running = scenario.add("durable running", shop.fulfil.delay("running"))
    until(lambda: any(entry.kind == "enqueue" for entry in running.history()))
    for wait, kind in kinds.items():
        job = scenario.add(f"durable {wait}", shop.fulfil.delay(wait))
        until(lambda: (found := job.info().waiting_for) and found.kind == kind and found.name != "never")  # noqa: B023
    scenario.jobs["durable early signal"].signal(DECISION, ORDER, id="webhook-1")
    until(lambda: len(shop.app.find_jobs(task="shop.notify", state="success")) == len(kinds) + 2)


def jobs_from_a_transaction(scenario, shop):
    later = shop.add.using(queue=WAITING)
    with psycopg.connect(scenario.url) as connection:
        flow = (later.s(1, 1) | later.s(1)).using(connection=connection)
        scenario.workflows["from a transaction"] = flow.delay()
        [id] = connection.execute(
            """SELECT bullwork.enqueue('shop.add', '{"x": 1, "y": 2}', queue => %s, namespace => %s, priority => 1)""",
            [WAITING, shop.app.namespace],
        ).fetchone()
    scenario.add("from SQL", shop.app.job(id, WAITING))
