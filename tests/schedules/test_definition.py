"""When a schedule ticks, and what is refused where it is declared."""

import dataclasses
from datetime import UTC, datetime, timedelta, timezone
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bullwork import InvalidArguments, InvalidOption, Unsupported
from bullwork.brokers.contracts import Feature
from bullwork.schedule.timing import Timing


def moment(text):
    return round(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() * 1000)


def ticks(cron, after, count):
    """In UTC. Each is found afresh from the one before, as a worker does."""
    timing, found, tick = Timing.checked(cron, None, "America/New_York"), [], moment(after)
    for _ in range(count):
        tick = next(timing.after(tick))
        found.append(f"{datetime.fromtimestamp(tick / 1000, UTC):%d %H:%M}")
    return found


# In New York, 01:00 to 02:00 comes twice on 7 November 2027 (05:00 to 07:00 UTC), and 02:00 to 03:00 is left
# out on 14 March (at 07:00 UTC).
@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 * * * *", "2027-11-07 04:00", ["07 04:30", "07 05:30", "07 06:30", "07 07:30"]),
        ("30 1 * * *", "2027-11-06 12:00", ["07 05:30", "08 06:30"]),
        ("30 1 * * *", "2027-11-07 06:10", ["08 06:30"]),
        ("30 2 * * *", "2027-03-13 12:00", ["14 07:00", "15 06:30"]),
        ("0,30 2 * * *", "2027-03-13 12:00", ["14 07:00", "15 06:00"]),
        ("30 * * * *", "2027-03-14 06:00", ["14 06:30", "14 07:30"]),
    ],
)
def test_clock_changes(cron, after, expected):
    assert ticks(cron, after, len(expected)) == expected


@settings(max_examples=150)
@given(
    cron=st.sampled_from(["30 1 * * *", "30 2 * * *", "*/20 * * * *", "15 1-3 * * *", "*/30 1 * * *", "0 */2 * * *"]),
    day=st.sampled_from(["2027-11-07", "2027-03-14"]),
    offset=st.integers(3 * 3_600_000, 9 * 3_600_000),
)
def test_the_ticks_do_not_depend_on_when_a_worker_looks(cron, day, offset):
    timing, start = Timing.checked(cron, None, "America/New_York"), moment(day)
    every = list(timing.between(start, start + 3 * 86_400_000))
    look = start + offset
    assert list(islice(timing.after(look), 2)) == [tick for tick in every if tick > look][:2]
    assert timing.latest(start, look) == max((tick for tick in every if tick <= look), default=None)


@pytest.fixture
def app(make_app):
    return make_app("memory://")


@pytest.fixture
def task(app):
    @app.task
    def tidy(days: int) -> None: ...

    return tidy


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "0 24 * * *"}, "bad hour"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "0 0 * * funday"}, "bad day-of-week"),
        ({"cron": "* * *"}, "number of fields"),
        ({"cron": 5}, "cron must be"),
        ({"cron": "@daily", "tz": "Europe/Berln"}, "tz=.*Did you mean 'Europe/Berlin'"),
        ({"cron": "@daily", "tz": "../etc"}, "tz="),
        ({"cron": "@daily", "tz": timezone(timedelta(hours=1))}, "IANA"),
        ({}, "either cron= or every="),
        ({"cron": "@daily", "every": 5}, "either cron= or every="),
        ({"every": 0}, "every must be"),
        ({"every": "5m"}, "every must be"),
        ({"every": 5, "tz": "UTC"}, "tz has no effect"),
        ({"every": 5, "missed": "onse"}, "Did you mean 'once'"),
        ({"every": 5, "max_lateness": -1}, "max_lateness"),
        ({"evry": 5}, "Did you mean 'every'"),
    ],
)
def test_a_bad_option_names_the_schedule_and_the_field(app, task, options, problem):
    with pytest.raises(InvalidOption, match=f"Schedule 'nightly': .*{problem}"):
        app.schedule("nightly", task.s(1), **options)


def test_a_bad_call_or_a_taken_name_is_refused(app, task):
    with pytest.raises(InvalidArguments, match="missing"):
        app.schedule("a", task.s(), every=1)
    with pytest.raises(InvalidOption, match=r"task\.s"):
        app.schedule("a", task, every=1)
    with pytest.raises(InvalidOption, match="one job only"):
        app.schedule("a", task.using(id="fixed").s(1), every=1)
    for fixed in ("eta", "expires"):
        with pytest.raises(InvalidOption, match="one job only"):
            app.schedule("a", task.si(1) | task.using(**{fixed: datetime(2100, 1, 1, tzinfo=UTC)}).si(1), every=1)
    for _ in range(2):
        app.schedule("a", task.s(1), every=1)
    with pytest.raises(InvalidOption, match="already"):
        app.schedule("a", task.s(2), every=1)


def test_the_order_in_which_a_process_writes_a_set_is_not_an_edit(app):
    @app.task
    def tag(numbers: set[int]): ...

    one, other = {0, 8}, set([8, 0])  # noqa: C405
    assert list(one) != list(other)
    for name, build in (("call", tag.si), ("flow", lambda numbers: tag.si(numbers) | tag.si(numbers))):
        app.schedule(name, build(one), every=1)
        app.schedule(name, build(other), every=1)
        with pytest.raises(InvalidOption, match="already another"):
            app.schedule(name, build({0, 9}), every=1)


def test_input_as_people_type_it():
    clean = Timing.checked("0 0 * * *", None, "America/New_York")
    assert Timing.checked(" 0  0\t* * *\r\n", None, " america/new york ") == clean
    assert Timing.checked("@Daily", None, ZoneInfo("America/New_York")) == clean
    assert Timing.checked("@daily", None, None) == Timing.checked("@daily", None, "utc")


async def test_a_worker_without_a_store_refuses_schedules(app, task):
    app.schedule("a", task.s(1), every=1)
    app.backend = dataclasses.replace(
        app.backend,
        features=app.backend.features - {Feature.STORE, Feature.FAIR_KEYS, Feature.ORDER_KEYS},
        jobs=None,
        ledger=None,
        keys=None,
    )
    with pytest.raises(Unsupported, match=r"A schedule.*results="):
        await app.worker().run()


@pytest.mark.parametrize("option", [{"order_key": "hook.url"}, {"limit_key": "hook.url", "max_concurrency": 1}])
def test_a_call_that_lacks_its_key_is_refused_before_it_can_stop_the_other_schedules(app, option):
    @app.task(**option)
    def deliver(hook: dict[str, str]) -> None: ...

    with pytest.raises(InvalidArguments, match=r"Schedule 'ping'.*url"):
        app.schedule("ping", deliver.s({}), every=60)
