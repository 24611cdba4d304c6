"""What storage promises about revokes, order, planned stops, the size of a claim, and how long results last."""

import pytest

from bullwork import Backoff, JobRevoked, current
from bullwork.brokers.contracts import MAX_BATCH_BYTES, Feature
from bullwork.model.message import State
from bullwork.model.transitions import Delay, Finish, Requeue
from tests.conformance.conftest import Bench
from tests.support.jobs import reaches
from tests.support.waiting import auntil


@pytest.mark.parametrize(("state", "delay"), [(State.RETRY, 600), (State.SCHEDULED, 600), (State.PENDING, 0)])
async def test_a_job_with_a_stored_revoke_does_not_go_back_to_wait(bench, state, delay):
    await bench.add("revoked", "other")
    taker = await bench.taker()
    revoked, other = await taker.claim(2)
    assert await bench.jobs.revoke("q", "revoked") is State.STARTED
    outcomes = [Delay(revoked, state, delay) if delay else Requeue(revoked), Delay(other, State.RETRY, delay=600)]
    for _ in range(2):  # The second is a repeat after a lost reply.
        result = await taker.consumer.exchange(outcomes, 0)
        assert (list(result.revoked), list(result.refused)) == (outcomes[:1], [])
    assert (await bench.state("revoked"), await bench.state("other")) == ("started", "retry")
    assert await taker.settle(Finish(revoked, State.REVOKED)) == []
    assert await bench.state("revoked") == "revoked"


async def test_a_job_that_raises_after_an_unheard_revoke_is_revoked_at_once(app, start_worker):
    @app.task(retries=3, backoff=Backoff.fixed(600))
    async def doomed():
        # Straight to the store, as if the broadcast that goes with a revoke had been lost.
        await app.backend.jobs.revoke(current().queue, current().id)
        raise ValueError

    worker, retried = await start_worker(app, visibility_timeout=600), []
    worker.on_retry(lambda message, result: retried.append(message))
    with pytest.raises(JobRevoked):
        await (await doomed.adelay()).aget(30)
    assert await (await app.task(name="next")(lambda: 1).adelay()).aget(30) == 1
    assert (worker.counters["revoked"], worker.counters["retry"], retried) == (1, 0, [])


@pytest.mark.parametrize(("front", "order"), [(True, ["retried", "waiting"]), (False, ["waiting", "retried"])])
async def test_the_outcome_alone_says_where_a_retry_lines_up(bench, needs, front, order):
    needs(Feature.LIFO)
    await bench.add("waiting")
    await bench.add("retried", lifo=True)
    taker = await bench.taker()
    [message] = await taker.claim(1)
    await taker.settle(Requeue(message, State.RETRY, front=front))
    assert await taker.ids(2) == order


async def test_a_lifo_job_is_retried_ahead_of_the_waiting_jobs(app, needs, start_worker):
    needs(Feature.LIFO)
    runs = []

    @app.task(retries=1, backoff=Backoff.none())
    async def run(name: str):
        runs.append(name)
        assert name == "plain" or current().retries

    plain = await run.adelay("plain")
    await run.using(lifo=True).adelay("lifo")
    await start_worker(app)
    await plain.aget(30)
    assert runs == ["lifo", "lifo", "plain"]


@pytest.mark.parametrize(("planned", "redeliveries"), [(True, 0), (False, 1)])
async def test_only_an_unplanned_end_of_a_holder_costs_a_redelivery(bench, planned, redeliveries):
    await bench.add("job")
    stopped = await bench.taker()
    [held] = await stopped.claim(1)
    await bench.broker.reset_leases(["q"], stopped.holder, 0, planned=planned)
    assert await stopped.succeed(held) == ["job"]
    await stopped.consumer.close()
    again = await (await bench.taker()).take_over()
    assert (again.id, again.redeliveries) == ("job", redeliveries)


async def test_a_claim_is_bounded_by_bytes(bench):
    data = b'"%s"' % (b"x" * (MAX_BATCH_BYTES // 2))
    for id in "abcde":
        await bench.add(id, data=data)
    taker, claimed = await bench.taker(), []

    async def has_all():
        result = await taker.consumer.exchange([], 50)
        claimed.extend(message.id for message in result.deliveries)
        assert len(result.deliveries) <= 2
        assert result.more or len(result.deliveries) < 2 or len(claimed) == 5
        return len(claimed) == 5

    await auntil(has_all)
    assert claimed == list("abcde")


@pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis", "cluster", "rabbitmq", "split"], indirect=True)
@pytest.mark.parametrize("ending", ["success", "failure", "revoke"])
async def test_a_job_is_kept_for_as_long_as_whoever_ended_it_promised(make_app, setup, ending):
    long, short = (Bench(make_app(**setup, result_ttl=ttl).backend) for ttl in (86_400, 0.05))

    async def end(bench, id):
        await bench.add(id)
        if ending == "revoke":
            await bench.jobs.revoke("q", id)
            return
        taker = await bench.taker()
        [message] = await taker.claim(1)
        await (taker.succeed(message) if ending == "success" else taker.fail(message, dead_letter=None))
        await taker.consumer.close()

    async def is_swept(id, by, ttl):
        await by.jobs.sweep("q", ttl)
        return await by.record(id) is None

    await end(long, "kept")
    await end(short, "brief")
    await auntil(lambda: is_swept("brief", short, 0.05), interval=0.1)
    await end(short, "also brief")
    await auntil(lambda: is_swept("also brief", long, 86_400), interval=0.1)
    kept = await short.record("kept")
    assert kept is not None
    assert kept.value == (b"1" if ending == "success" else None)


@pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis", "rabbitmq"], indirect=True)
async def test_a_worker_with_a_short_result_ttl_leaves_the_results_of_another(make_app, setup, start_worker):
    long, short = (make_app(**setup, result_ttl=ttl) for ttl in (86_400, 0.2))
    for app in (long, short):
        app.task(name="one")(lambda: 1)
    worker = await start_worker(long)
    await reaches(kept := await long.asend("one"), "success")
    await worker.stop()
    await start_worker(short)
    brief = await short.asend("one")

    async def is_gone():
        return await short.backend.jobs.get("default", [brief.id]) == [None]

    await auntil(is_gone)
    assert await kept.aget(0) == 1


async def test_jobs_expire_on_a_queue_that_no_worker_serves(make_app, setup, start_worker):
    app = make_app(**setup, result_ttl=0.2)
    app.task(name="one")(lambda: 1)
    worker = await start_worker(app, queues="retired")
    await reaches(done := await app.asend("one", queue="retired"), "success")
    await worker.stop()
    revoked = await app.asend("one", queue="retired")
    await revoked.arevoke()
    await start_worker(app)

    async def are_gone():
        return await app.backend.jobs.get("retired", [done.id, revoked.id]) == [None, None]

    await auntil(are_gone)
