"""Workflows in which every step succeeds."""

import asyncio
import contextlib
import contextvars
import time
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
import pytest

from bullwork import JobTimeout, State, Unsupported, chain, chord, current, group
from bullwork.workflow import parts
from tests.support.waiting import auntil

in_memory = pytest.mark.parametrize("setup", ["memory"], indirect=True)


@dataclass
class Visit:
    at: datetime


async def test_shapes_nest_across_queues(app, t, start_worker):
    await start_worker(app, queues=["default", "other"], concurrency=4)
    elsewhere = t.add.using(queue="other")
    shapes = [
        (chain(t.add.s(1, 2), elsewhere.s(10), t.add.s(y=100)), 113),
        (t.add.s(1, 2) | t.add.si(5, 5), 10),
        (group(t.add.s(n, n) for n in range(3)), [0, 2, 4]),
        (chord([t.add.s(1, 1)], t.echo.s()), [2]),
        (chord([], t.total.s()), 0),
        (chain(t.add.s(1, 1), group([]), t.echo.s()), []),
        (chain(t.add.s(1, 1), group(t.add.s(1), elsewhere.s(2)), group(t.total.s(), t.echo.s())), [7, [3, 4]]),
        (
            chord([chord([t.add.s(1, 1)] * 2, t.total.s()), group(t.add.s(0, 1) | t.add.s(1), group([]))], t.echo.s()),
            [4, [2, []]],
        ),
    ]
    started = [await flow.adelay() for flow, _ in shapes]
    assert [await workflow.aget(30) for workflow in started] == [result for _, result in shapes]
    assert t.runs == {"add": 17, "total": 3, "echo": 4}


async def test_results_keep_their_order_and_progress_is_counted(app, t, make_app, setup, start_worker):
    await start_worker(app, concurrency=4)
    started = await chord([t.held.s("slow"), t.echo.s("a"), t.echo.s("b")], t.echo.s()).adelay()
    workflow = (app if setup["url"] == "memory://" else make_app(**setup)).workflow(started.id)

    await auntil(lambda: workflow.info().done == 2 and t.runs["held"])
    [info] = await app.aworkflows()
    assert (info.id, info.state, info.total, info.tasks) == (workflow.id, State.STARTED, 4, ("held", "echo"))
    steps = await workflow.asteps()
    assert [step.state for step in steps] == ["started", "success", "success", "scheduled"]
    assert [step.waiting for step in steps] == [False, False, False, True]
    assert {app.job(step.id).info().follow_up for step in steps} == {workflow.id}
    with pytest.raises(JobTimeout):
        await workflow.aget(0.01)

    callback = asyncio.create_task(app.job(steps[3].id).aget(30))
    t.gate.set()
    assert await asyncio.to_thread(workflow.get, 30) == await callback == ["slow", "a", "b"]
    assert (workflow.info().state, workflow.info().done, await workflow.arevoke()) == (State.SUCCESS, 4, False)
    assert await app.aworkflows() == []


async def test_a_worker_releases_steps_whose_tasks_it_does_not_know(app, make_app, setup, start_worker):
    def work(x: int) -> int:
        return x + 1

    first_only, second_only = make_app(**setup), make_app(**setup)
    first_only.backend = second_only.backend = app.backend
    for name, owner in (("first", first_only), ("second", second_only)):
        for each in (app, owner):
            each.task(name=name, queue=name)(work)
        await start_worker(owner, queues=[name])
    flow = chain(app.tasks["first"].s(0), app.tasks["second"].s(), app.tasks["first"].s())
    assert await (await flow.adelay()).aget(30) == 3


async def test_a_chord_larger_than_a_slice(app, t, start_worker):
    await start_worker(app, concurrency=64)
    workflow = await chain(t.add.s(0, 0), group(t.add.s(n) for n in range(600)), t.echo.s()).adelay()
    assert await workflow.aget(60) == list(range(600))
    assert t.runs == {"add": 601, "echo": 1}


@in_memory
async def test_steps_that_end_together_are_released_together(app, t, start_worker):
    batches = []
    app.enqueue_wrappers.append(lambda messages: contextlib.nullcontext(batches.append(len(messages))))
    workflow = group(chord([t.add.s(n, 0) | t.add.s(1)], t.total.s()) for n in range(200)).delay()
    await start_worker(app, concurrency=100)
    assert await workflow.aget(60) == list(range(1, 201))
    assert sum(batches) == 600
    assert len(batches) < 60


@in_memory
async def test_values_arrive_in_their_types(app, start_worker):
    @app.task
    def visit(year: int) -> Visit:
        return Visit(datetime(year, 1, 1, tzinfo=UTC))

    @app.task
    def latest(visits: list[Visit], *, offset: int = 0) -> int:
        return max(each.at.year for each in visits) + offset

    @app.task
    def spread(*numbers: int, **named: int) -> list[int]:
        return [*numbers, *named.values()]

    @app.task(raw=True)
    def whole(data: list[int]) -> int:
        return len(data)

    await start_worker(app)
    visits = group(visit.s(2001), visit.s(2002))
    assert [each.at.year for each in await visits.delay().aget(30)] == [2001, 2002]
    years = chord(visits, latest.s(offset=1)) | spread.s(1, 2, last=3)
    assert await years.delay().aget(30) == [2003, 1, 2, 3]
    assert await (years | whole.s()).delay().aget(30) == 4
    assert await visit.s(2003).delay().aget(30) == visit(2003)


@in_memory
async def test_changing_an_argument_does_not_change_a_built_call(app, t, start_worker):
    @app.task
    def extend(first: list[int], second: list[int]) -> list[int]:
        return first + second

    await start_worker(app)
    shared = [1]
    flow = chain(t.echo.s(shared), extend.s(shared))
    shared.append(2)
    assert await flow.delay().aget(30) == [1, 1]


@in_memory
async def test_the_deepest_nesting_and_a_chain_grown_in_a_loop(app, t, start_worker):
    await start_worker(app)
    deep, expected = t.add.s(1, 1), 2
    for _ in range(parts.MAX_NESTING - 1):
        deep, expected = group([deep]), [expected]
    long = t.add.s(0, 0)
    for _ in range(200):
        long |= t.add.s(1)
    assert await (deep | t.echo.s()).delay().aget(30) == expected
    assert await long.delay().aget(30) == 200


@in_memory
async def test_a_steps_options_count_from_its_release(app, t, start_worker):
    workflow = chain(t.held.s(1), t.add.using(countdown=60, expires=120, priority=3, retries=2).s(1)).delay()
    await start_worker(app)
    await auntil(lambda: t.runs["held"])
    released = time.time()
    t.gate.set()
    await auntil(lambda: not workflow.steps()[1].waiting)
    info = app.job(workflow.steps()[1].id).info()
    assert (info.state, info.priority, info.data) == (State.SCHEDULED, 3, {"x": 1, "y": 1})
    assert info.eta.timestamp() >= released + 60
    assert (info.expires_at - info.eta).total_seconds() == pytest.approx(60, abs=0.01)


async def test_steps_carry_the_headers_of_the_start(app, start_worker):
    trace = contextvars.ContextVar("trace", default=None)

    @contextlib.contextmanager
    def add_trace(messages):
        for message in messages if trace.get() else ():
            headers = {**(message.options.headers or {}), "traceparent": trace.get()}
            message.options = msgspec.structs.replace(message.options, headers=headers)
        yield

    @app.task
    def seen() -> dict[str, str]:
        return dict(current().headers)

    app.enqueue_wrappers.append(add_trace)
    await start_worker(app)
    trace.set("abc")
    workflow = await chain(seen.using(headers={"own": "1"}).si(), group(seen.si(), seen.si()), seen.si()).adelay()
    assert await workflow.aget(30) == {"traceparent": "abc"}
    assert await app.job(f"{workflow.id}.0").aget(30) == {"traceparent": "abc", "own": "1"}


@in_memory
async def test_a_burst_runs_a_workflow_to_its_end(app, t):
    workflow = chord([t.add.s(n, 1) | t.add.s(1) for n in range(5)], t.total.s()).delay()
    await asyncio.wait_for(app.worker(burst=True).run(), 30)
    assert workflow.get(0) == 20


@in_memory
async def test_results_that_are_not_stored_are_not_made_up(app, start_worker):
    @app.task(store_result=False)
    def quiet() -> int:
        return 1

    await start_worker(app)
    workflow = group([quiet.s()]).delay()
    with pytest.raises(Unsupported, match="store_result=False"):
        await workflow.aget(30)
    assert workflow.info().state is State.SUCCESS


@pytest.mark.parametrize("setup", ["memory", "redis"], indirect=True)
async def test_steps_get_their_input_in_an_app_that_keeps_no_results(make_app, setup, define, start_worker):
    app = make_app(**setup, results=False)
    t = define(app)
    await start_worker(app)
    workflow = await chord([t.add.s(1, 2) | t.add.s(3)], t.total.s()).adelay()
    await auntil(lambda: workflow.info().state is State.SUCCESS)
    assert app.job(f"{workflow.id}.2").info().data == {"numbers": [6]}


@in_memory
def test_the_graph_is_bounded_and_keeps_its_shape(t):
    def edges(graph):
        return {(source.rpartition(".")[2], target.rpartition(".")[2]) for source, target in graph.edges}

    small = chain(t.add.s(1, 1), group(t.add.s(1), t.add.s(2)), t.total.s()).delay().graph()
    assert [step.task for step in small.steps] == ["add", "add", "add", "total"]
    assert edges(small) == {("0", "1"), ("0", "2"), ("1", "j0"), ("2", "j0"), ("j0", "3")}
    large = chord([t.add.s(1, 1)] * 100, t.total.s()).delay().graph(limit=4)
    assert edges(large) == {("0", "j0"), ("1", "j0"), ("2", "j0"), ("j0", "100")}
    assert (len(large.joins), large.omitted) == (1, 97)
