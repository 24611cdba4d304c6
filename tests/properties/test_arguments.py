"""A task's arguments, decoded from anything and encoded from anything."""

import dataclasses
import datetime
import decimal
import enum
import uuid
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bullwork import App, InvalidArguments
from tests.properties.strategies import any_bytes, as_json, json_values, objects_with

app = App("memory://")


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    a: int
    b: float = 0.0


class Order(msgspec.Struct):
    a: list[Point]
    b: bytes = b""


@app.task
def untyped(a, b=None): ...
@app.task
def plain(a: int, b: str | None = None, *, c: float = 0.0): ...
@app.task
def rich(a: datetime.datetime | None = None, b: decimal.Decimal | None = None, c: uuid.UUID | None = None): ...
@app.task
def nested(a: Order | None = None, b: dict[int, tuple[int, ...]] | None = None, c: Colour = Colour.RED): ...
@app.task
def variadic(*a: int, **rest: list[str]): ...
@app.task(raw=True)
def raw(data): ...


each_task = pytest.mark.parametrize("task", [untyped, plain, rich, nested, variadic, raw], ids=lambda task: task.name)


@each_task
@settings(max_examples=150)
@given(data=any_bytes | as_json(objects_with("a", "b", "c", "d", values=json_values | objects_with("a", "b", "1"))))
def test_any_bytes_decode_to_a_call_that_binds_or_are_refused_in_words_that_can_be_stored(task, data):
    try:
        args, kwargs = task.parameters.decode(data)
    except InvalidArguments as error:
        assert task.name.encode() in str(error).encode()
    else:
        assert task.function(*args, **kwargs) is None


python_values = st.recursive(
    json_values | st.binary(max_size=4) | st.datetimes() | st.decimals() | st.uuids(),
    lambda inner: st.tuples(inner) | st.dictionaries(st.integers(), inner, max_size=2) | st.frozensets(st.integers()),
    max_leaves=4,
)


@each_task
@settings(max_examples=100)
@given(value=python_values)
def test_any_value_arrives_equal_or_is_refused_when_it_is_sent(task, value):
    data = None
    with suppress(InvalidArguments):
        data = task.parameters.encode((value,), {})
    assert data is None or task.parameters.decode(data)[0][0] == value
