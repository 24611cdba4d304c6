import pytest

from bullwork.client.history import end_wait
from tests.support.waiting import auntil


@pytest.fixture
def app(make_app):
    """For rules that no store has a part in."""
    return make_app("memory://")


@pytest.fixture
def stored_app(make_app, setup):
    return make_app(**setup)


@pytest.fixture
def waits():
    """What the job waits for, once that is of this kind."""

    async def waits(job, kind):
        async def waiting_for():
            info = await job.ainfo()
            assert not info.state.is_final, info.error
            return info.waiting_for and info.waiting_for.kind == kind and info.waiting_for

        return await auntil(waiting_for, interval=0.005)

    return waits


@pytest.fixture
def skip(waits):
    """Ends the job's next wait of this kind, as if its time had passed."""

    async def skip(job, kind):
        await waits(job, kind)
        [record] = await job._app.backend.jobs.get(job.queue, [job.id])
        assert await end_wait(job._app, record)

    return skip
