"""Calls that share a batch. test_batching.py has the cases that enqueues bring."""

import asyncio
import gc
import weakref

import pytest

from bullwork.support import shared_calls
from bullwork.support.shared_calls import OVERLAP_FROM, SharedCalls
from tests.support.waiting import auntil


class Store:
    def __init__(self, **options):
        self.batches, self.is_open = [], asyncio.Event()
        self.shared = SharedCalls(self.send, 1000, 1000, few_coroutines=0, few_threads=1, **options)

    async def send(self, key, items):
        self.batches.append(list(items))
        await self.is_open.wait()
        return [1 / item for item in items]

    def start(self, *items):
        return [asyncio.ensure_future(self.shared.call("queue", item)) for item in items]


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(shared_calls, "PATIENCE", 600)


async def test_each_caller_gets_its_own_result_or_error():
    store = Store()
    store.is_open.set()
    assert await asyncio.gather(*store.start(1, 2)) == [1, 0.5]
    half, error, quarter = await asyncio.gather(*store.start(2, 0, 4), return_exceptions=True)
    assert (half, type(error), quarter) == (0.5, ZeroDivisionError, 0.25)


@pytest.mark.parametrize(("depth", "parts"), [(1, 1), (2, 2)])
async def test_a_large_batch_goes_in_halves_if_the_store_has_the_depth(depth, parts):
    store, count = Store(depth=lambda: depth), 4 * OVERLAP_FROM
    calls = store.start(*[1] * count)
    await auntil(lambda: sum(map(len, store.batches)) == count)
    assert list(map(len, store.batches)) == [count // parts] * parts
    store.is_open.set()
    await asyncio.gather(*calls)


async def test_an_abandoned_item_can_still_be_sent():
    store = Store(sends_abandoned=True)
    [first] = store.start(1)
    await auntil(lambda: store.batches)
    [abandoned] = store.start(2)
    await asyncio.sleep(0)
    abandoned.cancel()
    store.is_open.set()
    await first
    await auntil(lambda: store.batches == [[1], [2]])


async def test_callers_outlive_a_batch_that_is_cancelled_before_it_begins():
    store, before = Store(), asyncio.all_tasks()
    store.is_open.set()
    calls = store.start(1, 2)
    await asyncio.sleep(0)
    [batch] = asyncio.all_tasks() - before - set(calls)
    batch.cancel()
    assert (await asyncio.gather(*calls), store.batches) == ([1, 0.5], [[1], [2]])


def test_a_loop_that_is_closed_in_the_middle_of_a_batch_is_let_go():
    async def begin():
        calls = store.start(1, 2)
        await auntil(lambda: store.batches)
        return len(calls)

    store, loop = Store(), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    loop.run_until_complete(begin())
    loop.close()
    loop, store.is_open = weakref.ref(loop), asyncio.Event()
    store.is_open.set()
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        assert runner.run(store.shared.call("queue", 4)) == 0.25
    gc.collect()
    assert (loop(), store.shared._callers) == (None, {})
