"""More tasks for the shop, which use what commit 8b0cb6f could store and commit cbe4747 could not.

Do not change them: the stored jobs are calls of them. They have queues of their own, whose names start with `extra`.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import pydantic

from bullwork import Backoff, Failure, Signal, SignalTimeout, StepFailed, current
from tests.upgrade.shop import DECADES, ORDER, Order


@dataclass
class Ticket:
    seat: str


@dataclass
class PaidTicket(Ticket):
    price: int


class Profile(pydantic.BaseModel):
    name: str
    language: str = "en"
    _source: str = "form"


def _imported_profile():
    profile = Profile(name="Ada")
    profile._source = "import"
    return profile


#: By name: an annotation, and a value that only its notes can restore. Each is stored as an argument and as a result.
NOTED = {
    "zone and fold": (datetime, datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))),
    "int as float": (float, 1),
    "tuple as sequence": (Sequence[int], (1, 2)),
    "defaultdict": (dict[str, list[int]], defaultdict(list, a=[1])),
    "subclass": (Ticket, PaidTicket("4A", 30)),
    "unset and private": (Profile, _imported_profile()),
    "nested without annotation": (Any, {"a": [(1, 2), {3}]}),
}
LARGE = "".join(f"{n % 100:09}ü" for n in range(2000))
DECISION = Signal("decision", Order)


def extend(shop):
    app, task, note = shop.app, shop.task, shop.note
    shop.steps_run, shop.alerts = Counter(), defaultdict(list)
    shop.echo |= {name: shop.echo_task(name, annotation) for name, (annotation, _) in NOTED.items()}

    def step(**options):
        def declare(function):
            function.__code__ = function.__code__.replace(co_filename="shop.py")
            return app.step(name=f"shop.{function.__name__}", **options)(function)

        return declare

    @step()
    async def charge(order: Order) -> Order:
        shop.steps_run["charge"] += 1
        return order

    @step()
    async def give_discount() -> None:
        shop.steps_run["give_discount"] += 1
        raise LookupError("no such voucher")

    @step(retries=1, backoff=Backoff.fixed(DECADES))
    async def reserve() -> None:
        shop.steps_run["reserve"] += 1
        if not shop.upgraded:
            raise ConnectionError("the warehouse is down")

    @task(queue="extra")
    async def notify(wait: str) -> None:
        shop.steps_run["notify"] += 1

    @task(durable=True, queue="extra")
    async def fulfil(wait: str) -> Order:
        """Makes every kind of entry in its history, and then waits as it is told."""
        job, model = current(), shop.echo["model"]
        order = await charge(ORDER)
        await charge.using(key="again")(ORDER)
        with contextlib.suppress(StepFailed):
            await give_discount()
        with contextlib.suppress(SignalTimeout):
            await job.areceive(Signal("never", int), timeout=0)
        await shop.notify.adelay(wait)
        match wait:
            case "running":
                await shop.hold()
            case "sleep":
                await job.asleep(DECADES)
            case "short sleep":
                await job.asleep(3)
            case "backoff":
                await reserve()
            case "signal":
                return await job.areceive(DECISION)
            case "signal with timeout":
                return await job.areceive(DECISION, timeout=DECADES)
            case "early signal":
                await job.asleep(DECADES)
                return await job.areceive(DECISION)
            case "finished child":
                return await job.acall(model.using(queue="extra").si(order))
            case "child":
                return await job.acall(model.using(queue="extra-waiting").si(order))
            case "child workflow":
                return await job.acall(model.using(queue="extra").si(order) | model.using(queue="extra-waiting").s())
        return order

    @task(order_key="account", queue="extra")
    async def post(account: str, entry: int) -> None:
        shop.order[f"post {account}"].append(entry)
        await shop.hold()
        await asyncio.sleep(0.01)
        shop.order[f"post {account}"].append(entry)

    @task(max_concurrency=1, limit_group="vendor", queue="extra")
    async def call_vendor(label: str) -> None:
        shop.order["vendor"].append(label)
        await shop.hold()

    @task(queue="extra-waiting")
    async def alert(failure: Failure, label: str = "task") -> None:
        shop.alerts[label].append(failure)

    @task(queue="extra", on_error=shop.alert)
    async def sell(seat: str) -> None:
        note(seat)

    @task(queue="extra")
    async def summarize(results: list[int | Failure]) -> list[int | str]:
        return [each.error.message if isinstance(each, Failure) else each for each in results]
