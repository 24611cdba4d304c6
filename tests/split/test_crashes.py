"""A crash or a lost reply at every single step between the broker and the store."""

import asyncio
import contextlib
import dataclasses
import itertools
import time

import pytest

from bullwork import BrokerUnavailable
from bullwork.brokers import open_backend
from bullwork.brokers.contracts import Subscriber, Wake
from bullwork.brokers.split import broker, line_release, outbox, with_store
from bullwork.brokers.split.entries import Groups
from bullwork.model.message import ErrorInfo, Line, Message, Options, Reason, State
from bullwork.model.transitions import Delay, Finish, Hold
from bullwork.support.bridge import on_io_loop
from tests.conformance.conftest import Taker
from tests.support.waiting import auntil

LEASE = 0.05


class Crash(BaseException):
    """Nothing catches it, so nothing tidies up."""


class Fuse:
    """Counts the calls that change something, and fails one: before it, or after it has taken effect."""

    def __init__(self, error):
        self.error, self.at, self.steps, self.blown = error, None, 0, False

    def guard(self, target, *names):
        for name in names:
            setattr(target, name, self._guarded(getattr(target, name)))
        return target

    def _guarded(self, call):
        async def guarded(*args, **options):
            self._step()
            result = await call(*args, **options)
            self._step()
            return result

        return guarded

    def _step(self):
        if self.blown and self.error is Crash:
            raise Crash
        if self.at is not None:
            self.steps += 1
            if self.steps == self.at:
                self.blown = True
                raise self.error("the fuse blew")

    def arm(self, at):
        self.at, self.steps, self.blown = at, 0, False


class Scene:
    """One process that fails at a chosen step, and one that survives it."""

    def __init__(self, setup, error):
        self.fuse = fuse = Fuse(error)
        self.sound = open_backend(setup["url"], setup["namespace"], setup["results"])
        carrier, store = (open_backend(setup[role], setup["namespace"]) for role in ("url", "results"))
        make = carrier.broker.consumer
        carrier.broker.consumer = lambda subscriber: fuse.guard(make(subscriber), "exchange")
        fuse.guard(carrier.broker, *({"send", "purge", "replay"} & set(dir(carrier.broker))))
        self.doomed = with_store(carrier, dataclasses.replace(store, ledger=fuse.guard(store.ledger, "write")))
        self._holders = itertools.count()

    async def consumer(self, backend, lease):
        consumer = backend.broker.consumer(Subscriber(("q",), f"h{next(self._holders)}", lease, 10))
        await consumer.open()
        return consumer

    async def at_every_step(self, prepare, act, check):
        self.survivor = await self.consumer(self.sound, 60)
        try:
            for step in itertools.count(1):
                id = f"job{step}"
                self.fuse.arm(None)
                self.victim = await self.consumer(self.doomed, LEASE)
                prepared = await prepare(id)
                self.fuse.arm(step)
                try:
                    await act(id, prepared)
                except (Crash, BrokerUnavailable):
                    assert self.fuse.blown
                await self.victim.close()
                await check(id)
                if not self.fuse.blown:
                    assert step > 2
                    return
        finally:
            await self.survivor.close()

    async def add(self, id, backend=None, delay=None, **options):
        message = Message(id, "t", "q", b"{}", time.time(), Options(**options), eta=delay and time.time() + delay)
        return await (backend or self.sound).broker.enqueue([message])

    async def claim(self, consumer):
        async def claimed():
            return (await consumer.exchange([], 1)).deliveries

        return (await auntil(claimed))[0]

    async def record(self, id):
        return (await self.sound.jobs.get("q", [id]))[0]

    async def finish(self, id):
        """Lets the survivor work until the job has ended and nothing is left. Returns what it had to run."""
        ran = []

        async def work():
            watched = await on_io_loop(self.survivor.recover(0))
            deliveries = (await self.survivor.exchange([], 10)).deliveries
            ran.extend(deliveries)
            outcomes = [Finish(each, State.SUCCESS, b'"survivor"') for each in deliveries]
            assert not (await self.survivor.exchange(outcomes, 0)).refused
            record = await self.record(id)
            return not (watched or deliveries) and (record is None or record.state.is_final)

        await auntil(work, interval=0.005)
        assert {each.id for each in ran} <= {id}
        counts = (await self.sound.broker.status("q")).counts
        assert not any(counts[state] for state in State if not state.is_final)
        return ran


@pytest.fixture(params=[Crash, BrokerUnavailable])
async def scene(setup, request, monkeypatch):
    monkeypatch.setattr(outbox, "RESEND_AFTER", 0)
    monkeypatch.setattr(broker, "_PURGE_TIME", 0)
    monkeypatch.setattr(line_release, "POLL_INTERVAL", 0)
    scene = Scene(setup, request.param)
    yield scene
    await scene.doomed.broker.close()
    await scene.sound.broker.close()


both = pytest.mark.parametrize("setup", ["rabbitmq", "split"], indirect=True)
transport = pytest.mark.parametrize("setup", ["rabbitmq"], indirect=True)


async def nothing(id):
    pass


@transport
async def test_an_enqueue_that_failed_blocks_no_later_one_and_the_job_runs_once(scene):
    async def check(id):
        await scene.add(id, dedupe_key=id)
        assert len(await scene.finish(id)) == 1

    await scene.at_every_step(nothing, lambda id, _: scene.add(id, scene.doomed, dedupe_key=id), check)


@transport
async def test_an_enqueue_that_failed_leaves_no_job_or_one_that_runs(scene):
    async def check(id):
        stored = await scene.record(id) is not None
        assert len(await scene.finish(id)) == stored

    await scene.at_every_step(nothing, lambda id, _: scene.add(id, scene.doomed), check)


@both
async def test_a_claim_that_was_cut_short_loses_no_job(scene):
    async def check(id):
        assert len(await scene.finish(id)) == 1

    await scene.at_every_step(scene.add, lambda id, _: scene.victim.exchange([], 1), check)


@both
async def test_a_job_whose_success_was_stored_is_not_run_again(scene):
    async def prepare(id):
        await scene.add(id)
        return await scene.claim(scene.victim)

    async def check(id):
        ran = await scene.finish(id)
        # The first step is the write to the store.
        expected = (1, b'"survivor"') if scene.fuse.at == 1 else (0, b'"victim"')
        assert (len(ran), (await scene.record(id)).value) == expected

    await scene.at_every_step(
        prepare, lambda id, message: scene.victim.exchange([Finish(message, State.SUCCESS, b'"victim"')], 0), check
    )


@both
async def test_a_retry_that_was_cut_short_runs_once(scene):
    async def prepare(id):
        await scene.add(id)
        return await scene.claim(scene.victim)

    async def act(id, message):
        message.retries = 1
        await scene.victim.exchange([Delay(message, State.RETRY, delay=0.02)], 0)

    async def check(id):
        [again] = await scene.finish(id)
        assert (again.retries, again.redeliveries) == ((0, 1) if scene.fuse.at == 1 else (1, 0))

    await scene.at_every_step(prepare, act, check)


@both
async def test_a_replay_that_was_cut_short_and_repeated_runs_once(scene):
    async def prepare(id):
        await scene.add(id)
        message, error = await scene.claim(scene.survivor), ErrorInfo("E", "m")
        await scene.survivor.exchange([Finish(message, State.FAILURE, b"", error, Reason.ERROR, "dead_letter")], 0)

    async def check(id):
        await scene.sound.broker.replay("q", [id])
        assert len(await scene.finish(id)) == 1
        assert (await scene.sound.broker.dead_letters("q", None, 10)).items == []

    await scene.at_every_step(prepare, lambda id, _: scene.doomed.broker.replay("q", [id]), check)


@transport
async def test_a_wake_up_that_was_cut_short_and_repeated_runs_once(scene):
    async def check(id):
        await scene.sound.jobs.run_now("q", [id])
        assert len(await scene.finish(id)) == 1

    await scene.at_every_step(
        lambda id: scene.add(id, delay=600), lambda id, _: scene.doomed.jobs.run_now("q", [id]), check
    )


@transport
async def test_a_purge_that_was_cut_short_strands_no_job(scene):
    async def check(id):
        stored = await scene.record(id) is not None
        assert len(await scene.finish(id)) == stored

    await scene.at_every_step(scene.add, lambda id, _: scene.doomed.broker.purge("q"), check)


@transport
async def test_a_recovery_that_was_cut_short_is_finished_by_the_next(scene):
    async def prepare(id):
        await scene.add(id)
        await scene.claim(scene.victim)
        await asyncio.sleep(2 * LEASE)
        await on_io_loop(scene.victim.recover(0))

    async def check(id):
        [again] = await scene.finish(id)
        assert again.redeliveries == 1

    async def recover():
        with contextlib.suppress(Crash):
            await scene.victim.recover(0)

    await scene.at_every_step(prepare, lambda id, _: on_io_loop(recover()), check)


@transport
async def test_a_hold_that_was_cut_short_runs_once(scene):
    async def prepare(id):
        await scene.add(id)
        return await scene.claim(scene.victim)

    async def check(id):
        [again] = await scene.finish(id)
        assert (again.turn is None) == (scene.fuse.at == 1)

    await scene.at_every_step(
        prepare, lambda id, message: scene.victim.exchange([Hold(message, Line("t", id), 0.02)], 0), check
    )


@transport
async def test_a_job_that_was_being_let_out_of_its_line_runs_once(scene):
    async def prepare(id):
        await scene.add(id)
        await scene.survivor.exchange([Hold(await scene.claim(scene.survivor), Line("t", id), 600)], 0)
        await scene.sound.broker.wake([Wake("q", Line("t", id), 1, 600)])

    async def check(id):
        assert len(await scene.finish(id)) == 1

    await scene.at_every_step(prepare, lambda id, _: scene.victim.exchange([], 1), check)


@transport
async def test_a_job_that_was_joining_its_line_runs_once(scene):
    async def prepare(id):
        await scene.add(f"before {id}")
        await scene.survivor.exchange([Hold(await scene.claim(scene.survivor), Line("t", id), 600)], 0)
        await scene.add(id, line=Line("t", id))

    async def check(id):
        await scene.sound.jobs.revoke("q", f"before {id}")
        await scene.sound.broker.wake([Wake("q", Line("t", id), 1, 600)])
        assert len(await scene.finish(id)) == 1

    await scene.at_every_step(prepare, lambda id, _: scene.victim.exchange([], 1), check)


@transport
@pytest.mark.parametrize("ending", ["success", "revoke"])
async def test_an_order_key_that_was_being_passed_on_reaches_the_next_job_once(scene, ending):
    async def prepare(id):
        await scene.add(f"before {id}", order_key="k", delay=600 if ending == "revoke" else None)
        await scene.add(id, order_key="k")
        return ending == "success" and Finish(await scene.claim(scene.victim), State.SUCCESS, b"1")

    async def act(id, outcome):
        await (scene.victim.exchange([outcome], 0) if outcome else scene.doomed.jobs.revoke("q", f"before {id}"))

    async def check(id):
        if scene.fuse.at == 1:
            assert (await scene.record(id)).state is State.SCHEDULED
            await scene.sound.broker.reset_leases(["q"], scene.victim._subscriber.holder, 0)
            await scene.sound.jobs.revoke("q", f"before {id}")
        assert len(await scene.finish(id)) == 1

    await scene.at_every_step(prepare, act, check)


@transport
@pytest.mark.parametrize("scene", [Crash], indirect=True)
async def test_what_a_dead_worker_left_unsent_is_sent_once_by_the_others(scene, setup, monkeypatch):
    async def delayed():
        return (await carrier.status("q")).counts[State.SCHEDULED]

    carrier, ids = open_backend(setup["url"], setup["namespace"]).broker, [f"job{n}" for n in range(30)]
    await scene.sound.broker.enqueue([Message(id, "t", "q", b"{}", time.time(), Options()) for id in ids])
    victim = await scene.consumer(scene.doomed, 60)
    claimed = await Taker(victim, "").claim(len(ids))
    scene.fuse.arm(2)  # Just after the write to the store.
    with pytest.raises(Crash):
        await victim.exchange([Delay(each, State.SCHEDULED, delay=600) for each in claimed], 0)
    await victim.close()
    assert await delayed() == 0
    others = [await scene.consumer(scene.sound, 60) for _ in range(3)]
    monkeypatch.setattr(outbox, "RESEND_AFTER", 1)

    async def all_sent():
        await asyncio.gather(*(on_io_loop(other.recover(0)) for other in others))
        return not await scene.sound.ledger.items(Groups("q").unsent)

    await auntil(all_sent)
    assert await delayed() == len(ids)
    await asyncio.gather(carrier.close(), *(other.close() for other in others))
