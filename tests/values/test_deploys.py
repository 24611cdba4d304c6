"""A job whose model has changed since it was sent gets the sender's values, or does not run."""

import dataclasses
import subprocess
import sys
import uuid

import pytest
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, create_model, field_validator

from bullwork import InvalidArguments
from bullwork.errors import UnknownParameter
from tests.values.observing import observe
from tests.values.samples import MODELS, Doubling, Event, Patch
from tests.values.test_notes import after_deploy
from tests.values.test_values import taking


def model(**fields):
    return create_model("Model", **fields)


def strict(**fields):
    return create_model("Model", __config__=ConfigDict(extra="forbid"), **fields)


def renamed(default=...):
    return Field(default, validation_alias=AliasChoices("new", "old"))


def priced(name, field):
    validators = {"scale": field_validator(name)(lambda value: value * 100)}
    return create_model("Model", __validators__=validators, **{name: (int, field)})


def splitting(**fields):
    validators = {"split": field_validator("tags", mode="before")(lambda value: value.split(","))}
    return create_model("Model", __validators__=validators, tags=(list[str], ...), **fields)


def holders(before, after, value):
    """The value alone, and inside a list, a model and a dataclass."""
    yield before, after, value, lambda arrived: arrived
    yield list[before], list[after], [value], lambda arrived: arrived[0]
    for make in (lambda kind: model(part=(kind, ...)), lambda kind: dataclasses.make_dataclass("D", [("part", kind)])):
        old = make(before)
        yield old, make(after), old(part=value), lambda arrived: arrived.part


@pytest.mark.parametrize(
    ("before", "given", "after", "expected"),
    [
        (model(old=(int, 0)), {}, model(new=(int, renamed(0))), {}),
        (model(old=(int, 0)), {"old": 1}, model(new=(int, renamed(0))), {"new": 1}),
        (priced("old", ...), {"old": 2}, priced("new", renamed()), {"new": 200}),
        (strict(n=(int, ...), added=(int, 0)), {"n": 1}, strict(n=(int, ...)), {"n": 1}),
        (model(n=(int, ...)), {"n": 1}, model(n=(int, ...), added=(int, 0)), {"n": 1}),
        (model(n=(int, ...), id=(uuid.UUID, Field(default_factory=uuid.uuid4))), {"n": 1}, model(n=(int, 0)), {"n": 1}),
    ],
)
def test_the_senders_values_arrive(before, given, after, expected):
    for old, new, value, part in holders(before, after, before(**given)):
        assert part(after_deploy(old, new, value)).model_dump(exclude_unset=True) == expected


@pytest.mark.parametrize(
    ("before", "given", "after"),
    [
        (model(dry_run=(bool, False)), {"dry_run": True}, model()),
        (strict(dry_run=(bool, False)), {"dry_run": True}, strict()),
        (model(zip=(int, Field(0, alias="a"))), {"a": 1}, model(zip=(int, Field(0, alias="b")))),
        (model(token=(int, Field(0, exclude=True))), {"token": 1}, model()),
        (strict(id=(uuid.UUID, Field(default_factory=uuid.uuid4))), {}, strict()),
    ],
)
def test_a_field_that_the_worker_would_not_read_is_like_an_unknown_parameter(before, given, after):
    for old, new, value, _ in holders(before, after, before(**given)):
        with pytest.raises(UnknownParameter):
            after_deploy(old, new, value)


def test_plain_json_keeps_pydantics_own_rules():
    assert taking(Patch).decode(b'{"value":{"name":"Ann","added":1}}')[0][0] == Patch(name="Ann")
    with pytest.raises(InvalidArguments) as refusal:
        taking(strict()).decode(b'{"value":{"added":1}}')
    assert not isinstance(refusal.value, UnknownParameter)


def test_a_model_that_skips_its_validators_still_needs_its_fields():
    before = splitting(zip=(int, Field(0, alias="a")))
    with pytest.raises(InvalidArguments, match="lacks the required field 'owner'"):
        after_deploy(before, splitting(owner=(str, ...)), before(tags="a,b"))
    with pytest.raises(UnknownParameter):
        after_deploy(before, splitting(zip=(int, Field(0, alias="b"))), before(tags="a,b", a=1))


def handed_on(returns, value, takes):
    return taking(takes).decode_result(taking(returns).encode_result(value))


def test_the_next_step_may_take_less_of_a_result():
    assert handed_on(Patch, Patch(name="Ann", email="a@b"), model(name=(str, ...))).model_dump() == {"name": "Ann"}


@pytest.mark.parametrize("annotation", [Patch, Event, Doubling])
def test_a_model_that_is_returned_with_no_annotation_reaches_the_next_step_the_same(annotation):
    for value in dict(MODELS)[annotation]:
        assert observe(handed_on(object, [value], list[annotation])) == observe([value])


SCRIPT = """
import enum, sys
from pydantic import BaseModel, field_validator
from bullwork.serialization.parameters import Parameters

class Colour(enum.Enum):
    RED = "red"

class Post(BaseModel):
    tags: list[str]
    split = field_validator("tags", mode="before")(lambda value: value.split(","))

def post(post: Post, colour: "Missing"): ...

parameters, args = Parameters("post", post, raw=False), (Post(tags="a,b"), Colour.RED)

def step():
    if data := sys.stdin.buffer.read():
        assert parameters.decode(data)[0] == args
    sys.stdout.buffer.write(parameters.encode(args, {}))

if __name__ == "__main__":
    step()
"""


def test_classes_are_the_same_in_a_script_and_in_its_import(tmp_path):
    (tmp_path / "posts.py").write_text(SCRIPT)
    data = b""
    for how in (["posts.py"], ["-c", "import posts; posts.step()"], ["posts.py"]):
        done = subprocess.run([sys.executable, *how], cwd=tmp_path, input=data, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode()
        data = done.stdout


def test_a_class_that_was_defined_again_is_named_as_the_cause():
    def define():
        class Cell(BaseModel):
            a: int

        return Cell

    with pytest.raises(InvalidArguments, match="Cell has been defined more than once"):
        taking(define()).encode((define()(a=1),), {})
