"""What is refused before anything is stored."""

import dataclasses
import enum
from datetime import datetime
from typing import Annotated, Any, NoReturn, TypedDict

import msgspec
import pytest

from bullwork import InvalidArguments, InvalidOption, JobNotFound, State, Unsupported, chain, chord, group
from bullwork.brokers.contracts import Feature
from bullwork.workflow import parts

pytestmark = pytest.mark.parametrize("setup", ["memory"], indirect=True)


def test_arguments_are_checked_when_a_call_is_built(t):
    for build, problem in (
        (lambda: t.add.s("two"), r"Expected `int`.*previous result"),
        (lambda: t.add.s(1, "two"), "Expected `int`"),
        (lambda: t.add.s(1, 2, 3), "too many"),
        (lambda: t.add.s(z=1), "no parameter 'z'"),
        (lambda: t.add.si(1), "missing"),
        (lambda: t.echo.s(float("nan")), "NaN"),
    ):
        with pytest.raises(InvalidArguments, match=problem):
            build()


def test_a_call_must_fit_its_place_or_nothing_starts(app, t):
    @app.task(store_result=False)
    def quiet() -> int: ...

    for flow, problem in (
        (chain(t.add.s(1), t.add.s(1)), r"step 0.*missing"),
        (chain(t.add.s(1, 1), t.add.s(1, 1)), r"step 1.*\.si"),
        (chain(t.add.s(1, 1), t.add.s(x=1, y=1)), "'x' twice"),
        (chain(t.add.s(1, 1), t.refuse.s()), r"no positional parameter.*\.si"),
        (chord([quiet.s()], t.total.s()), "store_result=False"),
    ):
        with pytest.raises(InvalidArguments, match=problem):
            flow.delay()
    assert not any(app.queue().counts().values())
    assert app.workflows() == []


class Tree(TypedDict):
    branches: list["Tree"]


class Stamped(TypedDict):
    at: datetime


@dataclasses.dataclass
class Order:
    number: int


@pytest.mark.parametrize(
    ("returns", "takes", "grouped", "is_refused"),
    [
        (datetime, Any, False, True),
        (Order | None, object, False, True),
        (tuple[int, int], Any, False, True),
        (enum.Enum("Colour", "RED"), Any, False, True),
        (dict[int, str], dict, False, True),
        (list[bytes], list | None, False, True),
        (Stamped, dict[str, Any], False, True),
        (Order, list, True, True),
        (Order, Any, True, True),
        (datetime, datetime, False, False),
        (Order, list[Order], True, False),
        (Order, tuple[Order, Any], True, False),
        (Order, dict, False, False),
        (dict[str, int], dict, False, False),
        (dict[str, Order], dict, False, True),
        (dict[str, list[float | None]], Any, True, False),
        (Annotated[int, msgspec.Meta(gt=0, title="n")], Any, False, False),
        (enum.StrEnum("Size", "S"), Any, False, False),
        (Tree, Any, False, False),
        (NoReturn, Any, False, False),
    ],
)
def test_a_result_arrives_equal_or_nothing_starts(app, returns, takes, grouped, is_refused):
    @app.task
    def give() -> returns: ...

    @app.task
    def take(value: takes): ...

    first = group(give.s(), give.s()) if grouped else give.s()
    if is_refused:
        with pytest.raises(InvalidArguments, match=r"give would reach .*take as plain JSON.*`value: "):
            chain(first, take.s()).delay()
        assert app.workflows() == []
    chain(first, give.si() if is_refused else take.s()).delay()


def test_only_parts_of_one_app_make_a_workflow(t, make_app, define):
    other = define(make_app("memory://"))
    for build, problem in (
        (lambda: chain(t.add), r"add\.s\("),
        (lambda: chain(t.add.s(1, 1), [t.add.s(1)]), "group"),
        (lambda: group([3]), r"task\.s"),
        (chain, "at least one"),
        (lambda: chain(t.add.s(1, 1), other.add.s(1)), "one App"),
        (lambda: group([t.add.using(dedupe_key="k").s(1, 1)]).delay(), "dedupe_key"),
        (lambda: group([t.add.using(id="mine").s(1, 1)]).delay(), "id="),
    ):
        with pytest.raises(InvalidOption, match=problem):
            build()


def test_size_and_nesting_have_limits(t):
    flow = t.add.s(1, 1)
    for _ in range(parts.MAX_NESTING):
        flow = group([flow])
    with pytest.raises(InvalidOption, match="64 levels"):
        group([flow])
    thousand = group([t.add.s(1, 1)] * 1000)
    with pytest.raises(InvalidOption, match="1,000,000 steps"):
        group([thousand] * 1001)


def test_groups_without_members_are_finished_at_once(t):
    assert group([]).delay().get() == []
    nested = group([group([]), chain(group([]))]).delay()
    assert (nested.get(), nested.info().state, nested.revoke()) == ([[], []], State.SUCCESS, False)


def test_an_invented_id_is_not_found(app):
    for id in ("wf1-abc", "nonsense", "wf1:open"):
        for ask in (app.workflow(id).get, app.workflow(id).info, app.workflow(id).revoke, app.job(f"{id}.0").info):
            with pytest.raises(JobNotFound):
                ask()


def test_a_set_up_without_a_store_is_refused_with_the_fix(app, t):
    features = app.backend.features - {Feature.STORE, Feature.RESULTS}
    app.backend = dataclasses.replace(app.backend, features=features, jobs=None, ledger=None)
    with pytest.raises(Unsupported, match=r"A workflow.*results="):
        chain(t.add.s(1, 1), t.add.s(1)).delay()
