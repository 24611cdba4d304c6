"""Arguments and results arrive equal, or are refused where they are sent."""

import dataclasses
import enum
import math
import types
import uuid
from collections import Counter, OrderedDict
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, Unpack
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

from bullwork import InvalidArguments, JobFailed, current


@dataclasses.dataclass
class Point:
    x: int
    when: datetime


@dataclasses.dataclass(eq=False)
class Incomparable:
    x: int


class Order(msgspec.Struct):
    items: list[Point]


class Customer(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")
    since: date
    balance: Decimal


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Colour(enum.Enum):
    RED = "red"


class Pair(NamedTuple):
    left: int
    right: str


NOW = datetime(2027, 1, 1, 12, 0, 0, 123456, tzinfo=UTC)
CUSTOMER = Customer(fullName="Zoë", since=date(2020, 2, 29), balance=Decimal("1.10"))


@pytest.fixture
def app(make_app):
    return make_app(url="memory://")


def echo_of(app, annotation, **options):
    def echo(value):
        return value

    echo.__annotations__ = {"value": annotation, "return": annotation}
    return app.task(name="echo", **options)(echo)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Point, Point(1, NOW)),
        (Order, Order([Point(1, NOW)])),
        (Customer, CUSTOMER),
        (list[Customer] | None, [CUSTOMER]),
        (datetime, NOW),
        (datetime, NOW.replace(tzinfo=None)),
        (timedelta, timedelta(days=1, microseconds=1)),
        (uuid.UUID, uuid.UUID(int=7)),
        (Decimal, Decimal("0.10000000000000000001")),
        (Colour, Colour.RED),
        (bytes, bytes(range(256))),
        (dict[int, str], {1: "a"}),
        (tuple[int, str], (1, "a")),
        (Pair, Pair(1, "a")),
        (set[int], {1, 2}),
        (Path, Path("a/b")),
        (Literal["a", "b"], "b"),
        (int, 2**70),
        (Any, {"nested": [1, 2.5, None, True, '☃ " \\ \x00', [], {}]}),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("raw", [False, True])
async def test_annotated_values_arrive_as_themselves_both_ways(app, start_worker, annotation, value, raw):
    job = await echo_of(app, annotation, raw=raw).adelay(value)
    await start_worker(app)
    result = await app.job(job.id).aget(30)
    assert (result, type(result)) == (value, type(value))


def test_values_without_equality_or_at_an_ambiguous_hour_are_accepted(app):
    ambiguous = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))

    @app.task
    def take(thing: Incomparable, at: datetime): ...

    assert take.delay(Incomparable(1), ambiguous).info().data == {"thing": {"x": 1}, "at": "2026-10-25T02:30:00+01:00"}


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("annotation", "value", "complaint"),
    [
        (float, math.nan, "NaN"),
        (float | None, math.inf, "NaN or an infinity"),
        (Any, {"a": [math.nan]}, r"\$.value.a\[0\]` is NaN"),
        (Any, NOW, "datetime .* would arrive as the str"),
        (Any, {1: "a"}, "would arrive as"),
        (Any, b"bytes", "bytes .* would arrive as the str"),
        (Any, Point(1, NOW), "Point .* would arrive as the dict"),
        (Any, object(), "object cannot be stored as JSON"),
        (Login, Login(password="hunter2"), r"password` is a secret, which would be stored in clear"),
        (int, "1", r"Expected `int`, got `str` - at `\$.value`"),
        (int, 1.0, "Expected `int`, got `float`"),
        (bool, 1, "Expected `bool`, got `int`"),
        (Point, Point("one", NOW), r"at `\$.value.x`"),
        (Customer, {"since": 1}, "fullName"),
        (Annotated[int, msgspec.Meta(gt=0)], 0, ">= 1"),
        (str, "\ud800", "surrogates"),
        (str, "x" * 2**24, "the limit is 16 MiB"),
        (Any, nested(100), "the limit is 100 levels"),
        (Any, nested(100_000), "the limit is 100 levels"),
        (Any, circular(), "contains itself"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and value.isascii() else "",
)
def test_what_would_not_arrive_equal_is_refused_and_nothing_is_stored(app, annotation, value, complaint):
    with pytest.raises(InvalidArguments, match=complaint) as refusal:
        echo_of(app, annotation).delay(value)
    assert "hunter2" not in str(refusal.value)
    assert app.queue().counts()["pending"] == 0


def test_depth_counts_structure_and_not_brackets_in_text(app):
    echo = echo_of(app, Any)
    assert echo.delay(nested(99)).info().data == {"value": nested(99)}
    text = '\\"[{' * 500 + "\\"
    assert echo.delay([text, text]).info().data == {"value": [text, text]}


def test_data_is_one_object_of_arguments_by_name(app):
    @app.task
    def add(x: int, y: int = 1): ...

    stored = [add.delay(2, 3), add.delay(2, y=3), add.delay(2)]
    assert [job.info().data for job in stored] == [{"x": 2, "y": 3}, {"x": 2, "y": 3}, {"x": 2}]


async def test_every_kind_of_parameter_works(app, start_worker):
    @app.task
    def take(self, /, b=[], *rest: Colour, flag: int = None, **more: date) -> str:  # noqa: B006, RUF013
        return repr((self, b, rest, flag, more))

    await start_worker(app)
    for args, kwargs in (((1,), {}), ((1, [2], Colour.RED), {"flag": None, "day": date(2027, 1, 1)})):
        assert await (await take.adelay(*args, **kwargs)).aget(30) == take(*args, **kwargs)


@pytest.mark.parametrize(
    ("args", "kwargs", "complaint"),
    [
        ((1,), {}, "missing a required argument: 'count'"),
        ((1, 2, 3), {}, "too many positional arguments"),
        ((1,), {"cuont": 2}, "no parameter 'cuont'. Did you mean 'count'"),
    ],
)
def test_a_call_that_does_not_fit_names_the_signature(app, args, kwargs, complaint):
    @app.task(name="repeat")
    def repeat(x: int, count: int): ...

    with pytest.raises(InvalidArguments, match=rf"repeat\(x: int, count: int\): .*{complaint}"):
        repeat.delay(*args, **kwargs)


def test_send_checks_the_data_of_a_known_task_in_either_form(app):
    @app.task(name="remind")
    def remind(when: datetime): ...

    for when in (NOW, "2027-01-01T12:00:00.123456Z"):
        assert app.send(" remind ", {"when": when}).info().data == {"when": "2027-01-01T12:00:00.123456Z"}
    with pytest.raises(InvalidArguments, match="Did you mean 'when'"):
        app.send("remind", {"wen": "x"})
    assert [app.send("elsewhere", data).info().data for data in ([1], 0, None)] == [[1], 0, None]
    with pytest.raises(InvalidArguments, match="datetime"):
        app.send("elsewhere", {"when": NOW})


@pytest.mark.parametrize(
    ("annotation", "value", "complaint"),
    [
        (Any, object(), "object cannot be stored"),
        (float, math.nan, "NaN"),
        (int, "five", "Expected `int`, got `str`"),
        (Any, Login(password="hunter2"), "stored in clear"),
        (str, "x" * 2**24, "the limit is 16 MiB"),
    ],
    ids=["object", "nan", "mistyped", "secret", "oversize"],
)
async def test_a_result_that_cannot_be_stored_fails_the_job_without_a_retry(
    app, start_worker, annotation, value, complaint
):
    def produce():
        assert current().retries == 0
        return value

    produce.__annotations__["return"] = annotation
    job = await app.task(retries=3)(produce).adelay()
    await start_worker(app)
    with pytest.raises(JobFailed, match=f"InvalidResult: .*{complaint}"):
        await job.aget(30)
    assert (await job.ainfo()).retries == 0


def test_an_annotation_may_be_defined_after_its_task(app):
    @app.task
    def early(thing: "DefinedLater"): ...  # noqa: F821

    with pytest.raises(InvalidArguments, match="'DefinedLater' is not defined"):
        early.delay(Incomparable(1))
    globals()["DefinedLater"] = Incomparable
    try:
        assert early.delay(Incomparable(1)).info().data == {"thing": {"x": 1}}
    finally:
        del globals()["DefinedLater"]


class Cat(pydantic.BaseModel):
    lives: int


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Cat | Customer, CUSTOMER),
        (list[Cat | str | None], [Cat(lives=9), "stray", None]),
        (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
        (pydantic.PositiveInt | None, 3),
        (Iterable[datetime], [NOW]),
        (Counter[str], Counter("aab")),
        (OrderedDict[int, datetime], OrderedDict({2: NOW, 1: NOW})),
    ],
)
async def test_pydantics_annotations_and_common_collections_arrive_as_themselves(app, start_worker, annotation, value):
    echo = echo_of(app, annotation)
    await start_worker(app)
    arrived = await (await echo.adelay(value)).aget(10)
    assert (type(arrived), arrived) == (type(value), value)


@pytest.mark.parametrize("annotation", [pydantic.PositiveInt, Annotated[int, pydantic.Field(gt=0)] | None])
def test_pydantics_constraints_on_a_parameter_hold(app, annotation):
    echo = echo_of(app, annotation)
    with pytest.raises(InvalidArguments, match="greater than 0"):
        echo.delay(-1)
    with pytest.raises(InvalidArguments, match="greater than 0"):
        app.send("echo", {"value": -1})


def test_an_option_given_as_an_argument_is_pointed_to_using(app):
    with pytest.raises(InvalidArguments, match=r"using\(countdown="):
        echo_of(app, int).delay(1, countdown=5)


class Extras(TypedDict, total=False):
    when: datetime


async def test_keywords_can_be_typed_one_by_one(app, start_worker):
    @app.task
    def year(**extras: Unpack[Extras]) -> int:
        return extras["when"].year

    with pytest.raises(InvalidArguments):
        await year.adelay(wen=1)
    await start_worker(app)
    assert await (await year.adelay(when=NOW)).aget(10) == 2027


def test_an_annotation_may_name_a_module_that_is_still_being_imported(app, monkeypatch):
    models = types.ModuleType("models")
    monkeypatch.setitem(globals(), "models", models)
    echo = echo_of(app, "models.Point")
    with pytest.raises(InvalidArguments, match="has no attribute 'Point'"):
        echo.delay(Point(1, NOW))
    models.Point = Point
    assert echo.delay(Point(1, NOW)).info().data["value"]["x"] == 1
