import asyncio
import math
import random

import pytest

from bullwork import Backoff, BrokerUnavailable, InvalidOption, Reject, stats
from bullwork.stats import recorder as worker_stats
from bullwork.stats import store
from bullwork.stats.store import Deposit
from bullwork.stats.tally import OTHER, UNKNOWN, Histogram, Tally
from tests.support.waiting import auntil


async def deposit(app, tallies):
    each = Deposit(tallies)
    while not await each.try_to_store(app.backend.ledger):
        pass


async def successes(app, window="hour", **options):
    return sum(point.success for point in (await stats.aseries(app, window, **options)).points)


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr(worker_stats, "STORE_INTERVAL", 0.02)


def test_merged_percentiles_are_within_a_quarter_of_the_true_ones():
    generator = random.Random(1)
    durations = [generator.lognormvariate(-2, 2) for _ in range(20_000)]
    merged = Histogram()
    for start in range(0, len(durations), 700):
        merged.add(Histogram.of(durations[start : start + 700]))
    durations.sort()
    assert (merged.count, merged.most) == (20_000, durations[-1])
    assert merged.mean == pytest.approx(sum(durations) / 20_000)
    for share in (0.01, 0.5, 0.95, 0.99):
        assert merged.quantile(share) == pytest.approx(durations[math.ceil(share * 20_000) - 1], rel=0.25)


def test_extreme_durations():
    assert Histogram.of([0.3] * 5).quantile(0.5) == 0.3
    assert Histogram.of([-4.0]).total == 0
    assert Histogram.of([1e9]).quantile(0.99) == 1e9
    assert Histogram.of([]).quantile(0.5) is None


async def test_a_worker_stores_what_it_did(app):
    @app.task(name="nap", aliases=["doze"])
    async def nap() -> None:
        await asyncio.sleep(0.03)

    @app.task(name="boom", queue="other", retries=1, backoff=Backoff.none())
    def boom() -> None:
        raise ValueError

    @app.task(name="refuse")
    def refuse() -> None:
        raise Reject

    nap.delay_many([(), ()])
    app.send("doze")
    boom.delay()
    refuse.delay()
    await app.worker(queues="default,other", burst=True).run()

    for window, step, length in (("hour", 60, 61), ("day", 900, 97)):
        series = stats.series(app, window)
        assert [point.start for point in series.points] == [series.points[0].start + step * n for n in range(length)]
        counts = [sum(getattr(p, name) for p in series.points) for name in ("success", "failure", "retry", "revoked")]
        assert counts == [3, 1, 1, 1]
        assert sum(point.throughput * point.seconds for point in series.points) == pytest.approx(4)
        assert (await successes(app, window, queue="default"), await successes(app, window, queue="other")) == (3, 0)
        naps, booms, refusals = stats.tasks(app, window)
        assert (naps.task, naps.queues, naps.runs, naps.failure_rate) == ("nap", ["default"], 3, 0)
        assert 0.029 <= naps.run.p50 <= naps.run.p99 <= naps.run.max
        assert naps.wait.max >= 0.058
        assert (booms.task, booms.runs, booms.failure_rate, refusals.revoked) == ("boom", 2, 1, 1)
    assert [each.task for each in await stats.atasks(app, " Day ", queue="other")] == ["boom"]
    with pytest.raises(InvalidOption, match="'hour' or 'day'"):
        stats.series(app, "week")


async def test_a_delay_is_not_waiting_time(app, start_worker):
    @app.task
    def later() -> None: ...

    worker = await start_worker(app)
    job = later.using(countdown=0.2).delay()
    await job.aget(30)
    await worker.stop()
    info = job.info()
    [each] = stats.tasks(app)
    waited_in_all = (info.finished_at - info.enqueued_at).total_seconds()
    assert each.wait.max <= waited_in_all - 0.19


async def test_invented_task_names_share_one_row(make_app):
    app = make_app("memory://")
    for number in range(200):
        app.send(f"invented.{number}")
    await app.worker(burst=True, max_requeues=0, concurrency=50).run()
    assert [(each.task, each.failure) for each in stats.tasks(app)] == [(UNKNOWN, 200)]


async def test_no_write_for_each_job_and_none_while_idle(make_app, start_worker, often, monkeypatch):
    app = make_app("memory://")
    noop = app.task(name="noop")(lambda: None)
    writes, write = [], app.backend.ledger.write

    async def counted(batch):
        writes.extend(each for each in batch if each.group == store.GROUP)
        return await write(batch)

    monkeypatch.setattr(app.backend.ledger, "write", counted)
    noop.delay_many([()] * 1000)
    await start_worker(app, concurrency=250)

    async def all_counted():
        return await successes(app) == 1000

    await auntil(all_counted)
    busy = len(writes)
    await asyncio.sleep(0.15)
    assert len(writes) == busy < 20


@pytest.mark.parametrize("applied", [True, False])
async def test_a_lost_reply_counts_once(app, start_worker, often, monkeypatch, applied):
    monkeypatch.setattr("bullwork.worker.background.ERROR_PAUSE", 0.01)
    noop = app.task(name="noop")(lambda: None)
    lost, write = [], app.backend.ledger.write

    async def losing(batch):
        if batch[0].group != store.GROUP or lost:
            return await write(batch)
        lost.append(batch)
        if applied:
            await write(batch)
        await deposit(app, {("default", "elsewhere"): Tally(success=100)})
        await noop.adelay()
        raise BrokerUnavailable("no reply")

    monkeypatch.setattr(app.backend.ledger, "write", losing)
    noop.delay()
    worker = await start_worker(app)
    await auntil(lambda: worker.counters["success"] == 2)
    await worker.stop()
    assert await successes(app) == 102
    # The first try, arriving late, changes nothing.
    assert await write(lost[0]) == [None]


async def test_writers_at_once_lose_nothing(app):
    await asyncio.gather(*(deposit(app, {("default", "t"): Tally(success=1)}) for _ in range(12)))
    assert await successes(app) == 12


async def test_storage_levels_off_and_old_buckets_leave_the_window(make_app, monkeypatch):
    app = make_app("memory://")
    ledger, sizes = app.backend.ledger, []
    start = await ledger.now() - 1800 * 240

    for number in range(1800):

        async def then(moment=start + number * 240):
            return moment

        monkeypatch.setattr(ledger, "now", then)
        await deposit(app, {("default", "t"): Tally(success=1, run=Histogram.of([0.1]))})
        if number in (900, 1799):
            sizes.append(sum(map(len, (await ledger.items(store.GROUP)).values())))
    assert sizes[1] <= sizes[0] * 1.01 < 40_000
    assert 14 <= await successes(app, "hour") <= 16
    assert 359 <= await successes(app, "day") <= 364
    runs = stats.tasks(app, "day")[0].runs
    assert 359 <= runs <= 375 and stats.tasks(app, "day")[0].runs == runs
    assert (await store.read_totals(ledger))["default", "t"].success == 1800


async def test_rows_past_the_limit_are_summed_up(make_app):
    app = make_app("memory://")
    await deposit(app, {(f"q{number}", f"t{number}"): Tally(success=1) for number in range(700)})
    tasks = stats.tasks(app)
    assert (len(tasks), tasks[0].task, tasks[0].runs) == (store.MOST_ROWS + 1, OTHER, 200)
    assert await successes(app) == 700
