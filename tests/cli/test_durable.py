"""`show` and `signal` on a durable job."""

import pytest

from bullwork import Backoff, Signal, current

count = Signal("count", int)


@pytest.fixture
def job(shop, drain):
    outages = [ConnectionError("down")]

    @shop.app.step(name="charge", retries=1, backoff=Backoff.none())
    def charge() -> str:
        if outages:
            raise outages.pop()
        return "paid\x1b[2J"

    @shop.app.task(name="shop.order", durable=True)
    def order() -> int:
        charge.using(key="card")()
        return current().call(shop.add.si(current().receive(count, timeout=86_400), 1))

    job = order.using(id="order-1").delay()
    drain()
    return job


def test_show_says_what_a_job_waits_for_and_what_it_has_done(cli, job, drain):
    shown = cli("show", "shop:app", "order-1").out
    assert "Waiting for   the signal count, until" in shown
    step, receive = (line.split(maxsplit=2)[2] for line in shown.partition("DETAIL\n")[2].splitlines())
    assert step.split()[:4] == ["step", "charge", "[card]", "success"]
    assert step.endswith('2 attempts; "paid\\u001b[2J"')
    assert receive.split()[:4] == ["receive", "count", "waiting", "until"]

    assert cli("signal", "shop:app", "order-1", "count", " 41 ", "--id", "once").out == "Sent count to order-1.\n"
    assert cli("signal", "shop:app", "order-1", "count", "7", "--id", "once", "--json").json["was_awaited"] is False
    drain()
    shown = cli("show", "shop:app", "order-1", "--json").json
    assert (shown["value"], shown["waiting_for"]) == (42, None)
    assert [(each["kind"], each["value"]) for each in shown["history"][1:]] == [
        ("receive", 41),
        ("signal", 41),
        ("child", 42),
    ]
    finished = cli("signal", "shop:app", "order-1", "count", "1")
    assert (finished.code, "has finished" in finished.err) == (1, True)


def test_signal_refuses_mistakes_and_stores_nothing(cli, shop, job):
    for arguments, code, text in [
        (("order-1", "count", "many"), 2, "must be JSON"),
        (("order-1", '{"count": 1}'), 2, "Put the signal's name before it"),
        (("order-1", "never-declared", "1"), 2, "has no signal 'never-declared'"),
        (("order-1", "count", '"many"'), 2, "Expected `int`"),
        (("order-1", "cuont", "1"), 2, "Did you mean 'count'"),
        ((shop.add.delay(1).id, "count", "1"), 2, "durable=True"),
        (("order-2", "count", "1"), 1, "no job"),
    ]:
        result = cli("signal", "shop:app", *arguments)
        assert (result.code, text in result.err) == (code, True), result.err
    assert len(job.history()) == 2
    assert "kept" in cli("signal", "shop:app", "order-1", "cuont", "--force").err


def test_a_wait_is_listed_as_such_until_its_job_is_revoked(cli, job):
    assert "on signal" in cli("jobs", "shop:app").out
    job.revoke()
    shown = cli("show", "shop:app", "order-1").out
    assert ("abandoned" in shown, "until" in shown, "Due" in shown) == (True, False, False)


def test_show_and_revoke_take_a_workflows_id(cli, shop):
    workflow = (shop.add.s(1, 2) | shop.add.s(3)).using(id="sums").delay()
    shown = cli("show", "shop:app", "sums").out
    assert "Done          0 of 2 steps" in shown
    assert all(step.id in shown for step in workflow.steps())
    assert cli("revoke", "shop:app", "sums").code == 0
    shown = cli("show", "shop:app", "sums", "--json").json
    assert (shown["state"], [step["state"] for step in shown["steps"]]) == ("revoked", ["revoked"] * 2)
