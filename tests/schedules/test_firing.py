"""Firing declared schedules."""

from unittest import mock

import pytest

from bullwork import BrokerUnavailable, chain
from bullwork.brokers.contracts import Feature
from bullwork.schedule import state
from bullwork.schedule.firing import Firing
from tests.schedules.fleet import START, in_memory


async def test_racing_workers_fire_each_tick_once(fleet):
    await fleet.look([1, 9, 10, 10, 11, 20, 45], *(fleet.worker(every=10) for _ in range(5)))
    assert fleet.fired == [10, 20, 30, 40]
    [info] = await fleet.app.aschedules()
    assert (info.name, info.task, info.every, info.active) == ("tidy", "tidy", 10, True)
    assert (info.last_run.timestamp(), info.next_run.timestamp()) == (START + 40, START + 50)
    assert (await fleet.app.job(info.last_id, info.queue).ainfo()).data == {"version": 1}


@pytest.mark.parametrize("setup", ["memory", "redis"], indirect=True)
@pytest.mark.parametrize("timing", [{"every": 60}, {"cron": "* * * * *"}], ids=["every", "cron"])
@pytest.mark.parametrize(
    ("policy", "caught_up"),
    [
        ({}, [300]),
        ({"missed": "skip"}, []),
        ({"missed": "all"}, [120, 180, 240, 300]),
        ({"missed": "all", "max_lateness": 100}, [240, 300]),
        ({"missed": "once", "max_lateness": 20}, []),
    ],
)
async def test_ticks_missed_while_all_workers_were_down(fleet, timing, policy, caught_up):
    await fleet.look([1, 60], fleet.worker(**timing, **policy))
    await fleet.look([330, 332, 360], fleet.worker(**timing, **policy), fleet.worker(**timing, **policy))
    assert fleet.fired == [60, *caught_up, 360]


@in_memory
async def test_a_long_outage_costs_little_and_all_is_bounded_by_default(fleet):
    year = 365 * 86_400
    await fleet.look(1, fleet.worker(cron="* * * * *"))
    await fleet.look([year + 5, year + 7], fleet.worker(cron="* * * * *"))
    assert fleet.fired == [year]
    await fleet.look([2 * year + 5] + [2 * year + 7] * 20, fleet.worker(cron="* * * * *", missed="all"))
    assert fleet.fired[1:] == list(range(2 * year - 86_340, 2 * year + 1, 60))


@in_memory
async def test_a_worker_that_was_cut_off_has_missed_its_ticks(fleet):
    await fleet.look([1, 3600, 3 * 3600 + 600, 4 * 3600], fleet.worker(every=3600, missed="skip"))
    assert fleet.fired == [3600, 4 * 3600]


@in_memory
async def test_a_starting_worker_does_not_skip_a_tick_that_another_is_about_to_fire(fleet):
    old = fleet.worker(every=10, missed="skip")
    await fleet.look([1, 9], old)
    await fleet.look(10.01, fleet.worker(every=10, missed="skip"))
    await fleet.look(10.02, old)
    assert fleet.fired == [10]


@pytest.mark.parametrize("workflow", [False, True], ids=["job", "workflow"])
@pytest.mark.parametrize("stored", [False, True], ids=["before", "after"])
async def test_a_tick_whose_worker_dies_around_the_enqueue_runs_once(fleet, stored, workflow):
    dead, other = (fleet.worker(workflow=workflow, every=10) for _ in range(2))
    await fleet.look(1, dead, other)
    broker = fleet.app.backend.broker
    call = "enqueue_with" if workflow and Feature.EFFECTS in fleet.app.backend.features else "enqueue"
    enqueue = getattr(broker, call)

    async def fatal(*args):
        if stored:
            await enqueue(*args)
        raise BrokerUnavailable("gone")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(BrokerUnavailable):
        patch.setattr(broker, call, fatal)
        await fleet.look(10, dead)
    await fleet.look([11, 14, 15], other)
    worker = other.app.worker(burst=True)
    ran = []
    worker.on_success(lambda message, result: ran.append(message.data))
    await worker.run()
    assert len(ran) == (2 if workflow else 1)
    assert (await fleet.app.aschedules())[0].last_run.timestamp() == START + 10


@pytest.mark.parametrize("setup", ["memory", "redis"], indirect=True)
@pytest.mark.parametrize("saved", [False, True], ids=["declared", "saved"])
@pytest.mark.parametrize(
    ("before", "after"),
    [({}, {"queue": "other"}), ({}, {"workflow": True}), ({"workflow": True}, {})],
    ids=["queue", "to-workflow", "to-job"],
)
async def test_a_tick_whose_worker_dies_in_a_deploy_that_moves_it_runs_once(fleet, saved, before, after):
    async def deploy(workflow=False, queue=None):
        if not saved:
            return fleet.worker(workflow=workflow, queue=queue, every=10)
        worker = fleet.worker(queue=queue)
        await worker.app.asave_schedule("tidy", chain(worker.tidy.s(1)) if workflow else worker.tidy.s(1), every=10)
        return worker

    await fleet.look(1, dead := await deploy(**before))
    with mock.patch.object(state, "update", side_effect=BrokerUnavailable("gone")), pytest.raises(BrokerUnavailable):
        await fleet.look(10, dead)
    await fleet.look([11, 14, 15], new := await deploy(**after))
    assert fleet.fired == [10]
    [info] = await fleet.app.aschedules()
    assert (info.last_id, info.last_state.is_final) == (fleet.sent[0].id.partition(".")[0], False)
    await fleet.look(20, new)
    assert (fleet.fired, fleet.sent[1].queue) == ([10, 20], after.get("queue", "default"))


@in_memory
async def test_a_queue_that_cannot_be_reached_does_not_hold_up_the_schedules_of_other_queues(fleet):
    """As when one shard of a Redis Cluster is down."""
    worker, backend = fleet.worker(), fleet.app.backend
    await worker.app.asave_schedule("healthy", worker.tidy.s(1), every=10)
    await worker.app.asave_schedule("stuck", worker.tidy.s(2).using(queue="down"), every=10, missed="all")
    await fleet.look(1, worker)
    enqueue = backend.broker.enqueue

    async def enqueue_unless_down(messages):
        if messages[0].queue == "down":
            raise BrokerUnavailable("gone")
        return await enqueue(messages)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.broker, "enqueue", enqueue_unless_down)
        patch.setattr(backend.broker, "queues_holding", mock.AsyncMock(side_effect=BrokerUnavailable("gone")))
        for at in (10, 20, 30):
            with pytest.raises(BrokerUnavailable):
                await fleet.look(at, worker)
    assert fleet.fired == [10, 20, 30]
    await fleet.look([34, 35], worker)
    assert (fleet.fired[3:], {each.queue for each in fleet.sent[3:]}) == ([10, 20, 30], {"down"})


@in_memory
@pytest.mark.parametrize("workflow", [False, True], ids=["job", "workflow"])
@pytest.mark.parametrize(("missed", "expected"), [("once", [10, 40]), ("all", [10, 20])])
async def test_runs_need_not_overlap(fleet, missed, expected, workflow):
    worker = fleet.worker(workflow=workflow, every=10, overlap=False, missed=missed)
    await fleet.look([1, 10, 20, 30], worker)
    assert fleet.fired == [10]
    await worker.app.worker(burst=True).run()
    await fleet.look([35, 40], worker)
    assert sorted(set(fleet.fired)) == expected


@in_memory
@pytest.mark.parametrize("workflow", [False, True])
async def test_a_run_that_no_worker_takes_gets_one_warning(fleet, workflow, caplog):
    worker = fleet.worker(workflow=workflow, every=10, overlap=False)
    await fleet.look([1, 10, 20, 60], worker)
    assert not caplog.messages
    await fleet.look([70, 80, 90], worker)
    [warning] = caplog.messages
    assert f"job {fleet.sent[0].id!r} is still waiting in the queue 'default'" in warning


async def test_in_a_rolling_deploy_the_new_definition_wins_and_a_rollback_restores_the_old(fleet):
    old, new = fleet.worker(1, every=10), fleet.worker(2, every=15)
    await fleet.look([1, 10], old)
    await fleet.look(12, new)
    await fleet.look(range(15, 31, 5), old, new)
    restarted = fleet.worker(1, every=10)
    await fleet.look(range(35, 46, 5), restarted, old, new)
    assert fleet.fired == [10, 15, 30, 45]
    await fleet.look(range(50, 81, 5), restarted, old)
    assert fleet.fired[4:] == [70, 80]
    assert [each.data[-2:-1] for each in fleet.sent] == [b"1", b"2", b"2", b"2", b"1", b"1"]


@in_memory
async def test_new_arguments_take_over_without_losing_or_repeating_a_tick(fleet):
    old, new = fleet.worker(1, every=10), fleet.worker(2, every=10)
    await fleet.look([1, 10, 19], old)
    await fleet.look([20.5, 22, 30], new, old)
    await fleet.look(range(35, 61, 5), old)
    assert fleet.fired == [10, 20, 30, 40, 50, 60]


@in_memory
async def test_a_removed_schedule_stops_and_is_forgotten(fleet):
    await fleet.look([1, 10], fleet.worker(every=10))
    await fleet.look([20, 30, 40], Firing(fleet.app, {}))
    await state.forget_removed(fleet.app.backend.ledger)
    [info] = await fleet.app.aschedules()
    assert (fleet.fired, info.active, info.next_run) == ([10], False, None)
    fleet.now = 31 * 86_400
    await state.forget_removed(fleet.app.backend.ledger)
    assert await fleet.app.aschedules() == []


@in_memory
async def test_a_schedule_that_is_still_declared_is_not_forgotten_in_a_long_outage(fleet):
    await fleet.look([1, 10], fleet.worker(every=10))
    fleet.now, back = 40 * 86_400 + 5, fleet.worker(every=10)
    await state.forget_removed(fleet.app.backend.ledger, back.app.declared_schedules)
    await fleet.look([fleet.now, fleet.now + 2], back)
    assert fleet.fired == [10, 40 * 86_400]
