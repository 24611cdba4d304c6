"""One suite for every set-up. Tests skip by declared feature, never by a broker's name."""

import asyncio
import dataclasses
import itertools
import time

import pytest

from bullwork.brokers.contracts import Subscriber
from bullwork.model.message import ErrorInfo, Message, Options, Reason, State
from bullwork.model.transitions import Finish
from bullwork.support.bridge import on_io_loop
from tests.support.waiting import auntil


@pytest.fixture
def app(make_app, setup):
    return make_app(**setup)


@dataclasses.dataclass
class Taker:
    """A consumer, driven by hand."""

    consumer: object
    holder: str

    async def claim(self, count):
        """Exactly this many. A broker that pushes may need a moment to have them at hand."""
        taken, deadline = [], time.monotonic() + 30
        while True:
            taken += (await self.consumer.exchange([], count - len(taken))).deliveries
            if len(taken) == count:
                return taken
            assert time.monotonic() < deadline, f"only {[each.id for each in taken]} of {count} came"
            await self.consumer.wait(0.2)

    async def ids(self, count):
        return [message.id for message in await self.claim(count)]

    async def finds_nothing(self):
        await self.consumer.wait(0.15)
        return not (await self.consumer.exchange([], 10)).deliveries

    async def settle(self, *outcomes):
        """Returns the ids of those that were refused."""
        return [outcome.message.id for outcome in (await self.consumer.exchange(outcomes, 0)).refused]

    async def succeed(self, *messages, value=b"1"):
        return await self.settle(*(Finish(message, State.SUCCESS, value) for message in messages))

    async def fail(self, *messages, dead_letter="dead_letter"):
        error = ErrorInfo("ValueError", 'it "broke": né', "Traceback…")
        return await self.settle(
            *(
                Finish(each, State.FAILURE, error=error, reason=Reason.ERROR, dead_letter=dead_letter)
                for each in messages
            )
        )

    async def renew(self, *messages):
        return await on_io_loop(self.consumer.renew(messages))

    async def recover(self, grace=0):
        return await on_io_loop(self.consumer.recover(grace))

    async def take_over(self):
        """The one job that another consumer has let go."""

        async def attempt():
            await self.recover()
            return (await self.consumer.exchange([], 1)).deliveries

        [message] = await auntil(attempt)
        return message


class Bench:
    def __init__(self, backend):
        self.broker, self.jobs = backend.broker, backend.jobs
        self.takers = []
        self._holders = itertools.count()

    async def add(self, *ids, queue="q", task="t", delay=None, data=b'{"x":1}', **options):
        now, shared = time.time(), Options(**options)
        eta = delay and now + delay
        return await self.broker.enqueue([Message(id, task, queue, data, now, shared, eta=eta) for id in ids])

    async def taker(self, *queues, lease=30, concurrency=50):
        holder = f"holder{next(self._holders)}"
        consumer = self.broker.consumer(Subscriber(queues or ("q",), holder, lease, concurrency))
        self.takers.append(Taker(consumer, holder))
        await consumer.open()
        return self.takers[-1]

    async def record(self, id, queue="q"):
        return (await self.jobs.get(queue, [id]))[0]

    async def state(self, id, queue="q"):
        record = await self.record(id, queue)
        return record and record.state

    async def counts(self, queue="q"):
        return {state: count for state, count in (await self.broker.status(queue)).counts.items() if count}

    async def dead(self, queue="q"):
        found, cursor = [], None
        while True:
            page = await self.broker.dead_letters(queue, cursor, 100)
            found += page.items
            if (cursor := page.cursor) is None:
                return found


@pytest.fixture
async def bench(app):
    bench = Bench(app.backend)
    yield bench
    await asyncio.gather(*(taker.consumer.close() for taker in bench.takers))
