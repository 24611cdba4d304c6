"""Where keys come from, and what is refused."""

import dataclasses
import enum
import uuid

import pytest

from bullwork import DurableError, Failure, InvalidArguments, InvalidOption, Reject, Unsupported, current, group
from bullwork.testing import Sandbox
from tests.support.processes import run_cli


class Plan(enum.Enum):
    FREE = "free"


@dataclasses.dataclass
class Hook:
    tenant: str | None
    body: dict[str, object]


@pytest.fixture
def app(make_app):
    return make_app("memory://")


def keys(job):
    return job.info().fair_key, job.info().order_key


def test_a_task_finds_its_keys_by_path_and_a_call_gives_them(app):
    @app.task(fair_key="hook.tenant", order_key=" hook.body.account-id ", max_concurrency=1, limit_key="hook.body.to")
    def send(hook: Hook) -> None: ...

    assert keys(send.delay(Hook("acme", {"account-id": 17, "to": 1}))) == ("acme", "17")
    assert keys(send.delay(hook=Hook(None, {"account-id": None, "to": 1}))) == (None, None)
    assert keys(send.using(order_key=0).delay(Hook("", {"to": 1}))) == ("", "0")
    assert keys(app.send("elsewhere", fair_key=Plan.FREE, order_key=uuid.UUID(int=1))) == (
        "free",
        str(uuid.UUID(int=1)),
    )
    for body, missing in (({"to": 1}, "account-id"), ({"account-id": 1}, "to")):
        with pytest.raises(InvalidArguments, match=f"'hook.body.{missing}'.*dict has no '{missing}'"):
            send.delay(Hook("acme", body))


def test_any_text_is_a_key_of_its_own(make_app, url):
    app, texts = make_app(url), ["", "a\0b", "a\0c", "\ud800", "é" * 5000, "é" * 5001, '"line":["t","k"]}']
    for text in texts * 2:
        app.send("work", fair_key=text, order_key=text)
    assert [each.waiting for each in app.queue().keys(limit=100)] == [2] * 2 * len(texts)
    assert app.queue().counts()["pending"] == len(texts)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"order_key": "acount"}, "not a parameter.*'account'"),
        ({"fair_key": "acount.id"}, "does not start with a parameter"),
        ({"fair_key": lambda account: account}, "names a parameter or a path"),
        ({"order_key": "account..id"}, "names a parameter or a path"),
        ({"limit_group": "stripe"}, "needs a limit"),
        ({"limit_group": "bank", "rate_limit": "2/s"}, "differ in rate_limit"),
        ({"limit_group": "bank", "rate_limit": "1/s", "limit_key": "account"}, "a limit_key, or neither"),
    ],
)
def test_a_wrong_declaration_is_refused(app, options, problem):
    app.task(name="first", limit_group="bank", rate_limit="1/s")(lambda: None)
    with pytest.raises(InvalidOption, match=problem):
        app.task(name="second", **options)(lambda account: None)


def test_a_wrong_call_is_refused(app):
    with pytest.raises(InvalidOption, match="plain value"):
        app.send("work", order_key=object())
    with pytest.raises(InvalidOption, match="cannot use lifo"):
        app.send("work", fair_key="a", lifo=True)


@pytest.mark.parametrize(
    ("key", "store", "fix"),
    [("fair_key", "memory://", "Use PostgreSQL, Redis or SQLite"), ("order_key", None, "Give App a store")],
)
async def test_rabbitmq_refuses_the_keys_that_it_cannot_keep_with_the_fix(make_app, rabbit_server, key, store, fix):
    app = make_app(rabbit_server.url, results=store)
    task = app.task(name="work", **{key: "account"})(lambda account: None)
    for refused in (lambda: task.adelay(1), lambda: app.asend("other", **{key: 1}), lambda: app.worker().run()):
        with pytest.raises(Unsupported, match=f"{key} of .*{fix}"):
            await refused()


def test_steps_handlers_and_children_have_their_keys(app):
    ran = []

    @app.task(order_key="account")
    def step(previous: int, account: str) -> int:
        ran.append((previous, current().message.options.order_key))
        if previous == 2:
            raise Reject
        return 1 // (2 - previous)

    @app.task(fair_key="account")
    def handle(failure: Failure, account: str = "default") -> None:
        ran.append(current().message.options.fair_key)

    @app.task(durable=True, order_key="account")
    def parent(account: str, childs_account: str) -> int:
        return current().call(step.si(0, childs_account))

    with Sandbox(app) as sandbox:
        (step.s(1, "a") | group([step.s("b"), step.s(account="c")])).delay()
        sandbox.drain()
        step.si(2, "d").on_error(handle.s("e")).on_error(handle).delay()
        sandbox.drain()
        assert (ran[:4], sorted(ran[4:])) == ([(1, "a"), (1, "b"), (1, "c"), (2, "d")], ["default", "e"])
        apart, alike = parent.delay("x", "y"), parent.delay("z", "z")
        with pytest.raises(DurableError, match="each would wait for the other"):
            sandbox.drain()
        sandbox.drain()
        assert (apart.get(0), alike.info().state) == (0, "failure")

        keyed_by_result = app.task(name="by_result", fair_key="previous")(lambda previous: None)
        with pytest.raises(InvalidArguments, match=r"not known yet.*using\(fair_key=...\)"):
            (step.s(1, "a") | keyed_by_result.s()).delay()
        (step.s(1, "a") | keyed_by_result.s().using(fair_key="given")).delay()


def test_the_sandbox_skips_the_countdown_of_a_job_that_was_blocked(app):
    ran = []
    note = app.task(name="note")(lambda number: ran.append(number))
    with Sandbox(app) as sandbox:
        for number, countdown in enumerate([500, 550, 3600, None]):
            note.using(order_key="k", countdown=countdown).delay(number)
        sandbox.drain(advance=600)
        assert ran == [0, 1]
        sandbox.drain()
    assert ran == [0, 1, 2, 3]


def test_an_option_in_the_wrong_place_is_pointed_to_the_right_one(app):
    def sync(account: int): ...

    with pytest.raises(InvalidOption, match=r"task\.using\(dedupe_key="):
        app.task(dedupe_key="account")(sync)
    with pytest.raises(InvalidOption, match=r"@app\.task\(rate_limit="):
        app.task(sync).using(rate_limit="1/s")


def test_the_sandbox_shows_the_keys_of_a_job(app):
    @app.task(fair_key="tenant", order_key="account")
    def sync(tenant: str, account: int): ...

    with Sandbox(app) as sandbox:
        sync.delay("acme", 17)
        sync.using(order_key=None).delay("acme", 17)
        assert [(each.fair_key, each.order_key) for each in sandbox.enqueued()] == [("acme", "17")] * 2


def test_show_says_why_a_blocked_job_waits(make_app, tmp_path):
    app = make_app(url := f"sqlite:///{tmp_path}/jobs.db")
    _, blocked = (app.send("sync", {}, order_key=17) for _ in range(2))
    shown = run_cli("show", "--url", url, "--namespace", app.namespace, blocked.id).stdout
    assert "Waiting for   an earlier job of its order key" in shown
