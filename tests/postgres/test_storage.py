"""Tables and indexes level off, with nothing but autovacuum to clear them."""

import pytest

from bullwork.support.bridge import on_io_loop
from tests.conformance.conftest import Bench
from tests.support.postgres import run_sql
from tests.support.servers import PostgresServer
from tests.support.waiting import auntil

JOBS = 2000
SIZE = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
# Sessions report late, so the deletions show whether the count of dead rows is up to date.
# Autovacuum comes back for 50 dead rows and a fifth of the table.
CLEARED = """
    SELECT bool_and(n_tup_del >= %s AND n_dead_tup < 500) FROM pg_stat_user_tables
    WHERE relname IN ('jobs', 'active', 'ended')"""


@pytest.mark.timeout(400)
async def test_storage_levels_off_under_steady_load(make_app):
    """Autovacuum has its shipped thresholds, and looks every second in place of every minute."""
    with PostgresServer(autovacuum_naptime=1) as server:
        app, sizes = make_app(server.url, result_ttl=0.001), []
        bench = Bench(app.backend)

        async def all_have_expired():
            await on_io_loop(bench.jobs.sweep("q", 0.001))
            return not await bench.counts()

        await bench.counts()
        empty = run_sql(server.url, SIZE)[0][0]
        for round in range(1, 9):
            await bench.add(*(f"job{round * JOBS + number:09}" for number in range(JOBS)), data=b"1" * 200)
            taker = await bench.taker(lease=600)
            for _ in range(JOBS // 100):
                await taker.succeed(*await taker.claim(100))
            await taker.consumer.close()
            await auntil(all_have_expired)
            sizes.append(run_sql(server.url, SIZE)[0][0] - empty)
            await app.aclose()
            await auntil(lambda: server.sql(CLEARED, [round * JOBS]) == [(True,)], 120, interval=0.2)  # noqa: B023
    # An index takes a few rounds before it reuses its pages. If nothing were reused, each round would add the first's.
    assert sizes[-1] - sizes[-5] < sizes[0] / 2, sizes
