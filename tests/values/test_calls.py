"""Decorators, data from outside, and annotations that cannot drive decoding."""

import functools
import inspect
import itertools
import json
import logging
import os
import sys
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, TypedDict, Unpack
from unittest import mock

import msgspec
import pydantic
import pytest
from dependency_injector import containers, providers
from dependency_injector.wiring import Provide, inject

from bullwork import InvalidArguments, InvalidResult
from bullwork.errors import UnknownParameter
from tests.values import decorators
from tests.values.decorators import Session
from tests.values.observing import observe
from tests.values.samples import Animal, Level, Pair, Patch, Splitting


@pytest.fixture
def app(make_app):
    return make_app(url="memory://")


def run(task, data):
    args, kwargs = task.parameters.decode(data if isinstance(data, bytes) else json.dumps(data).encode())
    return task.function(*args, **kwargs)


def as_job(task, *args, **kwargs):
    return run(task, task.parameters.encode(args, kwargs))


class Container(containers.DeclarativeContainer):
    greeting = providers.Object("Hello")


@inject
def greet(name: str, greeting: str = Provide[Container.greeting]):
    return f"{greeting} {name}"


@inject
async def greet_later(name: str, greeting: Annotated[str, Provide[Container.greeting]]):
    return f"{greeting} {name}"


@pytest.mark.parametrize("function", [greet, greet_later])
async def test_dependency_injector_supplies_what_the_caller_leaves_out(app, start_worker, function):
    container, task = Container(), app.task(function)
    container.wire(modules=[sys.modules[__name__]])
    try:
        jobs = [await task.adelay("Ann"), await task.adelay(name="Bob"), await task.adelay("Cy", greeting="Hi")]
        jobs.append(await app.asend(task.name, {"name": "Di"}))
        await start_worker(app)
        assert [await job.aget(30) for job in jobs] == ["Hello Ann", "Hello Bob", "Hi Cy", "Hello Di"]
    finally:
        container.unwire()


def test_a_partial_supplies_its_arguments(app):
    def report(title: str, day: date, *, copies: int):
        return title, day, copies

    task = app.task(functools.wraps(report)(functools.partial(report, "Sales", copies=2)))
    assert as_job(task, date(2030, 1, 31)) == run(task, {"day": "2030-01-31"}) == ("Sales", date(2030, 1, 31), 2)
    with pytest.raises(InvalidArguments, match="missing a required argument: 'day'"):
        as_job(task)


def test_mock_patch_appends_its_argument(app):
    @app.task
    @mock.patch("os.getlogin", return_value="ann")
    def whose(day: date, getlogin):
        return day, os.getlogin(), getlogin.call_count

    assert as_job(whose, date(2030, 1, 31)) == (date(2030, 1, 31), "ann", 1)
    assert whose.delay(date(2030, 1, 31)).info().data == {"day": "2030-01-31"}


@pytest.mark.parametrize("decorator", [decorators.session_first, decorators.session_first_indirectly])
async def test_a_supplied_first_parameter_leaves_the_others_their_names(app, start_worker, decorator):
    @app.task(limit_key="day", max_concurrency=1)
    @decorator
    def close(session: Session, day: date, again: bool = False):
        return f"{session} {day.year} {again}"

    @app.task
    def today() -> date:
        return date(2030, 1, 31)

    job = await close.adelay(today(), True)
    assert (await job.ainfo()).data == {"day": "2030-01-31", "again": True}
    assert close.parameters.key_of(close.parameters.decode(close.si(today()).data()), "day") == b'"2030-01-31"'
    flow = await (today.s() | close.s(again=True)).adelay()
    sent = await app.asend(close.name, {"day": "2030-01-31"})
    await start_worker(app)
    assert await job.aget(30) == close(today(), True)
    assert await flow.aget(30) == close(today(), again=True)
    assert (await sent.aget(30))[1] == "opened 2030 False"


def test_an_unannotated_parameter_may_be_supplied_by_a_decorator_that_cannot_be_read(app):
    @app.task
    @decorators.session_first_indirectly
    def close(session, day: date):
        return session, day

    assert as_job(close, date(2030, 1, 31)) == close(date(2030, 1, 31))


@pytest.mark.parametrize("name", ["spying", "session_if_absent", "session_first"])
def test_a_decorator_with_no_source_gets_the_same_call_and_the_same_names(app, name):
    namespace = {}
    exec(inspect.getsource(decorators), namespace)

    def first(session: Session, day: date, again: bool = False):
        return session, day, again

    def last(day: date, again: bool = False, session=None):
        return session, day, again

    function, day = first if name == "session_first" else last, date(2030, 1, 31)
    tasks = [app.task(name=f"t{n}")(each[name](function)) for n, each in enumerate((namespace, vars(decorators)))]
    for sender, worker in itertools.product(tasks, repeat=2):
        data = sender.parameters.encode((day,), {"again": True})
        assert json.loads(data) == {"day": "2030-01-31", "again": True}
        seen, result = run(worker, data)
        assert result == sender(day, again=True)[1]
        assert sender is not worker or seen == sender(day, again=True)[0]


def test_a_wrapper_may_supply_an_argument_by_way_of_another_function(app):
    def retried(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            def attempt(*args, **kwargs):
                return function(*args, **kwargs)

            return attempt(*args, session="opened", **kwargs)

        return wrapper

    @app.task
    @retried
    def close(day: date, session: str):
        return day, session

    assert as_job(close, date(2030, 1, 31)) == (date(2030, 1, 31), "opened")


def test_a_decorator_may_change_the_result(app):
    def count(n: int) -> int:
        return n

    parameters = app.task(name="wrapped")(decorators.spying(count)).parameters
    for value in (1, {"data": 1}, [date(2030, 1, 31)]):
        assert parameters.decode_result(parameters.encode_result(value)) == value
    for each, value in ((parameters, object()), (app.task(count).parameters, {"data": 1})):
        with pytest.raises(InvalidResult):
            each.encode_result(value)


def test_a_wrapper_with_a_signature_of_its_own_and_a_decorated_method(app):
    def for_user(function):
        @functools.wraps(function)
        def wrapper(day, *, user="ann"):
            return function(user.title(), day)

        return wrapper

    @app.task
    @for_user
    def report(name: str, day: date):
        return name, day

    class Shop:
        @decorators.spying
        def open(self, day: date, hours: int = 8):
            return day, hours

    day, method = date(2030, 1, 31), app.task(Shop().open)
    assert as_job(report, day, user="bob") == ("Bob", day)
    assert as_job(method, day=day)[1] == (day, 8)
    with pytest.raises(InvalidArguments, match="missing a required argument: 'day'"):
        report.delay()


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        logging.getLogger("shop").info("%s %s %s", function.__name__, args, kwargs)
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("decorator", [logged, decorators.spying, decorators.session_if_absent])
@pytest.mark.parametrize(
    ("args", "kwargs", "complaint"),
    [
        ((1,), {}, "missing a required argument: 'count'"),
        ((1, 2, 3), {}, "too many positional arguments"),
        ((1, 2), {"count": 2}, "multiple values"),
        ((1,), {"cuont": 2}, "Did you mean 'count'"),
        ((1, "2"), {}, "Expected `int`, got `str`"),
    ],
)
def test_a_plainly_wrong_call_is_refused_through_a_decorator(app, decorator, args, kwargs, complaint):
    @app.task
    @decorator
    def repeat(x: int, count: int, *, session=None): ...

    with pytest.raises(InvalidArguments, match=complaint):
        repeat.delay(*args, **kwargs)


def test_data_by_name_goes_by_position_up_to_the_first_omitted_argument(app):
    @app.task
    @decorators.spying
    def take(a, b=2, c=3): ...

    @app.task
    def gaps(a=1, b=2, /, c=3, *rest):
        return a, b, c, rest

    assert run(take, {"b": 5, "a": 4}) == take(4, 5)
    assert run(app.task(greet), {"name": "Ann", "greeting": "Hi"}) == "Hi Ann"
    assert run(take, {"a": 4, "c": 6}) == take(4, c=6)
    assert [run(gaps, {"b": 5}), run(gaps, {"rest": [7]})] == [(1, 5, 3, ()), (1, 2, 3, (7,))]


def test_arguments_keep_their_names_when_the_parameters_are_reordered(app):
    before = app.task(name="before")(logged(lambda a, b, c: None))
    after = app.task(name="after")(logged(lambda b, a, c: (a, b, c)))
    assert run(after, before.parameters.encode((1, 2), {"c": 3})) == (1, 2, 3)


def test_limit_keys_do_not_depend_on_how_a_value_was_passed(app):
    @app.task(limit_key="size", max_concurrency=1)
    @logged
    def resize(name: str, size: float = 1.0): ...

    calls = [(("a",), {}), (("a", 1), {}), (("a",), {"size": 1.0}), ((), {"size": 1, "name": "a"})]
    parameters = resize.parameters
    assert {parameters.key_of(parameters.decode(parameters.encode(*call)), "size") for call in calls} == {b"1.0"}


@dataclass(frozen=True)
class Account:
    id: int
    region: str = "eu"


@pytest.mark.parametrize(
    ("annotation", "one", "same", "other"),
    [
        (Account, '{"id":1,"region":"eu"}', '{"id":1}', '{"id":1,"region":"us"}'),
        (list[Account], '[{"region":"eu","id":1}]', '[{"id":1}]', '[{"id":2}]'),
        (Decimal, '"1.0"', '"1.00"', '"1.0000000000000000000000000000000001"'),
        (dict[str, Decimal], '{"a":"10","b":"2"}', '{"b":"2.0","a":"1e1"}', '{"a":"1","b":"2"}'),
        (datetime, '"2030-01-01T00:00:00Z"', '"2030-01-01T01:00:00+01:00"', '"2030-01-01T00:00:00+01:00"'),
    ],
)
def test_equal_values_have_one_limit_key(app, annotation, one, same, other):
    def sync(key): ...

    sync.__annotations__["key"] = annotation
    parameters = app.task(limit_key="key", max_concurrency=1)(sync).parameters
    keys = [parameters.key_of(parameters.decode(f'{{"key":{text}}}'.encode()), "key") for text in (one, same, other)]
    assert keys[0] == keys[1] != keys[2]


class Extras(TypedDict, total=False):
    size: int


def test_only_an_unknown_parameter_is_told_apart_from_other_bad_data(app):
    @app.task
    def plain(x: int): ...

    @app.task
    @logged
    def decorated(x: int): ...

    @app.task
    def typed(x: int, **extras: Unpack[Extras]): ...

    for task in (plain, decorated, typed):
        for data in ({"x": 1, "added": 2}, {"renamed": 1}, {"x": "changed", "added": 2}):
            with pytest.raises(UnknownParameter):
                run(task, data)
        for data in ({}, {"x": "one"}, [1], b"{", b""):
            with pytest.raises(InvalidArguments) as refusal:
                run(task, data)
            assert not isinstance(refusal.value, UnknownParameter)


def test_send_and_workers_take_whole_floats_for_ints(app):
    @app.task
    def take(n: int, ids: list[int | None], pair: Pair, level: Level, one: Literal[1], any: Any, **more: int):
        return observe([n, ids, pair, level, one, any, more])

    data = {"n": 1.0, "ids": [-2e3, None, 0.0], "pair": [1.0, "a"], "level": 3.0, "one": 1.0, "any": 1.0, "z": 4.0}
    expected = take(1, [-2000, None, 0], Pair(1.0, "a"), Level.HIGH, 1, 1.0, z=4)
    assert run(take, data) == run(take, app.encode_data(take.name, data)) == expected
    assert app.encode_data(take.name, data).startswith(b'{"n":1,"ids":[-2000,null,0],"pair":[1.0,')
    for text in ("1.5", "9007199254740993.0", "1.00000000000000000001", "1e-400", "1e99999999999999999999"):
        with pytest.raises(InvalidArguments):
            run(take, json.dumps(data).replace('"n": 1.0', f'"n": {text}').encode())


@pytest.mark.parametrize("annotation", [date, datetime, timedelta, Annotated[date, pydantic.Field()]])
@pytest.mark.parametrize("bad", ["31/01/2030", [1]])
def test_a_bad_date_is_shown_a_good_one(app, annotation, bad):
    def remind(when): ...

    remind.__annotations__["when"] = annotation
    task = app.task(remind)
    with pytest.raises(InvalidArguments, match=r"Write a .* like") as refusal:
        app.send(task.name, {"when": bad})
    app.send(task.name, {"when": str(refusal.value).split('"')[-2]})


def test_only_an_instance_is_spared_its_validators(app):
    @app.task
    def take(value: Splitting) -> Splitting: ...

    data = json.loads(take.parameters.encode((Splitting(Tags="a"),), {}))
    for attempt in (lambda: run(take, data), lambda: app.send(take.name, data), lambda: take.delay(**data)):
        with pytest.raises(InvalidArguments, match="validating it raised AttributeError"):
            attempt()
    with pytest.raises(InvalidArguments):
        take.delay(msgspec.Raw(json.dumps(data["value"]).encode()))
    with pytest.raises(InvalidResult):
        take.parameters.encode_result(data["value"])


def test_send_takes_typed_values_and_json_alike(app):
    @app.task
    def take(patch: Patch | None = None, day: date | None = None, ids: tuple[int, ...] = ()):
        return observe([patch, day, ids])

    assert run(take, app.encode_data(take.name, {"patch": Patch(name="Ann")})) == take(Patch(name="Ann"))
    mixed = app.encode_data(take.name, {"day": "2030-01-31", "ids": (1,)})
    assert run(take, mixed) == take(None, date(2030, 1, 31), (1,))


MODULE = """
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, LiteralString

if TYPE_CHECKING:
    from shop import Order

@app.task
def task(order: Order, price: Decimal, late: Late, nested: Nested = None, text: LiteralString = "") -> Order:
    return order, price, late, nested, text

early = task.si(1, Decimal(1), None)

@dataclass
class Late:
    x: int

@dataclass
class Nested:
    order: Order
"""


@pytest.mark.parametrize("future", ["from __future__ import annotations", *[""] * (sys.version_info >= (3, 14))])
async def test_each_annotation_is_judged_alone_and_as_late_as_possible(app, start_worker, monkeypatch, future):
    module = type(sys)("judged")
    monkeypatch.setitem(sys.modules, "judged", module)
    module.app = app
    exec(future + MODULE, vars(module))
    task, call = module.task, ({"id": 1}, Decimal("1.10"), module.Late(1), None, "text")
    assert as_job(task, *call) == call
    with pytest.raises(InvalidArguments, match=r"annotation of 'order' cannot be used.*'Order' is not defined"):
        task.delay(Animal("Rex"), *call[1:])
    with pytest.raises(InvalidArguments, match="Expected `decimal`"):
        task.delay(1, None, module.Late(1))
    flow = await (task.si(*call) | task.s(*call[1:])).adelay()
    await start_worker(app)
    assert (await flow.aget(30))[1:3] == [Decimal("1.10"), {"x": 1}]
