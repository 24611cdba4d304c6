"""A schedule that changes between the check of a request and its action."""

from unittest import mock

import pytest

from bullwork import BrokerUnavailable
from bullwork.admin.schedules import Schedules


@pytest.fixture
def app(make_app, tmp_path):
    return make_app(f"sqlite:///{tmp_path}/jobs.db")


@pytest.fixture
async def seen(app, tasks, api):
    await app.asave_schedule("sum", tasks.add.s(1, 1), cron="0 0 29 2 *")
    [schedule] = (await api.get("schedules"))["schedules"]
    return {"name": "sum", "version": schedule["version"]}


def after_the_check(monkeypatch, action):
    info = Schedules.info

    async def overtaken(self, name):
        monkeypatch.setattr(Schedules, "info", info)
        found = await info(self, name)
        await action()
        return found

    monkeypatch.setattr(Schedules, "info", overtaken)


async def test_two_requests_to_run_now_make_one_run(app, api, seen, monkeypatch):
    after_the_check(monkeypatch, lambda: api.post("schedule/run", **seen, last_id=None))
    await api.post("schedule/run", 409, **seen, last_id=None)
    assert (await app.queue().acounts())["pending"] == 1


async def test_a_request_to_run_now_is_refused_while_another_enqueues(app, api, seen, monkeypatch):
    enqueue = app.backend.broker.enqueue

    async def slow(messages):
        monkeypatch.setattr(app.backend.broker, "enqueue", enqueue)
        await api.post("schedule/run", 409, **seen, last_id=None)
        return await enqueue(messages)

    monkeypatch.setattr(app.backend.broker, "enqueue", slow)
    started = await api.post("schedule/run", **seen, last_id=None)
    assert [job.id for job in await app.queue().ajobs("pending")] == [started["id"]]


async def test_a_request_to_run_now_that_failed_can_be_made_again(app, api, seen):
    with mock.patch.object(app.backend.broker, "enqueue", side_effect=BrokerUnavailable("gone")):
        await api.post("schedule/run", 503, **seen, last_id=None)
    await api.post("schedule/run", **seen, last_id=None)


@pytest.mark.parametrize(("action", "more"), [("pause", {}), ("delete", {}), ("run", {"last_id": None})])
async def test_an_action_is_refused_after_an_edit(app, tasks, api, seen, monkeypatch, action, more):
    after_the_check(monkeypatch, lambda: app.asave_schedule("sum", tasks.add.s(2, 2), cron="0 0 29 2 *"))
    await api.post(f"schedule/{action}", 409, **seen, **more)
    info = await app.aschedule_info("sum")
    assert (info.paused, info.last_id) == (False, None)


@pytest.mark.parametrize(("action", "more"), [("pause", {}), ("delete", {}), ("run", {"last_id": None})])
async def test_an_action_whose_reply_is_lost_is_not_reported_as_a_conflict(app, api, seen, monkeypatch, action, more):
    write = app.backend.ledger.write

    async def sent_twice(writes):
        await write(writes)
        return await write(writes)

    monkeypatch.setattr(app.backend.ledger, "write", sent_twice)
    await api.post(f"schedule/{action}", **seen, **more)
