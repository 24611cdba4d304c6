"""Histories that were stored in the first format keep their meaning."""

import msgspec
import pytest

from bullwork import JobFailed, Signal, SignalTimeout, StepFailed, current
from bullwork.brokers.contracts import Append

ERROR = {"type": "ValueError", "message": "no", "traceback": ""}
RESULT = msgspec.msgpack.encode([{"unknown": b"1"}, {"unknown": b"2"}])
# The checksums of the two calls' arguments.
PAY, SEND = 578664659, 1695001420
ENTRIES = [
    [1, ["step", "pay", 1], 3, 100.0, PAY, b"", 99.0, 101.0, ERROR],
    [1, ["step", "pay", 1], 1, 102.0, PAY, b"7", 101.0],
    [1, ["step", "pay", "second"], 2, 103.0, PAY, b"", 102.0, None, ERROR],
    [1, ["sleep", "", 1], 0, 104.0, 0, b"", None, 105.0],
    [1, ["receive", "first format", 1], 0, 106.0, 0, b"", None, 107.0],
    [1, ["receive", "first format", 1], 4, 107.0, 0, b"", None, 107.0],
    [1, ["signal", "first format", "hook"], 0, 108.0, 0, b"8"],
    [1, ["enqueue", "other", 1], 1, 109.0, SEND, b'["sent"]'],
    [1, ["child", "other", 1], 0, 110.0, SEND, b"default", None, None, None, "kid"],
    [1, ["child", "other", 1], 1, 111.0, 0, RESULT, None, None, None, "kid"],
]


async def test_a_job_goes_on_from_a_history_of_the_first_format_and_refuses_a_newer_one(app, start_worker):
    signal = Signal("first format", int)

    @app.step(name="pay")
    def pay(order: int, items: set[str]) -> int:
        raise AssertionError("it has run already")

    @app.task(name="other")
    def other(items: set[str]) -> None: ...

    @app.task(durable=True)
    def handler() -> list:
        paid = pay(1, {"a", "b"})
        with pytest.raises(StepFailed, match="ValueError: no"):
            pay.using(key="second")(items={"b", "a"}, order=1)
        current().sleep(3600)
        with pytest.raises(SignalTimeout):
            current().receive(signal, 3600)
        return [paid, current().receive(signal), other.delay({"a", "b"}).id, current().call(other.si({"a", "b"}))]

    old, newer = await handler.adelay_many([(), ()])
    appends = [Append(old.id, str(place), msgspec.msgpack.encode(entry)) for place, entry in enumerate(ENTRIES)]
    appends.append(Append(newer.id, "0", msgspec.msgpack.encode([2, *ENTRIES[0][1:]])))
    await app.backend.jobs.append("default", appends)
    await start_worker(app)
    assert await old.aget(30) == [7, 8, "sent", [1, 2]]
    with pytest.raises(JobFailed, match="from a newer bullwork"):
        await newer.aget(30)
