"""What a worker says, as it starts, of settings that put jobs at risk."""

import pytest

from tests.support.redis_servers import RedisServer


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ((), []),
        (("--appendonly", "no"), ["`appendonly yes`"]),
        (("--appendonly", "no", "--rename-command", "INFO", ""), []),
        (("--maxmemory-policy", "volatile-lru"), ["leases of running jobs, limits and workflows"]),
    ],
)
@pytest.mark.parametrize("role", ["broker", "store"])
async def test_a_worker_warns_once_of_each_risk(app_at, start_worker, caplog, tmp_path, role, settings, expected):
    with RedisServer(*settings) as server:
        app = app_at(server.url) if role == "broker" else app_at(f"sqlite:///{tmp_path}/jobs.db", results=server.url)
        worker = await start_worker(app)
        await (await app.asend("work")).aget(20)
        await worker.stop()
    warnings = [
        record.getMessage()
        for record in caplog.records
        if record.levelname == "WARNING" and "Redis" in record.getMessage()
    ]
    assert len(warnings) == len(expected)
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))
