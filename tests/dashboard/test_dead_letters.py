"""Dead letters in groups, and actions on exactly those that were counted."""

import pytest

from bullwork import InvalidOption, chain
from bullwork.admin import dead_letters as selection
from bullwork.admin.dead_groups import raised_at
from bullwork.admin.message_ranges import MessageRanges
from bullwork.dashboard import dead_letters
from tests.dashboard.support import declare_tasks


@pytest.fixture
def app(make_app, tmp_path):
    return make_app(f"sqlite:///{tmp_path}/jobs.db")


def ranges(*messages):
    summary = MessageRanges()
    for message in messages:
        summary.add(message)
    return [(each.text, each.count) for each in summary.commonest(8)]


def test_the_range_of_messages_hides_no_rare_value():
    orders = [f"returned 503 for order {number}" for number in range(95, 600)]
    assert ranges(*orders, "returned 402 for order 100", "timed out\nafter 5 s", "") == [
        ("returned {402, 503} for order {95…599}", 506),
        ("", 1),
        ("timed out", 1),
    ]
    assert ranges("no mailbox a@example.com.", "no mailbox b@example.com.") == [
        ("no mailbox {a@example.com, b@example.com}.", 2)
    ]


@pytest.mark.parametrize(
    ("traceback", "place"),
    [
        ('  File "/a/x.py", line 1, in f\n    g()\n  File "C:\\b\\y.py", line 22, in g\nE: no', "y.py:22 in g"),
        ("Error: no\n    at Queue.pay (/srv/pay.js:12:7)\n    at next (/srv/bull.js:1:1)", "pay.js:12 in Queue.pay"),
        ("Error: no\n    at /srv/pay.js:3:7", "pay.js:3"),
        ("", ""),
    ],
)  # fmt: skip
def test_where_an_error_was_raised(traceback, place):
    assert raised_at(traceback) == place


async def test_groups_follow_the_type_and_the_place_and_not_the_message(app, tasks, drain):
    @app.task(name="pay")
    async def pay(order: int, status: int) -> None:
        if status == 0:
            raise ValueError("no such order")
        raise ValueError(f"returned {status} for order {order}")

    await pay.adelay_many([(order, status) for order in range(100, 110) for status in (402, 503)] + [(1, 0)] * 2)
    await tasks.fail.adelay("no such order", "OSError")
    await drain()
    groups = await app.adead_letter_groups()
    assert [(each.task, each.error_type, each.count, each.messages[0].text) for each in groups] == [
        ("pay", "ValueError", 20, "returned {402, 503} for order {100…109}"),
        ("pay", "ValueError", 2, "no such order"),
        ("fail", "OSError", 1, "no such order"),
    ]
    assert groups[0].raised_at.startswith("test_dead_letters.py:")
    [narrowed] = await app.adead_letter_groups(error=" RETURNED  402 ")
    assert (narrowed.id, narrowed.count) == (groups[0].id, 10)
    with pytest.raises(InvalidOption, match="some text"):
        await app.adelete_dead_letters(error=" ")
    assert await app.adelete_dead_letters(groups[0], error="returned 402") == 10
    assert await app.areplay_dead_letters(groups[:2]) == 12
    assert [job.task for job in await app.adead_letters(error="oserror: no such")] == ["fail"]


async def test_a_long_count_reports_its_progress_and_covers_everything(app, tasks, drain, api, monkeypatch):
    monkeypatch.setattr(selection, "_PAGE", 3)
    monkeypatch.setattr(dead_letters, "_BETWEEN_REPORTS", 0)
    await tasks.fail.adelay_many([("no",)] * 8)
    await drain()
    listing = await api.get("dead")
    assert listing["progress"] == [3, 6, 8]
    assert [group["count"] for group in listing["groups"]] == [listing["count"]] == [8]
    assert await api.post("dead/delete", seen=listing["seen"]) == {"count": 8}


async def test_an_action_takes_only_the_failures_that_were_counted(make_app, setup, api_of):
    app = make_app(**setup)
    tasks, api = declare_tasks(app), api_of(app)

    async def fail(count):
        await tasks.fail.adelay_many([("no",)] * count)
        await app.worker(burst=True).run()

    async def counted():
        return (await api.get("dead"))["seen"]

    await fail(3)
    stale, snapshots = await counted(), await app.adead_letters()
    assert await app.areplay_dead_letters(snapshots[0]) == 1
    await fail(0)
    for verb in ("delete", "replay"):
        assert "1 of these 3" in (await api.post(f"dead/{verb}", 409, seen=stale))["message"]
    assert await app.adelete_dead_letters(snapshots[0]) == 0

    seen = await counted()
    await fail(2)
    assert await api.post("dead/delete", seen=seen) == {"count": 3}
    left = {job.id for job in await app.adead_letters()}
    assert len(left) == 2
    assert left.isdisjoint(job.id for job in snapshots)


async def test_a_job_that_changes_after_the_check_is_left_alone_and_reported(app, tasks, drain, api, monkeypatch):
    first, _ = await tasks.fail.adelay_many([("no",)] * 2)
    await drain()
    delete = app.adelete_dead_letters

    async def overtaken(*args, **options):
        await app.areplay_dead_letters(first.id)
        await drain()
        return await delete(*args, **options)

    monkeypatch.setattr(app, "adelete_dead_letters", overtaken)
    seen = [dead_letters._token(group.id, group.members) for group in await app.adead_letter_groups()]
    assert (await api.post("dead/delete", 409, seen=seen))["count"] == 1
    assert [job.id for job in await app.adead_letters()] == [first.id]


async def test_narrowing_reveals_no_secret_and_steps_are_counted(app, tasks, drain, api):
    await tasks.login.adelay("ada", "correct-horse")
    await chain(tasks.login.s("ada", "correct-horse"), tasks.add.si(1, 2)).adelay()
    await drain()
    assert (await api.get("dead", error="correct-h"))["count"] == 0
    listing = await api.get("dead", error="ada cannot use ********")
    assert listing["groups"][0]["messages"] == [{"text": "ada cannot use ********", "count": 2}]
    assert listing["workflow_steps"] == 1
    await api.post("dead/delete", 409, error="correct-h", seen=listing["seen"])
