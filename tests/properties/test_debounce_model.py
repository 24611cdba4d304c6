"""Debounced calls among random operations: which job gets each call, and what each delivery carries."""

import random
import time
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from bullwork.brokers.contracts import Subscriber, Wake
from bullwork.model.message import ErrorInfo, Line, Message, Options, State
from bullwork.model.transitions import Delay, Finish, Hold, Requeue
from tests.support.waiting import auntil

HOUR = 3600
LINE = Line("t", "")


@dataclass
class Expected:
    data: bytes
    #: "delayed", "ready", "started", "held" or "retry".
    place: str = "delayed"
    was_claimed: bool = False
    has_failed: bool = False
    delivery: Message | None = None

    @property
    def takes_calls(self):
        return not self.was_claimed or (self.place == "held" and not self.has_failed)


@pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis", "rabbitmq"], indirect=True)
async def test_the_set_up_agrees_with_the_model(make_app, setup):
    backend, dice = make_app(**setup).backend, random.Random(7)
    consumer = backend.broker.consumer(Subscriber(("q",), "holder", HOUR, 5))
    jobs, holders, merges = {}, {}, 0

    def having(*places):
        return [id for id, job in jobs.items() if job.place in places]

    async def claim(ids):
        async def all_came():
            for message in (await consumer.exchange([], 10)).deliveries:
                job = jobs[message.id]
                assert (message.id in ids, message.data) == (True, job.data)
                job.place, job.was_claimed, job.delivery = "started", True, message
            return all(jobs[id].place == "started" for id in ids)

        await auntil(all_came, interval=0.002)

    await consumer.open()
    try:
        for number in range(60 if setup["url"].startswith("amqp") else 300):
            action = dice.choice(["call", "call", "call", "due", "claim", "settle", "settle", "wake", "revoke"])
            if action == "call":
                id, key, now = f"job-{number}", dice.choice("ab"), time.time()
                options = Options(dedupe_key=key, debounce=HOUR, debounce_max=2 * HOUR)
                answer = await backend.broker.enqueue(
                    [Message(id, "t", "q", b"%d" % number, now, options, "", now + HOUR)]
                )
                if (holder := holders.get(key)) in jobs and jobs[holder].takes_calls:
                    assert answer == {id: holder}
                    jobs[holder], merges = Expected(b"%d" % number), merges + 1
                else:
                    assert answer == {}
                    jobs[id], holders[key] = Expected(b"%d" % number), id
            elif action == "due" and (ids := having("delayed", "retry")):
                id = dice.choice(ids)
                assert await backend.jobs.run_now("q", [id]) == 1
                jobs[id].place = "ready"
            elif action == "claim":
                await claim(having("ready"))
            elif action == "wake" and (ids := having("held")):
                await backend.broker.wake([Wake("q", LINE, len(ids), HOUR)])
                await claim(ids + having("ready"))
            elif action == "revoke" and dice.random() < 0.3 and (ids := having("delayed", "ready", "held", "retry")):
                await backend.jobs.revoke("q", id := dice.choice(ids))
                del jobs[id]
            elif action == "settle" and (ids := having("started")):
                job = jobs[id := dice.choice(ids)]
                job.place, message = dice.choice(["ended", "held", "held", "retry", "ready"]), job.delivery
                job.has_failed |= job.place == "retry"
                outcome = {
                    "ended": Finish(message, State.SUCCESS),
                    "held": Hold(message, LINE, HOUR),
                    "retry": Delay(replace(message, retries=1), State.RETRY, HOUR, ErrorInfo("ValueError", "broke")),
                    "ready": Requeue(message),
                }[job.place]
                assert not (await consumer.exchange([outcome], 0)).refused
                if job.place == "ended":
                    del jobs[id]
    finally:
        await consumer.close()
    assert merges > 5
