"""Waiting for results in a test that freezes time."""

import pytest
from freezegun import freeze_time

from bullwork import JobTimeout, chain
from bullwork.testing import Sandbox


@pytest.mark.timeout(30)
def test_get_returns_a_result_or_times_out(make_app):
    app = make_app("memory://")
    one = app.task("one")(lambda: 1)
    with freeze_time("2020-01-01"), Sandbox(app) as sandbox:
        handles = [one.delay(), chain(one.si(), one.si()).delay()]
        for handle in handles:
            with pytest.raises(JobTimeout):
                handle.get(timeout=0.05)
        sandbox.drain()
        assert [handle.get(timeout=1) for handle in handles] == [1, 1]


@pytest.mark.timeout(30)
async def test_aget_returns_a_finished_result(make_app):
    app = make_app("memory://")
    one = app.task("one")(lambda: 1)
    with freeze_time("2020-01-01"), Sandbox(app) as sandbox:
        job = await one.adelay()
        await sandbox.adrain()
        assert await job.aget(timeout=1) == 1
