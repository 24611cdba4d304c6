"""Concurrent enqueues share calls to the broker, and no caller's fate becomes another's."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from bullwork import BrokerUnavailable, State
from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, TooLarge
from bullwork.brokers.sqlite import rows
from bullwork.client import batching
from bullwork.client.batching import FEW_COROUTINES, FEW_THREADS, LARGEST_JOB
from bullwork.errors import BrokerRefused
from bullwork.model.plain import plain
from bullwork.support import bridge, shared_calls
from tests.support.waiting import auntil, until


class Gate:
    """Stands before the broker. It notes each call's values, and holds up the calls that have a value in `held`."""

    def __init__(self, app):
        self.app, self.calls, self.held, self.errors = app, [], set(), {}
        self._enqueue, app.backend.broker.enqueue = app.backend.broker.enqueue, self.enqueue
        self.task = app.task(name="echo")(lambda value: value)

    async def enqueue(self, messages):
        self.calls.append(values := [plain(message.data)["value"] for message in messages])
        while self.held.intersection(values):
            await bridge.sleep(0.001)
        for value in self.errors.keys() & set(values):
            raise self.errors[value]
        return await self._enqueue(messages)

    def stored(self):
        page = bridge.run_blocking(self.app.backend.jobs.page("default", State.PENDING, None, 1000))
        return [value for record in page.items if (value := plain(record.message.data)["value"]) != "first"]

    def start(self, *values, task=None):
        return [asyncio.create_task((task or self.task).adelay(value)) for value in values]

    @contextmanager
    def threads_at_work(self, count=FEW_THREADS):
        """Keeps this many sync calls going, so that the next ones are batched."""
        self.held.add("first")
        with ThreadPoolExecutor(50) as pool:
            for _ in range(count):
                pool.submit(self.task.delay, "first")
            try:
                until(lambda: len(self.calls) == count)
                self.calls.clear()
                yield pool
            finally:
                self.held.clear()


def senders():
    return [each.sender for each in list(batching._enqueues._callers.values()) if each.sender]


def waiting_threads():
    return sum(len(sender._waiting) for sender in senders())


@pytest.fixture
def gate(make_app, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_calls, "PATIENCE", 600)
    yield Gate(make_app(url=f"sqlite:///{tmp_path / 'jobs.db'}"))
    assert not batching._enqueues._callers


@pytest.fixture
async def busy(gate):
    """As many coroutines are enqueuing as go straight to the broker."""
    gate.held.add("first")
    first = gate.start(*["first"] * FEW_COROUTINES)
    await auntil(lambda: len(gate.calls) == FEW_COROUTINES)
    gate.calls.clear()
    yield gate
    gate.held.clear()
    await asyncio.gather(*first)


async def test_every_set_up_stores_each_job_once_before_its_call_returns(make_app, setup):
    app = make_app(**setup)
    task = app.task(name="echo")(lambda value: value)

    async def call(value):
        return (await (await task.using(countdown=value % 2 * 600).adelay(value)).ainfo()).data["value"]

    def call_sync(value):
        return task.delay(value).info().data["value"]

    assert await asyncio.gather(*map(call, range(40))) == list(range(40))
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(call_sync, range(40))) == list(range(40))
    counts = await app.queue().acounts()
    assert (counts[State.PENDING], counts[State.SCHEDULED]) == (60, 20)


def test_a_lone_call_needs_no_other_thread_or_task(gate, monkeypatch):
    monkeypatch.setattr(shared_calls, "_Sender", None)
    gate.task.delay(1)
    asyncio.run(gate.task.adelay(2))
    assert gate.calls == [[1], [2]]


async def test_what_gathers_during_one_batch_is_the_next(busy):
    busy.held.add(1)
    calls = busy.start(1, 2)
    await auntil(lambda: busy.calls)
    calls += busy.start(3)
    await asyncio.sleep(0.005)
    calls += busy.start(4)
    await asyncio.sleep(0)
    assert not any(call.done() for call in calls)
    busy.held.remove(1)
    await asyncio.gather(*calls)
    assert (busy.calls, busy.stored()) == ([[1, 2], [3, 4]], [1, 2, 3, 4])


async def test_a_slow_batch_does_not_hold_up_the_next_for_long(busy, monkeypatch):
    monkeypatch.setattr(shared_calls, "PATIENCE", 0.001)
    busy.held.add(1)
    [slow] = busy.start(1)
    await auntil(lambda: busy.calls)
    await busy.task.adelay(2)
    assert not slow.done()
    busy.held.remove(1)
    await slow


async def test_batches_are_bounded(busy):
    await asyncio.gather(*busy.start(*range(MAX_BATCH + 1)))
    assert list(map(len, busy.calls)) == [MAX_BATCH, 1]
    busy.calls.clear()
    most = MAX_BATCH_BYTES // LARGEST_JOB
    await asyncio.gather(*busy.start(*["x" * (LARGEST_JOB - len('{"value":""}'))] * (most + 2), "x" * LARGEST_JOB))
    assert list(map(len, busy.calls)) == [1, most, 2]


async def test_a_cancelled_caller_takes_only_its_own_job_away(busy):
    busy.held.add(1)
    sent = busy.start(1, 2)
    await auntil(lambda: busy.calls)
    unsent = busy.start(3, 4)
    await asyncio.sleep(0)
    sent[0].cancel()
    unsent[0].cancel()
    await asyncio.wait([sent[0], unsent[0]])
    busy.held.remove(1)
    await asyncio.gather(sent[1], unsent[1])
    assert busy.stored() == [1, 2, 4]


async def test_callers_outlive_a_batch_that_a_shutdown_cancels(busy):
    busy.held.add(1)
    calls = busy.start(1, 2)
    await auntil(lambda: busy.calls)
    for task in senders()[0]._in_flight:
        task.cancel()
    busy.held.remove(1)
    await asyncio.gather(*calls)
    assert sorted(busy.stored()) == [1, 2]


@pytest.mark.parametrize("error", [TooLarge("too large"), UnicodeError("cannot be written")])
async def test_a_bad_job_fails_only_its_own_caller(busy, error):
    busy.errors[2] = error
    one, two, three = await asyncio.gather(*busy.start(1, 2, 3), return_exceptions=True)
    assert two is error
    assert [one.info().data, three.info().data, sorted(busy.stored())] == [{"value": 1}, {"value": 3}, [1, 3]]


async def test_in_an_outage_each_caller_gets_its_own_error_and_nothing_is_sent_again(busy):
    busy.errors[1] = BrokerUnavailable("down")
    one, two = await asyncio.gather(*busy.start(1, 2), return_exceptions=True)
    assert (type(one), str(one), str(two), busy.calls) == (BrokerUnavailable, "down", "down", [[1, 2]])
    assert one is not two
    await busy.task.adelay(3)
    assert busy.stored() == [3]


@pytest.mark.parametrize("options", [{"id": "a"}, {"dedupe_key": "a"}, {"dedupe_key": "a", "debounce": 600}])
async def test_jobs_that_could_meet_another_go_alone(busy, options):
    one, two = await asyncio.gather(*busy.start(1, 2, task=busy.task.using(**options)))
    assert (one, busy.calls) == (two, [[1], [2]])


async def test_queues_are_batched_apart_and_order_keys_keep_their_order(busy):
    ordered = busy.start(1, 2, 3, task=busy.task.using(order_key="a"))
    await asyncio.gather(*busy.start(4, task=busy.task.using(queue="other")))
    states = [job.info().state for job in await asyncio.gather(*ordered)]
    assert (states, busy.calls) == ([State.PENDING, State.SCHEDULED, State.SCHEDULED], [[4], [1, 2, 3]])


async def test_middleware_runs_for_each_caller(busy):
    @busy.app.enqueue_middleware
    @contextmanager
    def label(jobs):
        [job] = jobs
        job.headers["task"] = asyncio.current_task().get_name()
        yield

    calls = busy.start(1, 2)
    records = await busy.app.backend.jobs.get("default", [job.id for job in await asyncio.gather(*calls)])
    assert [record.message.options.headers["task"] for record in records] == [call.get_name() for call in calls]
    assert busy.calls == [[1, 2]]


async def test_a_sync_call_and_another_loop_do_not_wait_for_this_loop(busy):
    busy.held.add(1)
    [held] = busy.start(1)
    await auntil(lambda: busy.calls)

    async def crowd():
        await asyncio.gather(*busy.start(*range(3, 9)))

    busy.task.delay(2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, crowd()).result(60)
    assert sorted(busy.stored()) == list(range(2, 9))
    busy.held.remove(1)
    await held


def test_threads_share_a_batch(gate):
    with gate.threads_at_work() as pool:
        gate.held.add(0)
        calls = [pool.submit(gate.task.delay, 0)]
        until(lambda: gate.calls)
        calls += [pool.submit(gate.task.delay, value) for value in range(1, 21)]
        until(lambda: waiting_threads() == 20)
        assert not any(call.done() for call in calls)
        gate.held.remove(0)
        assert [call.result(60).info().data["value"] for call in calls] == list(range(21))
    assert list(map(len, gate.calls)) == [1, 20]


def test_an_interrupted_thread_takes_only_its_own_job_away(gate, monkeypatch):
    wait, thread = shared_calls._ThreadFuture.result, threading.local()

    def result(future):
        if vars(thread).pop("is_interrupted", False):
            raise KeyboardInterrupt
        return wait(future)

    def interrupted():
        thread.is_interrupted = True
        gate.task.delay(1)

    monkeypatch.setattr(shared_calls._ThreadFuture, "result", result)
    with gate.threads_at_work() as pool:
        gate.held.add(0)
        others = [pool.submit(gate.task.delay, 0)]
        until(lambda: gate.calls)
        assert isinstance(pool.submit(interrupted).exception(60), KeyboardInterrupt)
        others.append(pool.submit(gate.task.delay, 2))
        until(lambda: waiting_threads() == 2)
        gate.held.remove(0)
        for other in others:
            other.result(60)
    assert gate.stored() == [0, 2]


@pytest.mark.parametrize("setup", ["redis", "postgres"], indirect=True)
def test_a_signal_handler_may_enqueue_at_any_point_of_an_enqueue(make_app, setup):
    task, nested = make_app(**setup).task(name="echo")(lambda value: value), []
    task.delay("first")

    def interrupt(frame, event, _):
        """Python runs a signal handler as a function begins, or after a call into C."""
        if event in ("call", "c_return"):
            nested.append(task.delay("nested"))

    sys.setprofile(interrupt)
    try:
        task.delay("outer")
    finally:
        sys.setprofile(None)
    assert task.app.queue().counts()[State.PENDING] == len(nested) + 2 > 50


@pytest.mark.parametrize("others", [0, FEW_THREADS])
def test_a_signal_handler_that_interrupts_a_sqlite_transaction_is_told_what_to_do(gate, monkeypatch, others):
    """In a batch, its job would wait for the lock that its own thread holds."""

    def interrupted(*args):
        monkeypatch.setattr(rows, "insert", insert)
        with pytest.raises(BrokerRefused, match="set a flag"):
            gate.task.delay(2)
        return insert(*args)

    insert = rows.insert
    monkeypatch.setattr(rows, "insert", interrupted)
    with gate.threads_at_work(others):
        gate.task.delay(1)
    assert gate.stored() == [1]


def test_so_is_one_that_interrupts_an_idle_workers_look_at_a_queue_in_memory(make_app):
    def interrupted(db):
        with pytest.raises(BrokerRefused, match="set a flag"):
            app.send("nested")
        return "looked"

    app = make_app(url="memory://")
    assert app.backend.broker._database.peek(interrupted, None) == "looked"
    assert app.send("later").info().state is State.PENDING


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_neither_waits_for_its_parents_batch_nor_sends_it(gate):
    with gate.threads_at_work() as pool:
        gate.held.add(0)
        pool.submit(gate.task.delay, 0)
        until(lambda: gate.calls)
        pool.submit(gate.task.delay, 1)
        until(lambda: waiting_threads() == 1)
        if (child := os.fork()) == 0:
            try:
                signal.alarm(60)
                ThreadPoolExecutor(1).submit(gate.task.delay, 2).result()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert gate.stored() == [2]
    assert gate.stored() == [2, 0, 1]


_AFTER_MAIN = """
import sys, threading, bullwork
from bullwork.client import batching
batching._enqueues.few_threads = 0
app = bullwork.App(sys.argv[1], namespace=sys.argv[2])
threading.Thread(target=lambda: (threading.main_thread().join(), app.send("late"))).start()
"""


def test_threads_carry_on_after_the_main_thread_has_ended(make_app, redis_server, namespace):
    url = redis_server.url.replace("127.0.0.1", "localhost")
    subprocess.run([sys.executable, "-c", _AFTER_MAIN, url, namespace], check=True, timeout=60)
    assert make_app(url=redis_server.url).queue().counts()[State.PENDING] == 1
