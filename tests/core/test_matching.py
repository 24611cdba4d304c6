"""What `find_jobs` takes for a match. tests/conformance/test_search.py has the walk through each store."""

from decimal import Decimal
from uuid import UUID

import pytest
from msgspec.structs import replace

from bullwork import InvalidOption, chain
from bullwork.model.message import Message

TOKEN = UUID("0b7e1041-aa10-41aa-8000-a1041b000000")
JOBS = {
    "a": ("shop.charge", {"order_id": 1041, "amount": 10.5, "email": "Ada@Example.com"}),
    "b": ("shop.ship", {"order": {"id": "1041", "lines": [{"sku": "X-1"}, {"sku": "Ü 2"}]}, "gift": True}),
    "c": ("shop.charge_later", {"order_id": 10410, "amount": 7.0, "url": "https://a.test/?page=3"}),
    "d": ("mail", {"order_id": 7, "ref": "INV1041", "tags": [], "none": None}),
    "e": ("mail", {"key": "a1041b"}),
    "order-77": ("mail", {"key": TOKEN}),
}


@pytest.fixture
def app(make_app):
    app = make_app("memory://")
    for id, (task, data) in JOBS.items():
        app.send(task, {key: str(value) if value is TOKEN else value for key, value in data.items()}, id=id)
    return app


@pytest.mark.parametrize(
    ("search", "ids"),
    [
        ({"data": {"order_id": 1041}}, "a"),
        ({"data": {"Order_ID": " 1041 "}}, "a"),
        ({"data": {"id": 1041}}, "b"),
        ({"data": {"order.id": 1041}}, "b"),
        ({"data": {"order": {"lines": [{"sku": "ü 2"}]}}}, "b"),
        ({"data": {"order_id": 1041, "amount": 7}}, ""),
        ({"data": {"amount": Decimal("10.50")}}, "a"),
        ({"data": {"amount": 7}}, "c"),
        ({"data": {"gift": True}}, "b"),
        ({"data": {"tags": [], "none": None}}, "d"),
        ({"data": {"key": TOKEN}}, "order-77"),
        ({"data": 1041}, "a b"),
        ({"data": "ada@example.com"}, "a"),
        ({"data": {}}, "a b c d e order-77"),
        ({"text": "order 1041", "task": "SHOP"}, "a b"),
        ({"text": "\ufeff Order:  #1041,\r\n", "task": "shop"}, "a b"),
        ({"text": "1041"}, "a b d order-77"),
        ({"text": "(order 1041)?", "task": "shop"}, "a b"),
        ({"text": "104"}, ""),
        ({"text": "order_id=1041"}, "a"),
        ({"text": "order_id = 7"}, "d"),
        ({"text": 'sku="ü 2"'}, "b"),
        ({"text": "page=3"}, "c"),
        ({"text": "charge ada@"}, "a"),
        ({"text": "77"}, "order-77"),
        ({"text": '"charge later"'}, ""),
        ({"text": ".* ("}, ""),
        ({"task": "charge"}, "a c"),
        ({"task": ["shop.charge", "mail"], "text": "order_id"}, "a d"),
    ],
    ids=str,
)
def test_what_matches(app, search, ids):
    assert sorted(job.id for job in app.find_jobs(**search)) == ids.split()


async def test_a_task_means_itself_and_a_workflow_its_steps(app):
    @app.task(name="shop")
    async def shop(*_: int) -> int:
        return 1

    named, other = await chain(shop.s(), shop.s()).using(id="night").adelay(), await chain(shop.s(), shop.s()).adelay()
    await app.worker(burst=True, queues=["default"]).run()
    assert {job.task for job in await app.afind_jobs(task=shop)} == {"shop"}
    steps = await app.afind_jobs(workflow=other.id)
    assert [job.follow_up for job in steps] == [other.id] * 2
    assert await app.afind_jobs(other.id) == steps
    of_named = await app.afind_jobs(workflow=named.id)
    assert of_named == await app.afind_jobs(workflow="night")
    assert len({job.id for job in [*steps, *of_named]}) == 4
    assert await app.afind_jobs(workflow="absent") == []


async def test_json_that_another_client_escaped(app):
    await app.backend.broker.enqueue([Message("f", "t", "default", rb'{"to":"caf\u00e912\n34"}', 1.0)])
    assert [job.id for job in await app.afind_jobs("café12 34")] == ["f"]


def test_a_guess_at_a_secret_argument_has_no_job_read(app):
    app.send("t", {"key": 'say "sesame" \\', "deep": [{"key": 9876}], "to": "bob"}, id="f")
    read = []

    def search(text):
        page = app.find_jobs(text, task=["t"], is_secret="key".__eq__, redact=lambda job: read.append(job) or job)
        return [job.id for job in page]

    assert search("sesame") == search("9876") == read == []
    assert search("key bob") == ["f"]


def test_a_page_does_not_show_whether_a_redacted_value_matched(app):
    def redact(job):
        return replace(job, data={"amount": 10.5})

    def search(text):
        page = app.find_jobs(text, state="pending", limit=1, scan_limit=3, redact=redact)
        return [job.id for job in page], page.cursor, page.scanned

    assert search("ada") == search("bob")
    assert search("10.5")[0] == ["a"]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"state": "faild"}, "Did you mean 'failure'"),
        ({"text": 1041}, "text must be a string"),
        ({"error": "x" * 1001}, "the limit is 1,000"),
        ({"data": {"x": object()}}, "data cannot be searched for"),
        ({"limit": 0}, "limit must be"),
        ({"tsak": "x"}, "Did you mean 'task'"),
    ],
)
def test_mistakes(app, search, message):
    with pytest.raises(InvalidOption, match=message):
        app.find_jobs(**search)


def test_a_task_stands_for_its_old_names_too(app):
    @app.task(name="shop.pay", aliases=["shop.charge"])
    async def pay(order_id: int) -> None: ...

    renamed = pay.delay(1)
    assert {job.id for job in app.find_jobs(task=pay)} == {"a", renamed.id}
    assert [job.id for job in app.find_jobs(task=["shop.pay"])] == [renamed.id]
