"""What PostgreSQL's own types would change or refuse."""

import asyncio
import os

import pytest

from bullwork import BrokerRefused, JobFailed, current
from tests.postgres.tour import PATIENCE, tour
from tests.support.postgres import database_of


async def test_json_that_jsonb_would_rewrite_is_stored_as_sent(bench):
    data = b'{"z": 1e2, "a":-0.0, "a": "\\u0000 \\ud800", "big": 1e400000}'
    await bench.add("job", data=data)
    taker = await bench.taker()
    [message] = await taker.claim(1)
    assert await taker.succeed(message, value=data) == []
    record = await bench.record("job")
    assert message.data == record.message.data == record.value == data


async def test_a_nul_from_a_handler_is_kept_and_the_jobs_beside_it_settle(app, start_worker):
    @app.task
    async def speak(text: str, fails: bool) -> str:
        current().progress(text)
        current().log(text)
        if fails:
            raise ValueError(text)
        return text

    calls = [(text, fails) for text in ("plain", "a\0b", "\\u0000") for fails in (False, True)]
    jobs = await speak.adelay_many(calls)
    await start_worker(app, concurrency=10)
    for job, (text, fails) in zip(jobs, calls, strict=True):
        if fails:
            with pytest.raises(JobFailed) as failed:
                await job.aget(PATIENCE)
            assert failed.value.message == text
        else:
            assert await job.aget(PATIENCE) == text
        assert await job.alogs() == [text]
    assert len(await app.adead_letters()) == 3


@pytest.mark.parametrize("key", ["a\0b", os.urandom(3000).hex()], ids=["nul", "longer than an index entry"])
async def test_keys_that_users_choose(app, start_worker, key):
    """It comes from the job's data, so bullwork cannot refuse it when the task is declared."""

    @app.task(max_concurrency=1, rate_limit="1000/s", limit_key="customer")
    async def serve(customer: str) -> int:
        await asyncio.sleep(0.02)
        return len(customer)

    await start_worker(app, concurrency=4)
    for job in await serve.adelay_many([(key,)] * 3):
        assert await job.aget(PATIENCE) == len(key)


async def test_a_broadcast_over_the_8000_bytes_of_a_notification(app):
    payloads = [b"x" * 7999, b"x" * 8000, bytes(range(256)) * 1000, b"\0", b"last"]
    async with app.backend.bus.subscribe("news") as inbox, asyncio.timeout(PATIENCE):
        for payload in payloads:
            await app.backend.bus.publish("news", payload)
        assert [await inbox.get() for _ in payloads] == payloads


async def test_large_values_over_tls(own_server, make_app, start_worker):
    """TLS reads ahead, so a reply can be complete in its buffer while the socket has nothing more to say."""
    authority = own_server.serve_tls()
    own_server.restart()
    app = make_app(f"{own_server.url}?sslmode=verify-full&sslrootcert={authority}")

    @app.task("echo")
    async def echo(text: str) -> str:
        return text

    await start_worker(app, concurrency=4)
    for size in (1, 8000, 8192, 16_300, 16_384, 100_000, 3_000_000):
        assert await (await echo.adelay("x" * size)).aget(PATIENCE) == "x" * size
        assert await asyncio.to_thread(lambda text: echo.delay(text).get(PATIENCE), "y" * size) == "y" * size


async def test_a_database_that_takes_any_bytes_as_text(postgres_server, make_app, start_worker):
    await tour(make_app(postgres_server.new_database("TEMPLATE template0 ENCODING 'SQL_ASCII'")), start_worker)


def test_a_database_that_cannot_hold_every_character_is_refused(postgres_server, make_app):
    """One such character in a key would otherwise keep a worker from settling its whole batch."""
    with pytest.raises(BrokerRefused, match=r"LATIN1.*UTF8"):
        make_app(postgres_server.new_database("TEMPLATE template0 ENCODING 'LATIN1'")).send("t", {})


async def test_a_database_with_unusual_defaults(postgres_server, postgres_url, make_app, start_worker):
    defaults = {
        "default_transaction_isolation": "serializable",
        "timezone": "Pacific/Chatham",
        "datestyle": "German",
        "intervalstyle": "iso_8601",
        "bytea_output": "escape",
        "extra_float_digits": "-10",
        "client_encoding": "LATIN1",
        "transform_null_equals": "on",
    }
    for name, value in defaults.items():
        postgres_server.sql(f"ALTER DATABASE {database_of(postgres_url)} SET {name} = '{value}'")
    await tour(make_app(postgres_url), start_worker)
