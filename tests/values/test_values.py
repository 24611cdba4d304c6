"""Values that arrive as their standard type, values that are refused, and results."""

import dataclasses
import json
import math
import threading
import uuid
from collections import defaultdict
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

import django.conf
import freezegun
import numpy
import pydantic.v1
import pytest
from django.template import Context, Engine
from django.utils.datastructures import MultiValueDict
from django.utils.functional import lazystr

from bullwork import InvalidArguments, InvalidResult
from bullwork.serialization import codec
from bullwork.serialization.parameters import Parameters
from tests.values.observing import observe
from tests.values.samples import BERLIN, NOON, Animal, Cat, Colour, Event, Patch, Slug, Status


def taking(annotation):
    def echo(value): ...

    echo.__annotations__ = {"value": annotation, "return": annotation}
    return Parameters("echo", echo, raw=False)


def arriving(annotation, value):
    parameters = taking(annotation)
    first, again = (parameters.decode(parameters.encode((value,), {}))[0][0] for _ in range(2))
    assert observe(first) == observe(again)
    return first


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (str, Slug("a"), "a"),
        (str, lazystr("later"), "later"),
        (Any, {Slug("key"): [lazystr("later")]}, {"key": ["later"]}),
        (int, numpy.int64(2**62), 2**62),
        (list[int], [numpy.uint8(1)], [1]),
        (dict[int, bool], {numpy.int32(1): numpy.True_}, {1: True}),
        (float, numpy.float64(0.1), 0.1),
        (float, numpy.float32(0.5), 0.5),
        (float, numpy.int64(1), 1),
        (Any, numpy.str_("a"), "a"),
        (Animal, Animal(lazystr("Rex"), numpy.float32(2)), Animal("Rex", 2.0)),
        (Status, "paid", Status.PAID),
    ],
    ids=lambda each: type(each).__name__,
)
def test_what_stands_for_a_standard_value_arrives_as_one(annotation, value, expected):
    assert observe(arriving(annotation, value)) == observe(expected)


def test_a_rendered_template_arrives_as_text():
    if not django.conf.settings.configured:
        django.conf.settings.configure()
    rendered = Engine().from_string("Hello {{ name }}").render(Context({"name": "<Ann>"}))
    assert type(rendered) is not str
    assert observe(arriving(str, rendered)) == observe("Hello &lt;Ann&gt;")


def test_frozen_times_arrive_while_time_is_frozen_and_afterwards():
    early = taking(tuple[datetime, datetime, date])
    with freezegun.freeze_time("2030-01-31 09:00"):
        late = taking(tuple[datetime, datetime, date])
        value = (datetime.now(UTC), datetime.now(BERLIN), date.today())  # noqa: DTZ011
        assert type(value[0]).__name__ == "FakeDatetime"
        datas = [each.encode((value,), {}) for each in (early, late)]
        assert early.decode(datas[0])[0] == late.decode(datas[1])[0] == (value,)
    assert datas[0] == datas[1]
    expected = (datetime(2030, 1, 31, 9, tzinfo=UTC), datetime(2030, 1, 31, 10, tzinfo=BERLIN), date(2030, 1, 31))
    assert observe(early.decode(datas[0])[0][0]) == observe(expected)


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Guarded(pydantic.BaseModel):
    _token: Any = None

    def holding(self, token):
        self._token = token
        return self


class NaTType(datetime):
    """Like pandas' own."""

    __hash__ = None

    def __eq__(self, other):
        return False

    def __ne__(self, other):
        return True

    def timetz(self):
        raise ValueError("NaTType does not support timetz")


class Tiger(Cat):
    stripes: int = 1


@pytest.mark.parametrize(
    ("annotation", "value", "complaint"),
    [
        (Login, Login(password="hunter2"), r"`\$.value.password` is a secret, which would be stored in clear"),
        (pydantic.SecretStr, pydantic.SecretStr("hunter2"), "stored in clear"),
        (list[pydantic.SecretBytes], [pydantic.SecretBytes(b"hunter2")], "stored in clear"),
        (Any, {"key": pydantic.SecretStr("hunter2")}, "stored in clear"),
        (Guarded, Guarded().holding(pydantic.SecretStr("hunter2")), "stored in clear"),
        (Guarded, Guarded().holding([pydantic.SecretStr("hunter2")]), "stored in clear"),
        (Guarded, Guarded().holding(threading.Lock()), r"`\$.value._token` is the lock"),
        (Cat, Tiger(), "is a Tiger but would arrive as its base class Cat"),
        (defaultdict[str, int], defaultdict(lambda: 1), "defaultdict whose factory"),
        (dict[str, Any], MultiValueDict({"a": [1, 2]}), "would arrive as"),
        (Any, pydantic.v1.create_model("Old")(), "Pydantic 1's models are not supported"),
        (Any, Colour.RED, "would arrive as the str"),
        (float, numpy.float32("nan"), "NaN"),
        (list[float | None], [None, math.inf], "NaN or an infinity"),
        (Any, numpy.arange(2), "ndarray cannot be stored"),
        (date, NOON, r"`\$.value` is the datetime .* does not fit `date`"),
        (float, Decimal("0.1"), r"is the Decimal Decimal\('0.1'\), which does not fit `float`"),
        (dict[str, list[Animal]], {"a": [Animal("Rex", Decimal(1))]}, "is the Decimal"),
        (date, "31/01/2030", "Write a date like"),
        (datetime, NaTType(1, 1, 1), "NaTType is a missing value.*Use None"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_refusal_names_the_cause(annotation, value, complaint):
    with pytest.raises(InvalidArguments, match=complaint) as refusal:
        taking(annotation).encode((value,), {})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (float, 1.0, math.nan),
        (list[float], [1.0], [math.inf]),
        (list[float | None], [None], [None, math.inf, -math.inf]),
        (list[int], [1], ["1"]),
        (list[int], [1], [1.5]),
        (Any, {"a": 1.0}, {"a": math.nan}),
        (Any, {"a": 1}, {1: 1}),
        (Animal, Animal("Rex"), Animal("Rex", math.nan)),
        (Animal, Animal("Rex"), Animal(7)),
        (str, "a", "\ud800"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_good_call_does_not_let_a_bad_one_like_it_through(annotation, good, bad):
    parameters = taking(annotation)
    parameters.encode((good,), {})
    with pytest.raises(InvalidArguments):
        parameters.encode((bad,), {})


@dataclasses.dataclass
class Report:
    rows: int

    def __post_init__(self):
        self.lock = threading.Lock()

    @cached_property
    def connection(self):
        return object()


def test_what_an_object_makes_for_itself_is_made_again():
    report = Report(1)
    assert report.connection
    assert vars(taking(Report).decode(taking(Report).encode((report,), {}))[0][0]).keys() == {"rows", "lock"}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (({"id": 1}, "paid"), [{"id": 1}, "paid"]),
        ((Animal("Rex"), "paid"), [{"name": "Rex", "weight": 1.5}, "paid"]),
        (Patch(name="Ann"), {"name": "Ann", "email": None}),
        (
            {"at": NOON.astimezone(BERLIN), "sum": (Decimal("1.10"),)},
            {"at": NOON.astimezone(BERLIN), "sum": [Decimal("1.10")]},
        ),
        ({1: {uuid.UUID(int=1)}, 2: b"\xff"}, {1: {uuid.UUID(int=1)}, 2: b"\xff"}),
        ([Colour.RED, numpy.int64(1), lazystr("a")], [Colour.RED, 1, "a"]),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_unannotated_result_is_stored_if_json_can_hold_it(value, expected):
    parameters = taking(Any)
    assert observe(parameters.decode_result(parameters.encode_result(value))) == observe(expected)


def test_an_attribute_that_is_not_data_refuses_an_argument_but_not_a_result():
    parameters, animal = taking(Animal), Animal("Rex")
    animal.connection = object()
    with pytest.raises(InvalidArguments, match=r"connection` holds the type object, which would be lost"):
        parameters.encode((animal,), {})
    assert vars(parameters.decode_result(parameters.encode_result(animal))) == vars(Animal("Rex"))


def test_a_result_may_have_both_a_bool_and_a_whole_float_for_its_ints():
    parameters = taking(list[int])
    assert observe(parameters.decode_result(parameters.encode_result([True, 2.0]))) == observe([True, 2.0])


def test_a_result_is_converted_to_its_annotation_where_that_loses_nothing():
    for annotation, value, expected in ((Animal, {"name": "Rex"}, Animal("Rex")), (list[int], (1, 2), [1, 2])):
        parameters = taking(annotation)
        assert parameters.decode_result(parameters.encode_result(value)) == expected


@pytest.mark.parametrize("value", [[math.nan], Animal("Rex", math.inf), (Login(password="x"),), {"a": object()}])
def test_a_result_that_json_would_falsify_is_refused(value):
    with pytest.raises(InvalidResult):
        taking(Any).encode_result(value)


def test_notes_are_invisible_to_a_json_reader_and_absent_from_plain_calls():
    data = taking(Patch).encode_result(Patch(name="Ann"))
    assert json.loads(data) == {"name": "Ann", "email": None}
    assert data.rstrip() == b'{"name":"Ann","email":null}' != data
    assert taking(Patch).encode((Patch(name="Ann"),), {}).rstrip() == b'{"value":{"name":"Ann"}}'
    assert taking(Animal).encode((Animal("Rex"),), {}) == b'{"value":{"name":"Rex","weight":1.5}}'


NOTES_V1 = "01ab564acb4ccd492956b2aa562a4bcc294d05314af38a534b94aca295527313337394626b6b6b01"


def with_notes(packed):
    bits = "".join(f"{byte:08b}" for byte in bytes.fromhex(packed)).replace("0", " ").replace("1", "\t")
    return b'{"value":{"name":"Ann","email":null}}\n' + bits.encode() + b"\t"


def test_notes_of_version_1_are_read_and_other_white_space_is_skipped():
    def fields_set(data):
        return taking(Patch).decode(data)[0][0].model_fields_set

    assert fields_set(with_notes(NOTES_V1)) == {"name"}
    assert fields_set(with_notes("02" + NOTES_V1[2:])) == fields_set(with_notes("")) == {"name", "email"}
    with pytest.raises(InvalidArguments, match="damaged"):
        fields_set(with_notes(NOTES_V1[:20]))


def test_the_notes_on_many_models_stay_small():
    parameters, patches = taking(list[Patch]), [Patch(name="Ann"), Patch(email="a@b")] * 10_000
    data = parameters.encode_result(patches)
    assert len(data) < 1.05 * len(data.rstrip())
    assert [each.model_fields_set for each in parameters.decode_result(data)] == [{"name"}, {"email"}] * 10_000


def test_notes_count_towards_the_limit_on_size():
    event = Event(meta={"text": ""})
    room = codec.MAX_BYTES - len(taking(Event).encode((event,), {}).rstrip())
    event.meta["text"] = "x" * room
    with pytest.raises(InvalidArguments, match="the limit is 16 MiB"):
        taking(Event).encode((event,), {})
