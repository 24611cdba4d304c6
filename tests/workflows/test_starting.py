"""A workflow whose first steps fit one call is started by that call alone."""

from contextlib import nullcontext
from unittest import mock

import pytest

from bullwork import InvalidArguments, chain, chord, group
from bullwork.workflow import result_types
from tests.support.servers import RedisServer

with_effects = pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis"], indirect=True)


@with_effects
async def test_a_start_makes_no_other_call_and_needs_no_timer(app, t):
    ledger, broker = app.backend.ledger, app.backend.broker
    mixed = [t.add.s(1, 1), t.echo.s(3).using(queue="other", priority=2), t.add.s(2, 2).using(order_key="k")]
    with (
        mock.patch.object(ledger, "read", side_effect=AssertionError),
        mock.patch.object(ledger, "write", side_effect=AssertionError),
        mock.patch.object(broker, "enqueue", side_effect=AssertionError),
    ):
        started = [await flow.adelay() for flow in (chain(t.add.s(1, 1), t.add.s(1)), chord(mixed, t.total.s()))]
    assert {info.id for info in await app.aworkflows()} == {each.id for each in started}
    await app.worker(burst=True, queues=["default", "other"]).run()
    assert [await each.aget(0) for each in started] == [3, 9]
    assert await app.aworkflows() == []


@with_effects
@pytest.mark.parametrize("name", [None, "nightly"])
async def test_a_start_that_is_sent_again_after_it_has_run_runs_nothing_twice(app, t, monkeypatch, name):
    enqueue_with = app.backend.broker.enqueue_with

    async def with_a_lost_reply(*args):
        assert await enqueue_with(*args)
        await app.worker(burst=True).run()
        return await enqueue_with(*args)

    monkeypatch.setattr(app.backend.broker, "enqueue_with", with_a_lost_reply)
    workflow = await chain(t.add.s(1, 1), t.add.s(1)).using(id=name).adelay()
    await app.worker(burst=True).run()
    assert (await workflow.aget(0), t.runs, await app.aworkflows()) == (3, {"add": 2}, [])


@pytest.mark.parametrize("setup", ["memory"], indirect=True)
async def test_enqueue_wrappers_see_every_first_step(app, t):
    seen = []
    app.enqueue_wrappers.append(lambda messages: nullcontext(seen.extend(each.task for each in messages)))
    await group(t.add.s(1, 1), t.echo.s(1)).adelay()
    assert seen == ["add", "echo"]


async def test_a_start_lists_its_queue_again_on_a_redis_that_was_emptied(make_app, define):
    with RedisServer() as server:
        app = make_app(server.url)
        flow = chain(define(app).add.s(1, 1))
        await flow.adelay()
        server.command("FLUSHALL")
        await flow.adelay()
        assert await app.backend.broker.queues() == ["default"]


@pytest.mark.parametrize("setup", ["memory"], indirect=True)
async def test_types_are_checked_once_but_again_if_one_was_not_yet_defined(app, t, monkeypatch):
    @app.task
    def early() -> "DefinedLater": ...  # noqa: F821

    await chain(t.add.s(1, 1), t.echo.s()).adelay()
    with mock.patch.object(result_types, "_is_changed", side_effect=AssertionError):
        await chain(t.add.s(2, 2), t.echo.s()).adelay()
    await chain(early.s(), t.echo.s()).adelay()
    monkeypatch.setitem(globals(), "DefinedLater", set[int])
    with pytest.raises(InvalidArguments, match="not arrive equal"):
        await chain(early.s(), t.echo.s()).adelay()
