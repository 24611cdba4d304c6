"""Input for the type checkers, never run. Each must flag the lines marked `# wrong`, and no others."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import assert_type

from bullwork import App, Current, Failure, Job, Signal, current, group
from bullwork.integrations.django import task

app = App()


@dataclass
class Order:
    id: int


@app.task
def add(x: int, y: int = 0) -> int:
    return x + y


@app.task(retries=3, time_limit=30)
async def describe(order: Order, *, short: bool = False) -> str:
    return f"{order.id} {short}"


@app.task
async def ping() -> bytes:
    return b"pong"


@app.task("named")
def named(text: str) -> list[str]:
    return text.split()


@app.middleware
@contextmanager
def middleware(job: Current) -> Iterator[None]:
    assert_type(job.id, str)
    yield


async def right() -> None:
    assert_type(add.delay(2, y=3), Job[int])
    assert_type(add.delay(2).get(timeout=5), int)
    assert_type(add.using(countdown=30).delay(2, 3).get(), int)
    assert_type(await (await add.adelay(2, 3)).aget(), int)
    assert_type(add.delay_many([(1, 2), {"x": 1}]), list[Job[int]])
    assert_type(describe.delay(Order(1), short=True).get(), str)
    assert_type(await describe.using(queue="q").using(priority=1).adelay(Order(1)), Job[str])
    assert_type(ping.delay().get(), bytes)
    assert_type(app.get_many(add.delay_many([(1,), (2,)]), timeout=5), list[int])
    assert_type(app.get_many([add.delay(1)], return_exceptions=True), list[int | Exception])
    assert_type(named.delay("a b").get(), list[str])
    assert_type(add(2, 3), int)
    assert_type(await describe(Order(1)), str)


@app.task
def cleanup(failure: Failure) -> None: ...


@app.task(on_error=cleanup)
def guarded() -> int:
    return 1


def failures() -> None:
    assert_type(guarded.s().on_error(cleanup.s()).using(id="one").delay(), Job[int])
    assert_type(group(add.s(1)).on_error(cleanup).using(id="one").delay().get(), list[int])
    assert_type(group([add.s(1)], allow_failures=True).delay().get(), list[int | Failure])
    group(add.s(1), add.s(2), allow_failures=True).delay().get()[0].bit_length()  # wrong
    app.task(on_error=cleanup.s())
    app.task(on_error=print)  # wrong


async def wrong_arguments() -> None:
    add.delay("2", 3)  # wrong
    add.delay()  # wrong
    add.delay(2, z=3)  # wrong
    add.using(countdown=30).delay(2, "3")  # wrong
    await add.adelay(None)  # wrong
    describe.delay(1)  # wrong
    describe.delay(Order(1), True)  # wrong
    await describe.using(queue="q").adelay(Order(1), short="yes")  # wrong
    ping.delay(1)  # wrong
    named.si(1)  # wrong
    add("2")  # wrong
    add.using(countdwon=30)  # wrong
    add.using(priority="high")  # wrong


async def wrong_results() -> None:
    add.delay(2, 3).get().upper()  # wrong
    add.using(countdown=30).delay(2, 3).get().upper()  # wrong
    (await (await describe.adelay(Order(1))).aget()).bit_length()  # wrong
    await describe.delay(Order(1)).get()  # wrong
    add(describe.delay(Order(1)).get())  # wrong
    add(add.delay(2, 3))  # wrong


@task(retries=3, backend="default")
def send_invoice(order: int) -> str:
    return str(order)


@task
async def send_reminder(order: int) -> bytes:
    return bytes(order)


async def in_django() -> None:
    assert_type(send_invoice(1), str)
    assert_type(await send_reminder(1), bytes)
    assert_type(send_reminder.delay(1), Job[bytes])
    send_invoice.using(countdown=5).delay_on_commit(1)
    send_invoice.delay_on_commit("1")  # wrong
    await send_reminder.adelay_on_commit()  # wrong


approved = Signal("approved", Order)
numbers = Signal("numbers", list[int])
nudge = Signal("nudge")


@app.step
def charge(order: int, *, cents: int = 0) -> Order:
    return Order(order)


@app.step(retries=3, retry_on=ConnectionError)
async def label(order: Order) -> str:
    return str(order)


class Gateway:
    @app.step
    def pay(self, cents: int) -> str:
        return str(cents)

    @app.step(retries=1)
    async def refund(self, cents: int) -> int:
        return cents


@app.task(durable=True)
async def durable_calls() -> None:
    job = current()
    assert_type(charge(1, cents=2), Order)
    assert_type(await label.using(key=1)(Order(1)), str)
    assert_type(await job.areceive(approved, timeout=5), Order)
    assert_type(job.receive(numbers), list[int])
    assert_type(await job.acall(add.si(1)), int)
    assert_type(job.call(add.si(1) | describe.si(Order(1))), str)
    assert_type(job.call(group(add.si(1), add.si(2))), list[int])
    app.job("id").signal(approved, Order(1), id="hook")
    await app.job("id").asignal(nudge)
    assert_type(Gateway().pay(1), str)
    assert_type(await Gateway().refund.using(key=1)(1), int)
    Gateway().pay("1")  # wrong
    charge("1")  # wrong
    await label.using(key="k")(1)  # wrong
    app.job("id").signal(approved, 1)  # wrong
    app.job("id").signal(approved)  # wrong
    job.call(add.delay(1))  # wrong
    job.sleep("1")  # wrong
