"""Objects as applications write them, with more in them than their fields."""

import dataclasses
import json
import logging
import threading
from collections import defaultdict
from typing import Generic, Literal, TypeVar

import numpy
import pydantic
import pytest

from bullwork import InvalidArguments
from tests.values.observing import observe
from tests.values.samples import Event, Fish, Home, Patch
from tests.values.test_values import arriving, taking

T = TypeVar("T")


def round_trip(annotation, value):
    parameters = taking(annotation)
    return parameters.decode(parameters.encode((value,), {}))[0][0]


@dataclasses.dataclass
class Wrapped(Generic[T]):
    item: T


@dataclasses.dataclass
class Series:
    points: list[int]

    def __post_init__(self):
        self.array, self.on_change, self.client = numpy.array(self.points), self.__repr__, None


@dataclasses.dataclass
class Node:
    weight: float
    children: list["Node"]

    def __post_init__(self):
        self.parent = None
        for child in self.children:
            child.parent = self


class Service(pydantic.BaseModel):
    name: str
    _lock: threading.Lock = pydantic.PrivateAttr(default_factory=threading.Lock)
    _logger: logging.Logger = pydantic.PrivateAttr(default_factory=lambda: logging.getLogger("shop"))


def test_an_instance_of_a_generic_dataclass_arrives():
    assert round_trip(Wrapped[int], Wrapped[int](1)) == Wrapped(1)


def test_an_object_arrives_without_the_helpers_that_it_was_given():
    series = Series([1, 2])
    series.client, series._cache, series.note = object(), {"a": object()}, "kept"
    arrived = round_trip(Series, series)
    assert (arrived, list(arrived.array), arrived.client, arrived.note) == (series, [1, 2], None, "kept")
    assert arrived.on_change.__self__ is arrived


def test_an_attribute_that_hides_a_method_is_refused():
    with pytest.raises(InvalidArguments, match="attribute 'copy' that would be lost"):
        round_trip(Patch, Patch().model_copy(update={"copy": 1}))


def test_a_model_keeps_an_attribute_that_is_not_its_field_and_may_have_a_dump_of_its_own():
    class Odd(Patch):
        def model_dump(self, **options):
            raise NotImplementedError

    assert round_trip(Odd, Odd().model_copy(update={"label": "a"})).label == "a"


def test_a_tree_whose_children_know_their_parent_arrives():
    tree = Node(1, [Node(number, []) for number in range(2000)])
    arrived = round_trip(Node, tree)
    assert repr(arrived) == repr(tree)
    assert all(child.parent is arrived for child in arrived.children)
    assert round_trip(Node, tree.children[0]) == tree.children[0]


def test_a_model_makes_its_own_lock_and_logger():
    service = Service(name="a")
    arrived = round_trip(Service, service)
    assert (arrived.name, arrived._logger) == ("a", service._logger)
    assert arrived._lock is not service._lock


def test_a_defaultdict_with_a_factory_of_its_own_arrives_as_the_dict_that_was_asked_for():
    counts = defaultdict(lambda: defaultdict(int))
    counts["a"]["b"] += 1
    assert observe(arriving(dict[str, dict[str, int]], counts)) == observe({"a": defaultdict(int, b=1)})


class Update(pydantic.BaseModel):
    kind: Literal["update"] = "update"
    active: bool = True
    tags: list[str] = pydantic.Field(default_factory=list)
    patches: dict[str, list[Patch]] = {}
    patch: Patch | None = None


@pytest.mark.parametrize(
    "value",
    [Patch(name="Ann"), Update(kind="update", patch=Patch(email=None), patches={"a": [Patch(), Patch(name="Ann")]})],
)
def test_unset_fields_stay_unset_when_the_json_is_sent_again(make_app, value):
    def update(change): ...

    update.__annotations__["change"] = type(value)
    app = make_app(url="memory://")
    task = app.task(update)
    data = task.delay(value).info().data
    assert data == {"change": value.model_dump(exclude_unset=True)}
    assert observe(task.parameters.decode(app.encode_data(task.name, data))[0][0]) == observe(value)


def test_an_unset_field_is_stored_if_the_worker_could_not_make_its_value():
    def stored(value):
        return json.loads(taking(type(value)).encode((value,), {}))["value"]

    update = Update()
    update.tags.append("changed in place")
    assert stored(update) == {"kind": "update", "tags": ["changed in place"]}
    assert stored(Event()).keys() == {"id", "at"}
    assert stored(Home(pet=Fish())) == {"pet": {"kind": "fish"}}


def test_models_that_only_their_unset_fields_tell_apart_arrive():
    class Mail(pydantic.BaseModel):
        address: str = ""

    class Phone(pydantic.BaseModel):
        number: str = ""

    assert observe(arriving(Mail | Phone, Phone())) == observe(Phone())
