"""The quick ways give what the full proof gives."""

import dataclasses
import json
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import attrs
import msgspec
import pytest

from bullwork import InvalidArguments, InvalidResult
from bullwork.serialization import json_text, notes
from bullwork.serialization.kept import Kept
from tests.values.observing import observe
from tests.values.samples import NOON, SAMPLES, Access, Animal, Box, Colour, Level, Pair, Parcel, Patch, UserId
from tests.values.test_values import taking


@dataclasses.dataclass
class Folder:
    name: str
    folders: list["Folder"]
    owner: Animal | None = None


class Get(msgspec.Struct, tag=True, omit_defaults=True):
    size: float = 0.0


class Put(msgspec.Struct, tag=True):
    size: Annotated[int, msgspec.Meta(gt=0)]


class Row(TypedDict):
    id: int
    day: NotRequired[date]


@attrs.define
class Order:
    count: int = attrs.field(validator=attrs.validators.gt(0))


COMMON = [
    (Literal["a", 1, None], "a"),
    (UserId, 1),
    (Annotated[int, "an id"], 1),
    (Colour | None, Colour.RED),
    (Access, Access.READ | Access.WRITE),
    (timedelta, timedelta(-1, 0, 1)),
    (tuple[int, str], (1, "a")),
    (tuple[Level, ...], (Level.HIGH,)),
    (set[int], {1, 2}),
    (Pair, Pair(1.5, "a")),
    (Row, {"day": NOON.date(), "id": 1}),
    (dict[int, Decimal], {1: Decimal("1.0")}),
    (dict, {"a": [1, {"b": 1.5}]}),
    (Folder, Folder("a", [Folder("b", [], Animal("Rex"))])),
    (Get | Put, Get()),
    (Box, Box(1.5, ["a"])),
    (Parcel, Parcel(1.5, NOON)),
]


def nearly_common():
    labelled, changed = Animal("Rex"), Order(1)
    labelled.label = "a"
    object.__setattr__(changed, "count", 0)
    yield from (True, 1.0, 0, "b", (1,), (1, "a", 2), {1.0}, {True}, {"id": 1, "other": 2}, {"day": NOON.date()})
    yield from ({"1": Decimal(1)}, {"a": [(1,)]}, {"a": [{1: 2}]}, {"a": [float("nan")]}, {"a": [b""]}, [Level.HIGH])
    yield from (Folder("a", [Folder("b", ())]), Folder("a", [], labelled), Get(0), Put(0), changed)


@pytest.mark.parametrize(("annotation", "value"), COMMON, ids=lambda each: type(each).__name__)
def test_common_values_need_no_proof(annotation, value):
    assert Kept.under(annotation).has(value)


def test_a_value_that_skips_the_proof_comes_back_the_same_from_its_json():
    values = [*(value for _, each in SAMPLES for value in each), *(value for _, value in COMMON), *nearly_common()]
    others = [Order, Annotated[int, msgspec.Meta(gt=0)], dict[Annotated[str, msgspec.Meta(min_length=2)], Any]]
    for written in (*(each for each, _ in (*SAMPLES, *COMMON)), *others):
        annotation = taking(written).hints.usable.get("value", Any)
        for value in filter(Kept.under(annotation).has, values):
            arrived = json_text.decode(json_text.encode(value), json_text.decoder(annotation))
            assert observe(arrived) == observe(value), annotation


def test_a_value_that_contains_itself_is_refused_after_one_that_does_not():
    parameters, folder = taking(Folder), Folder("a", [])
    parameters.encode((folder,), {})
    folder.folders.append(folder)
    with pytest.raises(InvalidArguments, match="contains itself"):
        parameters.encode((folder,), {})
    with pytest.raises(InvalidResult, match="contains itself"):
        parameters.encode_result(folder)


def test_calls_with_the_same_notes_share_no_values():
    parameters = taking(Patch)
    datas = [parameters.encode((Patch(name=name),), {}) for name in "ab"]
    assert notes.detach(datas[0])[1] is notes.detach(datas[1])[1]
    first = parameters.decode(datas[0])[0][0]
    first.email = "a@b"
    assert observe(parameters.decode(datas[1])[0][0]) == observe(Patch(name="b"))
    assert json.loads(datas[1]) == {"value": {"name": "b"}}


def test_a_long_list_of_objects_is_judged_as_each_of_them_is():
    odd = [Folder("a", ()), Get(0), Box(1, ["a"]), *nearly_common()]
    odd.append(nameless := Animal("Rex"))
    nameless.other = vars(nameless).pop("name")
    for usual in (Folder("a", []), Animal("Rex"), Get(), Box(1.5, ["a"])):
        one, many = Kept.under(type(usual)), Kept.under(list[type(usual)])
        for value in (usual, *odd):
            assert many.has([usual] * 9 + [value]) == one.has(value), value


@pytest.mark.parametrize("leaf", ["", "[[{", "\\", '"]]', '\\"', {"": ""}])
def test_only_brackets_outside_strings_count_towards_the_depth(leaf):
    value = leaf
    for level in range(json_text.MAX_DEPTH - isinstance(leaf, dict)):
        value = [leaf if level else "", value, ""] if level % 2 else {"": value, "]": "["}
    json_text.encode(value)
    with pytest.raises(json_text.CodecError, match="too deeply"):
        json_text.encode([[], value])
