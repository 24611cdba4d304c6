"""A model that skips the proof is stored as the proof would store it."""

import enum
import itertools
import json
import uuid
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from bullwork import InvalidArguments
from bullwork.serialization import exact, json_text, notes, simple_models
from tests.values.observing import observe
from tests.values.samples import BERLIN, MODELS, NOON, Access, Camel, Colour, Event, Level, Lion, Patch, Status
from tests.values.test_values import taking


class Mixed(enum.Enum):
    ONE, TEXT = 1, "1"


class Huge(enum.Enum):
    SMALL, LARGE = 1, 2**70


class Folder(BaseModel):
    folders: list["Folder"] = []
    owner: Patch | None = None
    reader: Patch | None = None


PARSED = pydantic.TypeAdapter(datetime).validate_python("2030-01-31T09:00:00.120+01:00")
FIELDS = [
    *(int, float, bool, str, type(None), Decimal, uuid.UUID, date, datetime, time, timedelta, bytes, Any, list, dict),
    *(Colour, Level, Status, Access, Mixed, Literal["a", 1], Literal[Status.PAID], int | None, int | float, Patch),
    *(list[float], list[datetime], list[Patch | None], dict[str, Any], dict[str, Patch], dict[int, int], set[int]),
    *(pydantic.UUID4, pydantic.StrictInt, pydantic.AwareDatetime, pydantic.Json, pydantic.SkipValidation[Decimal]),
    Annotated[int, Field(gt=0)],
    Annotated[Decimal, Field(decimal_places=1)],
    Annotated[Decimal, AfterValidator(Decimal.normalize)],
    Annotated[float, AfterValidator(abs)],
    Annotated[str, AfterValidator(str.strip)],
    Annotated[str, AfterValidator(lambda value, info: value + info.mode)],
    Annotated[str, BeforeValidator(lambda value: value * 2)],
    Annotated[str, PlainSerializer(str.upper)],
    Annotated[str, pydantic.StringConstraints(to_upper=True)],
    Annotated[list[int], Field(min_length=1)],
    Annotated[list[int], Field(max_length=1)],
    Annotated[list[int], AfterValidator(sorted)],
]
VALUES = [
    *(None, True, 0, 1, 2**70, 0.0, -0.0, 1.0, 1e300, 5e-324, float("nan"), "a", " a", "", "1", "paid", 'é"\n', b"a"),
    *(Decimal("1.10"), Decimal("1E+3"), Decimal("-0"), Decimal("NaN"), uuid.UUID(int=7), uuid.UUID(int=7, version=4)),
    *(
        date.min,
        NOON,
        PARSED,
        NOON.replace(tzinfo=None),
        NOON.replace(fold=1),
        NOON.astimezone(BERLIN),
        time(1),
        timedelta(1),
    ),
    *(NOON.astimezone(timezone(timedelta(seconds=30))), NOON.astimezone(timezone(-timedelta(hours=3)))),
    *(Colour.RED, Level.HIGH, Status.PAID, Access.READ, Access.READ | Access.WRITE, Mixed.ONE, Mixed.TEXT),
    *([], [2, 1], [1.5], (1,), {1}, [NOON, PARSED], [Patch(), None, Patch(name="a")], [Patch(name="a")] * 2),
    *({}, {"b": [1.0, {}], "a": None}, {"a": (1,)}, {1: 2}, {"a": Patch(email=None)}, Patch(), Lion()),
]
SETTINGS = [
    ConfigDict(strict=True, frozen=True, extra="forbid"),
    ConfigDict(extra="allow"),
    ConfigDict(str_to_upper=True),
    ConfigDict(use_enum_values=True),
    ConfigDict(validate_default=True),
    ConfigDict(alias_generator=str.upper),
    ConfigDict(alias_generator={"one": "other", "other": "third"}.get, populate_by_name=True),
    ConfigDict(alias_generator=lambda name: "same"),
]


def count_converted(annotation, values):
    """Checks each value that is not declined, as an argument and as a result."""
    parameters, reader, count = taking(annotation), exact.Reader(annotation), 0
    reader.convert_result = None
    as_argument, as_result = (simple_models.converter(annotation, is_result=each) for each in (False, True))
    for value, convert in itertools.product(values, filter(None, (as_argument, as_result))):
        try:
            plain, note = convert(value)
        except simple_models.Declined:
            continue
        if convert is as_argument:
            proven, _ = parameters._encode_call((value,), {})
            data = notes.attach(json_text.encode({"value": plain}), note and notes.Note(fields={"value": note}))
            [arrived], _ = parameters.decode(data)
        else:
            proven = exact.encode(value, reader, lenient=True)
            arrived = parameters.decode_result(data := notes.attach(json_text.encode(plain), note))
        assert observe(arrived) == observe(value), annotation
        assert (json.loads(data), notes.detach(data)[1]) == (json.loads(proven), notes.detach(proven)[1]), annotation
        count += 1
    return count


def test_any_value_in_any_field():
    count = 0
    for annotation in FIELDS:
        kind = pydantic.create_model("Model", field=(annotation, ...), other=(int, 0))
        count += count_converted(kind, [kind.model_construct(field=value) for value in VALUES])
    assert count > 150  # Most pairs are declined. This shows that the test still checks many.


@pytest.mark.parametrize("config", SETTINGS)
def test_settings_and_defaults(config):
    kind = pydantic.create_model("Model", __config__=config, one=(str, "a"), other=(Any, []))
    values = [kind.model_construct(), kind.model_construct(), kind.model_construct(), kind.model_construct()]
    values[1].other.append(1)
    values[2].model_fields_set.add("one")
    vars(values[3])["cached"] = 1
    count_converted(kind, values)


def test_the_samples():
    for annotation, values in MODELS:
        if hasattr(annotation, "model_construct"):
            count_converted(annotation, values)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Event, Event(patches=[Patch(name="a"), Patch()], meta={"a": [1]})),
        (Camel | None, Camel(first_name="Ann")),
        (list[Patch], [Patch(name="a"), Patch(email="b")]),
        (dict[str, Folder], {"a": Folder(folders=[Folder(owner=Patch(name="a"))])}),
    ],
)
def test_common_models_skip_the_proof(annotation, value):
    assert count_converted(annotation, [value]) == 2


def test_a_model_that_went_bad_is_refused_after_one_that_was_good():
    parameters, folder = taking(Folder), Folder(owner=Patch(name="a"), folders=[])
    parameters.encode((folder,), {})
    folder.owner.name = datetime.now(UTC).tzinfo
    with pytest.raises(InvalidArguments):
        parameters.encode((folder,), {})
    folder.owner = None
    folder.folders.append(folder)
    with pytest.raises(InvalidArguments):
        parameters.encode((folder,), {})


def test_extras_that_only_one_validation_allowed_are_kept():
    parameters = taking(Patch)
    parameters.encode((Patch(),), {})
    [arrived], _ = parameters.decode(parameters.encode((Patch.model_validate({"more": 1}, extra="allow"),), {}))
    assert arrived.more == 1


@pytest.mark.parametrize(("version", "is_used"), [("2.4.2", False), ("2.5.0", True), ("2.12.0a1", True)])
def test_a_pydantic_whose_parser_changes_some_dicts_gets_the_proof(monkeypatch, version, is_used):
    monkeypatch.setattr(pydantic, "VERSION", version)
    assert (simple_models.converter(Patch, is_result=False) is not None) is is_used


def test_an_enum_that_pydantic_cannot_read_gets_the_proof():
    kind = pydantic.create_model("Model", field=(Huge, ...))
    assert count_converted(kind, [kind.model_construct(field=Huge.LARGE)]) == 0
