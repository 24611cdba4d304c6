"""Jobs with messages to spare, with too large a message, or with a stored value that cannot be read."""

import pytest

from bullwork.brokers.contracts import TooLarge, Wake, Write
from bullwork.brokers.split import entries, outbox
from bullwork.model.message import Line, State
from bullwork.model.transitions import Delay, Hold
from tests.support.waiting import auntil

GARBAGE = b"\xff{"


@pytest.mark.parametrize("waited", ["for its countdown", "in a line"])
async def test_a_job_without_a_result_that_ran_early_does_not_run_again(bench, monkeypatch, waited):
    monkeypatch.setattr(entries, "SPARE_DELAY", 0.5)
    taker, line = await bench.taker(), Line("t", "")
    if waited == "in a line":
        await bench.add("early", discard=True)
        await taker.settle(Hold(*await taker.claim(1), line, 600))
        await bench.broker.wake([Wake("q", line, 1, 600)])
    else:
        await bench.add("early", delay=0.5, discard=True)
        await bench.jobs.run_now("q", ["early"])
    await taker.succeed(*await taker.claim(1))
    await bench.add("later", delay=0.8)
    assert await taker.ids(1) == ["later"]


async def test_a_worker_that_lost_a_job_without_a_result_cannot_bring_it_back(bench):
    await bench.add("job", discard=True)
    frozen, other = await bench.taker(), await bench.taker()
    [stale] = await frozen.claim(1)
    await bench.broker.reset_leases(["q"], frozen.holder, 0)
    await other.succeed(*await other.claim(1))
    assert await frozen.settle(Delay(stale, State.RETRY, 0.01)) == ["job"]


@pytest.mark.parametrize("dead_letter_queue", [None, "mine"])
async def test_the_worker_decides_about_a_job_that_the_broker_no_longer_takes(
    app, start_worker, monkeypatch, dead_letter_queue
):
    async def send_small_ones(messages, front):
        if any(message.data for message in messages):
            raise TooLarge("The limit is lower now.")
        await send(messages, front=front)

    job = await app.task(name="t")(lambda text: text).using(countdown=600).adelay("kept")
    transport = app.backend.broker._transport
    send = transport.send
    monkeypatch.setattr(transport, "send", send_small_ones)
    await app.backend.jobs.run_now("default", [job.id])
    await start_worker(app, dead_letter_queue=dead_letter_queue)

    async def ended():
        [record] = await app.backend.jobs.get("default", [job.id])
        return record.state is State.FAILURE and record

    record = await auntil(ended)
    assert (record.dead_letter, b"kept" in record.message.data) == (dead_letter_queue, True)
    assert "The limit is lower now" in record.error.message


async def spoil(app, group, *keys):
    await app.backend.ledger.write([Write(f"{group}:q", dict.fromkeys(keys, GARBAGE))])


async def test_unreadable_values_stop_no_claim_and_no_reading(app, bench):
    taker, ids = await bench.taker(), ["entry", "call", "ending", "sound"]
    await bench.add(*ids)
    await spoil(app, "jobs-1", "s:entry", "m:call", "h:call", "l:call", "gone", *entries.SHARDS)
    await taker.fail(*await taker.claim(4))
    await spoil(app, "jobs-1", "r:ending")
    await spoil(app, "dead-1", "sound")
    await spoil(app, "follow-ups-1", "sound")
    assert sorted(record.message.id for record in await bench.dead()) == sorted(ids)
    assert "cannot be read" in (await bench.record("call")).message.options.fault
    assert (await bench.jobs.logs("q", "call"), await bench.jobs.follow_ups("q", 0, 10)) == ([], [])


async def test_an_unreadable_lease_or_list_of_unsent_jobs_strands_no_job(app, bench, monkeypatch):
    monkeypatch.setattr(outbox, "RESEND_AFTER", 0)
    await bench.add("job")
    dead, other = await bench.taker(), await bench.taker()
    [message] = await dead.claim(1)
    await spoil(app, "leases-1", message.token, "nobody:0")
    await spoil(app, "unsent-1", "list")
    assert (await other.take_over()).id == "job"
    assert not await app.backend.ledger.items("unsent-1:q")
    assert len(await app.backend.ledger.items("leases-1:q")) == 1
