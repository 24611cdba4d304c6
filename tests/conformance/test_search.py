"""`find_jobs` on every store. tests/core/test_matching.py has what matches what."""

import pytest

from bullwork import InvalidOption, State
from bullwork.brokers.contracts import MAX_BATCH_BYTES, Feature
from bullwork.model.message import ErrorInfo, FailedAttempt
from bullwork.model.transitions import Delay


async def walk(app, *text, between=None, **options):
    """The ids on all pages. `between` is called with each page but the last."""
    ids, cursor = [], None
    while True:
        page = await app.afind_jobs(*text, cursor=cursor, **options)
        assert len(page) <= options.get("limit", 100)
        ids += [job.id for job in page]
        if (cursor := page.cursor) is None:
            return ids
        if between:
            await between(page)


def names(prefix, count):
    return [f"{prefix}{number:02}" for number in range(count)]


async def test_every_queue_and_state_is_searched(app, bench):
    order = b'{"order_id":1041,"note":"n\\u00e9"}'
    await bench.add("success", "failure", "retry", "started", task="shop.Charge", data=order)
    taker = await bench.taker()
    taken = {message.id: message for message in await taker.claim(4)}
    await taker.succeed(taken["success"])
    await taker.fail(taken["failure"])
    taken["retry"].history, taken["retry"].retries = (FailedAttempt(ErrorInfo("OSError", "no\nroute")),), 1
    await taker.settle(Delay(taken["retry"], State.RETRY, 3600))
    await bench.add("scheduled", "revoked", queue="other", delay=3600, data=order)
    await bench.jobs.revoke("other", "revoked")
    await bench.add("pending", queue="other", data=order)
    await bench.add("near", queue="other", data=b'{"order_id":10410}')

    found = await app.afind_jobs(data={"order_id": 1041})
    assert sorted((job.id, job.state) for job in found) == sorted((state, state) for state in State)
    assert (found.cursor, found.scanned) == (None, 8)
    assert sorted(await walk(app, "NÉ order 1041", limit=2)) == sorted(State)
    for state in State:
        assert await walk(app, data=1041, state=state) == [state]
    assert sorted(await walk(app, task="charge", state=["retry", "success", "pending"])) == ["retry", "success"]
    assert sorted(await walk(app, "1041", queue="other")) == ["pending", "revoked", "scheduled"]
    assert await walk(app, error='valueerror: it "broke": né') == ["failure"]
    assert await walk(app, error="OSError: no route") == ["retry"]
    assert await walk(app, error="Traceback") == []


@pytest.mark.parametrize("state", ["pending", "scheduled", "started", "failure"])
async def test_jobs_that_stay_come_once_while_others_come_and_go(app, bench, state):
    ids = names("j", 24)
    await bench.add(*ids, delay=3600 if state == "scheduled" else None)
    if state in ("started", "failure"):
        taker = await bench.taker()
        taken = {message.id: message for message in await taker.claim(len(ids))}
        if state == "failure":
            await taker.fail(*taken.values())

    async def take_away(page):
        """The job that the cursor was made from goes, with those before it."""
        seen = [job.id for job in page]
        if state == "started":
            await taker.succeed(*[taken[id] for id in seen])
        elif state == "failure":
            await bench.broker.delete("q", seen)
        else:
            await bench.jobs.revoke_many("q", seen)

    assert sorted(await walk(app, state=state, limit=5)) == ids
    assert sorted(await walk(app, state=state, scan_limit=7)) == ids
    pages = []

    async def every_other_page(page):
        pages.append(page)
        if len(pages) % 2 == 0:
            await take_away(page)

    assert sorted(await walk(app, state=state, limit=4, between=every_other_page)) == ids


async def test_workers_that_overtake_a_search_make_it_skip_nothing(app, bench, needs):
    needs(Feature.FAIR_KEYS)
    plain, fair = names("p", 30), names("f", 6)
    await bench.add(*plain)
    first = await app.afind_jobs(state="pending", limit=5)
    taker = await bench.taker()
    # The job at the cursor runs, and goes to the back of the queue.
    taken = await taker.claim(12)
    await taker.settle(Delay(taken[4], State.RETRY, 0))
    await bench.add(*fair, fair_key="a")
    rest, cursor = [], first.cursor
    while cursor:
        page = await app.afind_jobs(state="pending", limit=5, cursor=cursor)
        rest, cursor = rest + [job.id for job in page], page.cursor
    assert [id for id in rest if id != plain[4]] == plain[12:] + fair


async def test_large_jobs_come_a_few_at_a_time(app, bench):
    ids = names("j", 6)
    for id in ids:
        await bench.add(id, data=b'"%s 1041"' % (b"x" * (MAX_BATCH_BYTES // 3)))
    assert len(await app.afind_jobs(state="pending")) < len(ids)
    assert sorted(await walk(app, "1041")) == ids


async def test_a_cursor_that_is_none(app, bench):
    with pytest.raises(InvalidOption, match="is not a cursor"):
        await app.afind_jobs(cursor="page 2")
    with pytest.raises(InvalidOption, match="is not a cursor"):
        await bench.jobs.scan("q", State.PENDING, "page 2", 10)
