import pytest


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'jobs.db'}"
    return request.getfixturevalue(f"{request.param}_server").url


async def all_succeed(jobs):
    for job in reversed(jobs):
        await job.aget(60)
