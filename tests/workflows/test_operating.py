"""Finding the workflows that have failed, and acting on their failed steps."""

import pytest

from bullwork import InvalidOption, State, chain, chord, group
from bullwork.workflow import listing
from tests.support.waiting import auntil


@pytest.fixture
def local(make_app, tmp_path):
    return make_app(f"sqlite:///{tmp_path}/jobs.db")


def numbers(ids):
    return [id.rpartition(".")[2] for id in ids]


async def test_failed_steps_are_found_and_retried_together(app, t, start_worker):
    running = await chain(t.add.using(queue="idle").s(1, 1), t.add.s(1)).adelay()
    flow = await chord([t.flaky.s(1), t.add.s(1, 1), t.flaky.using(queue="other").s(3)], t.total.s()).adelay()
    await start_worker(app, queues=["default", "other"])
    await auntil(lambda: flow.info().failed == 2)
    [listed] = await app.aworkflows(state="failure")
    assert (listed.id, listed.failed_task, listed.is_open) == (flow.id, "flaky", True)
    assert [each.id for each in await app.aworkflows(state=" Started ")] == [running.id]
    seen = await flow.afailed_steps()
    assert sorted(numbers(step.id for step in seen)) == ["0", "2"]

    t.broken["is"] = False
    assert await flow.aretry(seen) == 2
    assert await flow.aget(20) == 6
    assert (await flow.aretry(), await flow.afailed_steps(), t.runs["add"]) == (0, [], 1)


async def test_a_step_that_failed_again_or_a_revoked_workflow_is_not_retried(local, define):
    t = define(local)
    flow = await chain(t.flaky.s(1), t.add.s(1)).adelay()
    await local.worker(burst=True).run()
    seen = await flow.afailed_steps()
    assert await flow.aretry() == 1
    await local.worker(burst=True).run()
    assert await flow.aretry(seen) == 0
    with pytest.raises(InvalidOption, match="failed_steps"):
        await flow.aretry([seen[0].id])
    assert await flow.arevoke()
    assert (await flow.aretry(), t.runs["flaky"], (await flow.ainfo()).state) == (0, 2, State.REVOKED)


def test_pages_cover_every_workflow_once(local, define, monkeypatch):
    t = define(local)
    ids = [(t.add.s(1, 1) | (t.echo if n % 2 else t.flaky).s()).using(id=f"Order-{n}").delay().id for n in range(7)]

    def walk(**filters):
        pages = [local.workflows(limit=3, **filters)]
        while pages[-1].cursor:
            pages.append(local.workflows(limit=3, cursor=pages[-1].cursor, **filters))
        return list(map(len, pages)), sorted(each.id for page in pages for each in page)

    assert walk() == ([3, 3, 1], ids)
    assert walk(match=" ECH ")[1] == ids[1::2]
    monkeypatch.setattr(listing, "SEARCH_TIME", -1)
    sizes, found = walk(match="order-4")
    assert (len(sizes), found) == (7, ["Order-4"])
    for bad, text in (({"state": "success"}, "cannot be success"), ({"cursor": "x"}, "not the cursor")):
        with pytest.raises(InvalidOption, match=text):
            local.workflows(**bad)
    with pytest.raises(InvalidOption, match=r"Did you mean 'failure'\? The states are: started, failure, revoked\."):
        local.workflows(state="Failed")


async def test_a_large_graph_shows_its_failed_steps(local, define):
    t = define(local)
    steps = [t.flaky.si(n) if n == 20 else t.echo.si(n) for n in range(40)]
    long, wide = await chain(*steps).adelay(), await chain(group(steps[:20]), *steps[15:]).adelay()
    await local.worker(burst=True).run()

    def gaps(graph):
        return [(*numbers([gap.source, *gap.targets]), gap.omitted) for gap in graph.gaps]

    graph = await long.agraph(limit=8)
    assert numbers(step.id for step in graph.steps) == ["0", "1", "2", "3", "4", "20", "38", "39"]
    assert gaps(graph) == [("4", "20", 15), ("20", "38", 17)]
    assert gaps(await wide.agraph(limit=8)) == [("j0", "25", 20), ("25", "43", 17)]
    assert [step.state for step in (await long.agraph(limit=1)).steps] == [State.FAILURE]


async def test_a_large_graph_shows_the_failures_that_its_group_allows(local, define):
    t = define(local)
    flow = await group([t.flaky.s(n) if n == 20 else t.echo.s(n) for n in range(40)], allow_failures=True).adelay()
    await local.worker(burst=True).run()
    failed = [step.id for step in (await flow.agraph(limit=8)).steps if step.state is State.FAILURE]
    assert numbers(failed) == ["20"]
