"""In a group that allows failures, a member that does not succeed gives a Failure in its place."""

from dataclasses import dataclass
from datetime import date
from typing import Any

import msgspec
import pydantic
import pytest

from bullwork import ErrorInfo, Failure, InvalidArguments, JobRevoked, Reason, State, chord, group
from tests.support.waiting import auntil

in_memory = pytest.mark.parametrize("setup", ["memory"], indirect=True)


@dataclass
class Page:
    day: date


class Model(pydantic.BaseModel):
    job_id: str = "like a failure's"


class Struct(msgspec.Struct, tag=True):
    number: int


def reasons(results):
    if isinstance(results, list):
        return list(map(reasons, results))
    return results.reason if isinstance(results, Failure) else results


async def test_the_workflow_goes_on_and_a_replay_changes_nothing(app, t, start_worker):
    members = [
        t.add.s(1, 1),
        t.flaky.s(1) | t.echo.s() | t.echo.s(),
        t.refuse.s(),
        t.echo.s(1) | t.flaky.s(),
        t.held.s(5),
    ]
    workflow = await group(members, allow_failures=True).adelay()
    await start_worker(app, concurrency=4)
    await auntil(lambda: (info := workflow.info()).failed == 3 and info.skipped == 2)
    assert workflow.info().state is State.STARTED
    t.broken["is"] = False
    assert await app.areplay_dead_letters(f"{workflow.id}.1") == 1
    assert await app.job(f"{workflow.id}.1").aget(30) == 1
    t.gate.set()

    results = await workflow.aget(30)
    assert reasons(results) == [2, Reason.ERROR, Reason.REJECTED, Reason.ERROR, 5]
    assert (results[1].job_id, results[1].task, results[1].data) == (f"{workflow.id}.1", "flaky", {"value": 1})
    info = await workflow.ainfo()
    assert (info.state, info.done, info.failed, info.skipped, info.total) == (State.SUCCESS, 3, 3, 2, 8)
    assert [step.reason for step in workflow.steps()[2:4]] == [Reason.SKIPPED] * 2
    assert t.runs["echo"] == 1


@in_memory
@pytest.mark.parametrize(
    ("kind", "value"),
    [(int, 1), (Page, Page(date(2030, 1, 1))), (Model, Model()), (Struct, Struct(1)), (dict[str, int], {"a": 1}),
     (Any, {"job_id": "x"}), (tuple[date, ...] | None, (date(2030, 1, 1),))],
)  # fmt: skip
async def test_any_result_type_shares_a_list_with_failures(app, t, kind, value):
    given = []

    @app.task
    async def make() -> kind:
        return value

    @app.task
    async def collect(results: list[kind | Failure]) -> list[kind | Failure]:
        given.extend(results)
        return results

    workflow = await chord(group(make.s(), t.flaky.s(1), allow_failures=True), collect.s()).adelay()
    await app.worker(burst=True).run()
    assert await workflow.aget(0) == given
    assert given[0] == value
    assert (type(given[1]), type(given[1].error), given[1].state) == (Failure, ErrorInfo, State.FAILURE)


@in_memory
async def test_a_callback_must_be_able_to_take_a_failure(app, t):
    failing = group(t.flaky.s(1), allow_failures=True)
    with pytest.raises(InvalidArguments, match=r"`numbers: list\[... \| Failure\]`"):
        chord(failing, t.total.s()).delay()

    @app.task
    async def unannotated(results):
        return type(results[0]).__name__

    workflow = chord(failing, unannotated.s()).delay()
    await app.worker(burst=True).run()
    assert workflow.get(0) == "Failure"


async def test_an_ordinary_group_inside_waits_for_its_members_and_then_fails(app, t, start_worker):
    seen = []

    @app.task
    async def note(failure: Failure, label: str) -> None:
        seen.append(label)

    inner = group(t.flaky.s(1), t.held.s(2) | t.echo.s())
    members = [(inner | t.total.s()).on_error(note.s("member")), inner, group(t.flaky.s(1), allow_failures=True)]
    workflow = await group(members, allow_failures=True).on_error(note.s("outside")).adelay()
    await start_worker(app, concurrency=8)
    await auntil(lambda: workflow.info().failed == 3 and seen)
    assert workflow.info().state is State.STARTED
    t.gate.set()
    assert reasons(await workflow.aget(30)) == [Reason.ERROR, Reason.ERROR, [Reason.ERROR]]
    assert (t.runs["echo"], t.runs["total"], seen) == (2, 0, ["member"])


async def test_a_member_can_be_revoked_before_its_turn_or_purged_but_a_revoked_workflow_stops(app, t, start_worker):
    members = group(t.echo.s(), t.echo.s(), t.echo.using(queue="unserved").s(), allow_failures=True)
    workflow, revoked = await (t.echo.s(1) | members).adelay(), await (t.echo.s(1) | members | t.flaky.si(1)).adelay()
    assert await app.job(f"{workflow.id}.2").arevoke()
    assert workflow.steps()[2].state is State.REVOKED
    await start_worker(app)
    await auntil(lambda: workflow.info().done == 2 and revoked.info().done == 3)
    await auntil(lambda: app.queue("unserved").counts()["pending"] == 2)
    assert await revoked.arevoke()
    await app.queue("unserved").apurge()
    assert reasons(await workflow.aget(30)) == [1, Reason.REVOKED, Reason.PURGED]
    await auntil(lambda: not app.workflows())
    with pytest.raises(JobRevoked):
        await revoked.aget(0)
    assert not t.runs["flaky"]
