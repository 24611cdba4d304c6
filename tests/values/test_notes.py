"""Notes that meet other code than wrote them, and notes that bullwork did not write."""

import dataclasses
import random
import sys
import tracemalloc
import zlib
from contextlib import suppress

import pydantic
import pytest

from bullwork import InvalidArguments, chord
from bullwork.serialization import json_text, notes
from bullwork.serialization.notes import Note
from tests.values.observing import observe
from tests.values.samples import SAMPLES, Doubling, Patch
from tests.values.test_values import taking, with_notes


def read(annotation, json, note):
    data = notes.attach(b'{"value":%s}' % json, Note(fields={"value": note}))
    return taking(annotation).decode(data)[0][0]


def after_deploy(before, after, value):
    return taking(after).decode(taking(before).encode((value,), {}))[0][0]


def test_a_note_changes_the_class_of_a_number_but_never_its_value():
    assert after_deploy(list[float], set[float], [3, 1.5]) == {3, 1.5}


def test_a_field_that_a_deploy_removed_is_not_in_the_dump_of_a_result():
    class After(pydantic.BaseModel):
        tags: list[str] = []

    arrived = taking(After).decode_result(taking(Doubling).encode_result(Doubling(number=1)))
    assert (arrived.model_dump(), arrived.model_fields_set) == ({"tags": []}, set())


def test_a_field_that_a_deploy_renamed_stays_unset():
    class After(pydantic.BaseModel):
        name: str | None = None
        address: str | None = pydantic.Field(None, alias="email")

    assert after_deploy(Patch, After, Patch(name="Ann")).model_fields_set == {"name"}


@dataclasses.dataclass
class Account:
    id: int

    def close(self):
        return "closed"

    owner = property(fset=lambda self, value: pytest.fail("A note called a setter."))


def test_a_note_neither_calls_a_setter_nor_hides_a_method():
    note = Note(fields={"owner": Note('"eve"'), "close": Note("1")})
    assert read(Account, b'{"id":1}', note).close() == "closed"


def test_a_small_note_cannot_unpack_to_gigabytes():
    text = b'{"items":[' + b"{}," * 2_000_000 + b"{}]}"
    data, parameters = with_notes("01" + zlib.compress(text, wbits=-15).hex()), taking(Patch)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidArguments, match="damaged"):
            parameters.decode(data)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(text)
    finally:
        tracemalloc.stop()


def test_a_note_that_is_the_same_for_every_item_is_written_once():
    parameters = taking(list[float])
    few, many = (parameters.encode(([1] * count,), {}) for count in (2, 10_000))
    assert notes.detach(few)[1] == notes.detach(many)[1]
    assert observe(parameters.decode(many)[0][0]) == observe([1] * 10_000)


def test_any_note_gives_a_call_or_a_refusal_and_imports_nothing():
    rng = random.Random(1)
    words = ["value", "name", "int", "set", "defaultdict", "Path", "Dog", "this", "this:s", "os:system", "../x", ""]
    words += ["tests.values.samples:Pair", "tests.values.samples:Colour", "__class__", "_seen"]

    def note(depth):
        choices = {
            "value": rng.choice(["1", '"a"', "[[1]]", '{"a":1}', "{", "null"]),
            "order": [rng.randrange(-1, 3) for _ in range(rng.randrange(3))],
            "fold": rng.choice([1, 2, 2**62]),
            "needs_class": True,
            **{name: rng.choice(words) for name in ("type", "subclass", "cast", "factory", "member_of", "zone")},
            **{name: rng.sample(words, 2) for name in ("unset", "set", "positional", "unvalidated")},
        }
        if depth:
            choices |= {name: [note(depth - 1)] * rng.randint(1, 2) for name in ("keys", "items")}
            choices["fields"] = {rng.choice(words): note(depth - 1)}
        return Note(**dict(rng.sample(sorted(choices.items()), 3)))

    for annotation, values in SAMPLES:
        parameters = taking(annotation)
        json = parameters.encode((values[-1],), {}).rstrip()
        for _ in range(20):
            with suppress(InvalidArguments):
                parameters.decode(notes.attach(json, rng.choice([note(1), Note(fields={"value": note(1)})])))
    assert "this" not in sys.modules


async def test_the_notes_of_a_chords_members_do_not_use_up_its_limit(make_app, start_worker, monkeypatch):
    app = make_app(url="memory://")

    @app.task
    async def make() -> Patch:
        return Patch(name="Ann")

    @app.task
    async def collect(patches: list[Patch]) -> bool:
        return observe(patches) == observe([Patch(name="Ann")] * 100)

    # As much for each member as 100,000 members have.
    monkeypatch.setattr("bullwork.workflow.results.codec.MAX_BYTES", json_text.MAX_BYTES // 1000)
    flow = await chord([make.s()] * 100, collect.s()).adelay()
    await start_worker(app)
    assert await flow.aget(30) is True
