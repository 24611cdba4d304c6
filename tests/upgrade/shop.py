"""The application whose stores are frozen. The released code ran it to write them, and today's code runs it again.

It uses only the public API. Do not change its tasks or schedules: the stored jobs are calls of them.
"""

import asyncio
import enum
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import msgspec
import pydantic

from bullwork import App, Backoff, Reject, current

#: For every lifetime that is stored as a moment, so that none ends while the tests are in use.
DECADES = 40 * 365 * 86_400
MOMENT = datetime(2020, 2, 29, 12, 30, 15, 250_000, tzinfo=UTC)


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


@dataclass
class Visit:
    page: str
    at: datetime
    referrer: str | None = None


class Card(msgspec.Struct, tag=True, rename="camel"):
    last_digits: str


class Cash(msgspec.Struct, tag=True):
    amount: Decimal


class Point(NamedTuple):
    x: int
    y: float


class Address(TypedDict):
    city: str
    since: date


class Line(pydantic.BaseModel):
    sku: str = pydantic.Field(alias="SKU")
    price: Decimal
    count: int = 1


class Order(pydantic.BaseModel):
    id: UUID
    placed: datetime
    lines: list[Line]
    size: Size = Size.SMALL
    note: str | None = None


ORDER = Order(id=UUID(int=7), placed=MOMENT, lines=[Line(SKU="a-1", price=Decimal("9.90"))])

#: By name: an annotation and a value. Each is stored as an argument and as a result.
KINDS = {
    "text": (str, 'naïve "ü" \\ \n 😀'),
    "large int": (int, 2**62 + 1),
    "float": (float, 0.1),
    "none": (int | None, None),
    "bytes": (bytes, b"\x00\xff\n"),
    "datetime": (datetime, MOMENT),
    "offset datetime": (datetime, MOMENT.astimezone(timezone(timedelta(hours=5, minutes=30)))),
    "naive datetime": (datetime, MOMENT.replace(tzinfo=None)),
    "date": (date, MOMENT.date()),
    "time": (time, time(23, 59, 1)),
    "timedelta": (timedelta, timedelta(days=2, microseconds=5)),
    "uuid": (UUID, UUID(int=2**100)),
    "decimal": (Decimal, Decimal("1.10")),
    "enum": (Size, Size.LARGE),
    "literal": (Literal["a", "b"], "b"),
    "path": (Path, Path("reports/may.csv")),
    "tuple": (tuple[int, str], (1, "a")),
    "set": (set[int], {1, 2, 3}),
    "int keys": (dict[int, list[date]], {1: [MOMENT.date()]}),
    "any": (Any, {"a": [1, 2.5, None, True, {"b": "c"}]}),
    "dataclass": (list[Visit], [Visit("/", MOMENT)]),
    "tagged structs": (list[Card | Cash], [Card("4242"), Cash(Decimal(5))]),
    "named tuple": (Point, Point(1, 2.0)),
    "typed dict": (Address, {"city": "Oslo", "since": MOMENT.date()}),
    "model": (Order, ORDER),
    "optional models": (dict[str, Order | None], {"a": ORDER, "b": None}),
    "pydantic type": (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a?b=1")),
    "pydantic constraint": (Annotated[int, pydantic.Field(gt=0)], 3),
}


def build(url, results=None, *, namespace="shop", upgraded=True):
    """Before the upgrade, the tasks that `hold` never return and the flaky ones always fail."""
    app = App(url, results=results, namespace=namespace, result_ttl=DECADES, visibility_timeout=2)
    shop = SimpleNamespace(app=app, runs=Counter(), received={}, order=defaultdict(list), most_at_once=Counter())
    running = Counter()

    def task(function=None, /, **options):
        if function is None:
            return lambda function: task(function, **options)
        # Stored tracebacks must not name the folders of the machine that wrote them.
        function.__code__ = function.__code__.replace(co_filename="shop.py")
        setattr(shop, function.__name__, app.task(name=f"shop.{function.__name__}", **options)(function))

    def note(*arguments):
        shop.runs[current().id] += 1
        shop.received[current().id] = arguments

    async def hold():
        if not upgraded:
            await asyncio.Event().wait()

    def echo_task(name, annotation):
        async def echo(value):
            note(value)
            return value

        echo.__annotations__ = {"value": annotation, "return": annotation}
        return app.task(name=f"shop.echo {name}")(echo)

    shop.task, shop.note, shop.hold, shop.echo_task, shop.upgraded = task, note, hold, echo_task, upgraded
    shop.echo = {name: echo_task(name, annotation) for name, (annotation, _) in KINDS.items()}

    @task
    async def add(x: int, y: int) -> int:
        note(x, y)
        return x + y

    @task
    async def total(numbers: list[int]) -> int:
        note(numbers)
        return sum(numbers)

    @task
    async def defaults(a: int, b: int = 5, at: datetime = MOMENT, *, size: Size = Size.LARGE) -> None:
        note(a, b, at, size)

    @task
    async def variadic(first: int, /, *days: date, flag: bool = False, **prices: Decimal) -> None:
        note(first, days, flag, prices)

    @task
    async def untyped(a, b=None, *rest, **more):
        note(a, b, rest, more)

    @task(raw=True)
    async def raw(data: list[Visit]) -> None:
        note(data)

    @task(store_result=False)
    async def unstored() -> int:
        note()
        return 1

    @task
    async def headers() -> dict[str, str]:
        note()
        return dict(current().headers)

    @task
    async def in_line(label: str) -> None:
        note(label)
        shop.order[current().queue].append(label)

    @task
    async def slow(x: int) -> int:
        note(x)
        current().progress({"done": 1, "of": 2})
        current().log("after the upgrade" if upgraded else "before the upgrade: ü")
        await hold()
        return x

    @task(backoff=Backoff.none())
    async def flaky(x: int) -> int:
        note(x)
        current().log(f"attempt {current().retries}")
        if not upgraded:
            raise ConnectionError(f"down at attempt {current().retries}")
        return x

    @task(backoff=Backoff.none())
    async def hopeless() -> None:
        note()
        raise ValueError("never works")

    @task
    async def rejected() -> None:
        raise Reject()

    @task
    async def unfollowed(x: int) -> int:
        """Its worker died after storing its result, and before releasing the next step."""
        note(x)
        return x

    if results is False:
        return shop

    @task(max_concurrency=1, limit_key="customer")
    async def one_at_a_time(customer: str, page: int) -> int:
        note(customer, page)
        shop.order[f"one at a time {customer}"].append(page)
        running[customer] += 1
        shop.most_at_once[customer] = max(shop.most_at_once[customer], running[customer])
        await hold()
        await asyncio.sleep(0.02)
        running[customer] -= 1
        return page

    @task(rate_limit="2/3s", limit_key="customer")
    async def metered(customer: str, page: int) -> int:
        note(customer, page)
        shop.order[f"metered {customer}"].append(page)
        return page

    @task(rate_limit="1/7300days", limit_key="customer")
    async def welcome(customer: str) -> None:
        note(customer)

    app.schedule("often", shop.headers.s(), every=2)
    app.schedule("flow", shop.add.s(1, 2) | shop.add.s(3), every=2, overlap=False)
    app.schedule("nightly", shop.add.s(0, 0), cron="30 2 * * mon-fri", tz="Europe/Berlin", missed="skip")
    if not upgraded:
        app.schedule("removed", shop.add.s(0, 1), cron="0 0 4 1 * *", missed="all", max_lateness=60)
    return shop
