"""What the turns of fair keys within a line leave in a store, and what they do about locked jobs."""

import psycopg
import pytest

from bullwork.brokers.contracts import Wake
from bullwork.model.message import Message, Options
from tests.conformance.conftest import Bench
from tests.conformance.test_keys import LINE, hold, join, let_out, ready, turns
from tests.properties.leftovers import everything_stored


@pytest.fixture
def own_url(url, request):
    return request.getfixturevalue("postgres_url") if url.startswith("postgres") else url


async def test_a_line_keeps_nothing_of_its_keys(make_app, own_url, namespace):
    bench = Bench(make_app(own_url).backend)
    taker = await bench.taker()
    await hold(bench, taker, "plain")
    for id in ("let out", "run early", "purged"):
        await join(bench, taker, id, fair_key=f"one-off {id}", discard=True)
    await taker.succeed(*await let_out(bench, taker, 2))
    await bench.jobs.run_now("q", ["run early"])
    await taker.succeed(*await taker.claim(1))
    assert any("one-off" in line for line in everything_stored(own_url, namespace))
    await bench.broker.purge("q")
    await bench.broker.reopen_lines("q", LINE.group, "")
    assert not await ready(taker)
    await taker.consumer.close()
    assert [line for line in everything_stored(own_url, namespace) if "one-off" in line or "line" in line] == []


async def test_a_locked_job_holds_up_no_other_and_its_key_stays_in_the_line(make_app, postgres_url):
    bench = Bench(make_app(postgres_url).backend)
    taker = await bench.taker()
    await hold(bench, taker, "a-locked", "a2", fair_key="a")
    await join(bench, taker, "b1", "b2", "b3", "b4", "b5", fair_key="b")
    with psycopg.connect(postgres_url) as other:
        other.execute("SELECT FROM bullwork.active WHERE key LIKE '%locked' FOR UPDATE")
        assert [await turns(bench, taker, 1) for _ in range(3)] == ["a2", "b1", "b2"]
    assert await turns(bench, taker, 3) == "a-locked b3 b4"
    await taker.consumer.close()


async def test_a_claim_that_meets_only_the_keys_of_purged_jobs_says_that_there_is_more(app):
    bench = Bench(app.backend)
    taker = await bench.taker()
    await hold(bench, taker, "first")
    for ids in (range(600), range(600, 1200)):
        await bench.broker.enqueue(
            [Message(f"j{n}", "t", "q", b"{}", 0, Options(fair_key=str(n), line=LINE)) for n in ids]
        )
    while (await taker.consumer.exchange([], 1)).more:
        pass
    await bench.broker.purge("q")
    await hold(bench, taker, "late", fair_key="late")
    await bench.broker.wake([Wake("q", LINE, 1, 3600)])
    while not (answer := await taker.consumer.exchange([], 1)).deliveries:
        assert answer.more
    await taker.consumer.close()
