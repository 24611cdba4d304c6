"""How long a job waited goes by the store's clock, whatever this machine's says."""

import time

from bullwork.brokers.contracts import StoreClock
from bullwork.stats.recorder import read_snapshot, snapshot


async def test_a_clock_that_is_an_hour_ahead_of_the_stores_adds_nothing_to_a_wait(make_app):
    async def read():
        return time.time() - 3600

    app = make_app("memory://")
    app.backend.broker.clock = StoreClock(read)
    await app.backend.broker.clock.now()
    job = await app.task(name="t")(lambda: None).adelay()
    worker = app.worker(burst=True)
    await worker.run()
    assert (await job.ainfo()).enqueued_at.timestamp() < time.time() - 3000
    [tally] = read_snapshot(snapshot(worker)).values()
    assert tally.wait.total < 60
