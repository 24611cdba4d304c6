"""Which arguments count as the same in a later run of a job."""

import dataclasses
import threading
from datetime import date
from types import SimpleNamespace

import msgspec
import pydantic
import pytest

from bullwork.durable import digests


@pytest.fixture
def digest(app):
    step = app.step(lambda value, added=1: None)
    return lambda value, **more: digests.of_arguments(step.definition, {"value": value, **more})


def _dataclass(**fields):
    made = {list: dataclasses.field(default_factory=list)}
    return dataclasses.make_dataclass("Order", [("id", int), *[(k, object, made.get(v, v)) for k, v in fields.items()]])


def _struct(**fields):
    return msgspec.defstruct("Order", ["id", *[(k, object, [] if v is list else v) for k, v in fields.items()]])


def _model(**fields):
    made = {list: pydantic.Field(default_factory=list)}
    return pydantic.create_model("Order", id=(int, ...), **{k: (object, made.get(v, v)) for k, v in fields.items()})


@pytest.mark.parametrize("define", [_dataclass, _struct, _model])
def test_a_deploy_may_add_a_field_or_a_parameter_with_a_default(digest, define):
    old, new = define(), define(currency="EUR", notes=list)
    assert digest([old(id=1)]) == digest([new(id=1)], added=1)
    others = [digest([new(id=2)]), digest([new(id=1, currency="USD")]), digest([new(id=1, notes=[0])])]
    assert len({digest([old(id=1)]), digest([old(id=1)], added=2), *others}) == 5


def test_the_same_goes_for_an_enqueue(app):
    def digest(kind, id):
        def ship(order): ...

        ship.__annotations__["order"] = kind
        app.tasks.clear()
        task = app.task(name="ship")(ship)
        return digests.of_calls(app.tasks, [("ship", task.parameters.encode((kind(id),), {}))])

    assert digest(_dataclass(), 1) == digest(_dataclass(currency="EUR"), 1) != digest(_dataclass(), 2)


def test_values_are_told_apart_and_resources_are_not(digest):
    values = [1, "1", [1, 2], [2, 1], {1: 2}, {1: 3}, {(1, 2): 3}, {1, "a"}, date(2030, 1, 1), "\ud800", "\ud801"]
    values += [SimpleNamespace(pk=5), SimpleNamespace(pk=6)]
    assert len(set(map(digest, values))) == len(values)
    looped = []
    looped.append(looped)
    assert digest(threading.Lock()) == digest(object()) == digest(looped)
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})


def test_a_row_of_sqlalchemy_counts_by_its_primary_key(digest):
    from sqlalchemy import orm

    class Base(orm.DeclarativeBase): ...

    class User(Base):
        __tablename__ = "users"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        name: orm.Mapped[str]

    rows = [User(id=1, name="old"), User(id=1, name="new"), User(id=2, name="old")]
    for row in rows:
        orm.make_transient_to_detached(row)
    assert digest(rows[0]) == digest(rows[1]) != digest(rows[2])
