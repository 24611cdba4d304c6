"""A search shows no more of a job than its page does."""

import pytest

pytestmark = pytest.mark.parametrize("url", ["memory"], indirect=True)


async def test_no_reply_depends_on_whether_a_masked_value_matches(app, tasks, drain, api):
    await tasks.login.adelay_many([("ada", "correct*horse")] * 3)
    await tasks.fail.adelay("cannot reach postgres://ada:hunter22@db.test")
    await tasks.echo.adelay({"credentials": {"inner": "x"}})
    await drain()
    assert len(await app.afind_jobs("correct")) == 3
    nothing = await api.get("jobs", q="absent", limit=1)
    assert nothing["jobs"] == []
    for text in ("correct", "horse", "password=correct*horse", '"use correct"', "hunter2", "inner", "ada horse"):
        assert await api.get("jobs", q=text, limit=1) == nothing, text
    assert await api.get("jobs", q="*") == await api.get("jobs")
    for text, count in (("password ada", 3), ("PermissionError", 3), ("db.test", 1), ("credentials", 1)):
        assert len((await api.get("jobs", q=text))["jobs"]) == count, text


async def test_since_and_retried(tasks, drain, api):
    await tasks.fail.adelay("once")
    await drain()
    retried = await tasks.fail.using(retries=1).adelay("twice")
    await drain()
    for filters in ({"retried": "true"}, {"since": (await retried.ainfo()).enqueued_at.isoformat()}):
        assert [job["id"] for job in (await api.get("jobs", **filters))["jobs"]] == [retried.id]
