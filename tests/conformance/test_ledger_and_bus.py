import asyncio
import math
import time

import pytest

from bullwork.brokers.contracts import ORDERED, Write
from bullwork.support.bridge import run_blocking
from tests.support.waiting import auntil


@pytest.fixture
def ledger(app):
    return app.backend.ledger


async def test_any_bytes_come_back_and_sizes_are_counted(ledger):
    odd = bytes(range(256))
    writes = [Write("g", {"a": odd, "é": b""}), Write("h", {"a": b"other"}), Write("g", {"b": b"2", "é": None})]
    assert await ledger.write(writes) == [2, 1, 2]
    reading = await ledger.read([("g", ["a", "é", "b"]), ("h", ["a"]), ("nothing", ["a"])])
    assert reading.values == [[odd, None, b"2"], [b"other"], [None]]
    assert abs(reading.now - time.time()) < 60
    assert run_blocking(ledger.get("h", "a")) == [b"other"]


async def test_a_write_happens_only_if_its_expectations_hold(ledger):
    assert await ledger.write([Write("g", {"k": b"1"}, {"k": None})] * 2) == [1, None]
    assert await ledger.write([Write("g", {"k": b"2", "x": b""}, {"k": b"0"})]) == [None]
    assert await ledger.write([Write("g", {"k": b"3", "y": b""}, keep_existing=True)]) == [2]
    assert await ledger.items("g") == {"k": b"1", "y": b""}


async def test_racing_writers_lose_no_update(ledger):
    async def increment():
        while True:
            [seen] = await ledger.get("g", "n")
            if await ledger.write([Write("g", {"n": b"%d" % (int(seen or 0) + 1)}, {"n": seen})]) != [None]:
                return

    await asyncio.gather(*(increment() for _ in range(15)))
    assert await ledger.get("g", "n") == [b"15"]


async def test_groups_expire_are_kept_or_are_dropped(ledger):
    await ledger.write(
        [
            Write("brief", {"k": b"1"}, ttl=0.1),
            Write("brief", {"other": b"1"}),
            Write("kept", {"k": b"1"}, ttl=0.05),
            Write("kept", ttl=math.inf),
            Write("dropped", {"k": b"1"}),
        ]
    )
    await ledger.drop("dropped")

    async def expired():
        return await ledger.items("brief") == {}

    await auntil(expired)
    assert [await ledger.items("kept"), await ledger.items("dropped")] == [{"k": b"1"}, {}]
    assert await ledger.write([Write("brief", {"new": b"1"})]) == [1]


async def test_a_large_group_is_written_read_and_scanned_whole(ledger):
    entries = {f"k{n}": b"%d" % n for n in range(9000)}
    assert await ledger.write([Write("g", entries)]) == [9000]
    assert await ledger.get("g", *entries) == list(entries.values())
    assert await ledger.items("g") == entries


async def test_a_broadcast_reaches_every_subscriber_of_its_channel_in_order(app):
    bus = app.backend.bus
    await bus.publish("news", b"before")
    async with bus.subscribe("news") as one, bus.subscribe("news") as two, bus.subscribe("other") as other:
        assert await bus.has_listeners("news")
        for channel, payload in (("news", b"1"), ("other", b"x"), ("news", b"2")):
            await bus.publish(channel, payload)
        async with asyncio.timeout(30):
            assert [await inbox.get() for inbox in (one, one, two, two, other)] == [b"1", b"2", b"1", b"2", b"x"]


async def test_an_ordered_group_is_scanned_in_order_from_any_key(ledger):
    group, keys = "g" + ORDERED, ["B", "a", "a b", "a-", "ab", "z", "é", "中", "😀"]
    await ledger.write([Write(group, dict.fromkeys([*reversed(keys), "gone"], b"1")), Write(group, {"gone": None})])
    assert await ledger.write([Write(group, {"a": None, "refused": b"1"}, {"a": b"2"})]) == [None]
    assert list(await ledger.items(group)) == keys
    page = await ledger.scan(group, "a!", 2)
    assert (page.items, page.cursor) == ([("a-", b"1"), ("ab", b"1")], "z")
    assert (await ledger.scan(group, "中", 2)).cursor is None
    await ledger.drop(group)
    await ledger.write([Write(group, {"é": b"2"})])
    assert (await ledger.scan(group, None, 1)).items == [("é", b"2")]
