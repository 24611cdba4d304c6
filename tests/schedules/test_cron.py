"""How cron expressions are read: seconds, clock changes, the two kinds of day, and ranges that wrap."""

import errno
from datetime import UTC, datetime, timedelta
from itertools import islice
from unittest import mock
from zoneinfo import ZoneInfo

import pytest

from bullwork import InvalidOption
from bullwork.brokers.redis.bull.cron import next_match
from bullwork.schedule.timing import Timing


def moment(text):
    return round(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() * 1000)


def ticks(cron, after="2027-01-01", count=400, tz=None):
    return list(islice(Timing.checked(cron, None, tz).after(moment(after)), count))


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("0 30 2 * * *", "2027-10-30 12:00", ["2027-10-31 00:30", "2027-11-01 01:30"]),
        ("0 30 2 * * *", "2027-03-27 12:00", ["2027-03-28 01:00", "2027-03-29 00:30"]),
        ("5,15 30 2 * * *", "2027-03-28 01:00:10", ["2027-03-28 01:00:15", "2027-03-29 00:30:05"]),
        ("15 30 * * * *", "2027-10-31 00:40", ["2027-10-31 01:30:15", "2027-10-31 02:30:15"]),
    ],
)
def test_six_fields_across_clock_changes_in_berlin(cron, after, expected):
    assert ticks(cron, after, 2, "Europe/Berlin") == list(map(moment, expected))


CHANGES = [
    ("Europe/Berlin", "2027-03-28"),
    ("Europe/Berlin", "2027-10-31"),
    # By half an hour.
    ("Australia/Lord_Howe", "2023-04-01"),
    ("Australia/Lord_Howe", "2023-09-30"),
    # At midnight.
    ("America/Santiago", "2023-04-02"),
    ("America/Santiago", "2023-09-03"),
    ("America/Havana", "2023-11-05"),
    # At 02:45, by two hours, and by a whole day.
    ("Pacific/Chatham", "2023-09-23"),
    ("Antarctica/Troll", "2023-10-29"),
    ("Pacific/Apia", "2011-12-30"),
]
MINUTES = {"0": [0], "15,45": [15, 45], "*/20": [0, 20, 40]}
HOURS = {"*": range(24), "*/3": range(0, 24, 3), "0": [0], "2": [2], "3": [3], "23-2": [23, 0, 1, 2]}


@pytest.mark.parametrize(("tz", "day"), CHANGES)
def test_every_kind_of_clock_change_against_a_watched_wall_clock(tz, day):
    start, end, minute = moment(day) - 86_400_000, moment(day) + 2 * 86_400_000, timedelta(minutes=1)
    watched = [
        (at, datetime.fromtimestamp(at / 1000, ZoneInfo(tz)).replace(tzinfo=None)) for at in range(start, end, 60_000)
    ]
    assert watched[-1][1] - watched[0][1] != minute * (len(watched) - 1)
    # Each with the wall times that the clock reaches or passes for the first time.
    passed, latest = [], watched[0][1] - minute
    for at, wall in watched:
        passed += [(at, latest + minute * (n + 1)) for n in range((wall - latest) // minute)]
        latest = max(latest, wall)
    for minutes, hours in ((minutes, hours) for minutes in MINUTES for hours in HOURS):
        times = watched if "*" in minutes + hours else passed
        expected = sorted(
            {at + 7000 for at, wall in times if wall.minute in MINUTES[minutes] and wall.hour in HOURS[hours]}
        )
        timing = Timing.checked(f"7 {minutes} {hours} * * *", None, tz)
        assert list(timing.between(start, end)) == expected, timing
        assert [next(timing.after(tick)) for tick in expected[:-1]] == expected[1:], timing
        assert [next(timing.after(tick - 1)) for tick in expected] == expected, timing


def test_an_interval_takes_no_notice_of_clock_changes():
    start = moment("2027-10-30")
    found = list(Timing.checked(None, 3600, None).between(start, start + 48 * 3_600_000))
    assert found == [start + hour * 3_600_000 for hour in range(1, 49)]


@pytest.mark.parametrize(
    ("cron", "days"),
    [
        ("0 0 */2 * mon", [3, 4, 5, 7, 9, 11, 13]),
        ("0 0 0 */2 * mon", [3, 4, 5, 7, 9, 11, 13]),
        ("0 0 4 * */6", [2, 3, 4, 9, 10, 16, 17]),
        ("0 0 */2 * *", [3, 5, 7, 9, 11, 13, 15]),
        ("0 0 */1 * mon", [4, 11, 18, 25, 1, 8, 15]),
        ("0 0 4 * */1", [4] * 7),
        ("0 0 1-31 * mon", [2, 3, 4, 5, 6, 7, 8]),
        ("0 0 L * mon#1", [4, 31, 1, 28, 1, 31, 5]),
    ],
)
def test_if_both_kinds_of_day_are_given_either_one_matches(cron, days):
    """1 January 2027 is a Friday."""
    assert [datetime.fromtimestamp(tick / 1000, UTC).day for tick in ticks(cron, count=7)] == days


@pytest.mark.parametrize(
    ("wrapping", "listed"),
    [
        ("0 0 * * sat-sun", "0 0 * * 0,6"),
        ("0 0 * * Fri-MON", "0 0 * * 0,1,5,6"),
        ("0 0 * * mon-sun", "0 0 * * *"),
        ("0 0 * * fri-tue/2", "0 0 * * 5,0,2"),
        ("0 0 * * 7-2", "0 0 * * 0,1,2"),
        ("0 0 * * 0-7", "0 0 * * *"),
        ("0 23-6 * * *", "0 23,0,1,2,3,4,5,6 * * *"),
        ("0 12,21-6/4 * * *", "0 12,21,1,5 * * *"),
        ("50-10/7 * * * *", "50,57,4 * * * *"),
        ("58-1 * * * * *", "58,59,0,1 * * * * *"),
        ("0 0 30-2 * *", "0 0 30,31,1,2 * *"),
        ("0 0 1 nov-feb *", "0 0 1 11,12,1,2 *"),
        ("0 0 1 10-mar/2 *", "0 0 1 10,12,2 *"),
    ],
)
def test_a_range_may_wrap(wrapping, listed):
    assert ticks(wrapping, count=40) == ticks(listed, count=40)


@pytest.mark.parametrize(
    ("cron", "problem"),
    [
        ("0 24-6 * * *", "bad hour"),
        ("0 23-6/0 * * *", "bad hour"),
        ("0 0 5-0 * *", "bad day-of-month"),
        ("0 0 * dec-0 *", "bad month"),
        ("0 0 * * 8-1", "bad day-of-week"),
        ("0 0 * * sat-fun", "bad day-of-week"),
        ("60 0 0 * * *", "bad second"),
        ("0 0 0 * * * 2030", "number of fields"),
        ("*/90 * * * *", "cannot be above 60, so use every="),
        ("0 */36 * * *", "cannot be above 24"),
        ("0 9 * * mon-sun/14", "cannot be above 7"),
    ],
)
def test_a_bad_field_is_named(cron, problem):
    with pytest.raises(InvalidOption, match=problem):
        Timing.checked(cron, None, None)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("0 9 * * Monday-FRIDAY", "0 9 * * mon-fri"),
        ("0 9 * January,may tuesday#2", "0 9 * jan,may tue#2"),
        ("0 9 * * mon, wed", "0 9 * * mon,wed"),
        ("0 9 1 , 15 * *", "0 9 1,15 * *"),
        ("*/60 */24 * * *", "0 0 * * *"),
    ],
)
def test_an_expression_as_people_type_it(typed, clean):
    assert ticks(typed, count=5) == ticks(clean, count=5)


def test_bull_keeps_its_own_reading():
    assert next_match("0 0 1-31 * mon", "UTC", moment("2027-01-01")) == moment("2027-01-04")
    assert next_match("0 0 5 ? 0-6", "UTC", moment("2027-01-01")) == moment("2027-01-05")
    assert next_match("30 2 * * *", "Europe/Berlin", moment("2027-03-28")) == moment("2027-03-28 01:30")
    assert next_match("*/20 3 * * *", "Australia/Lord_Howe", moment("2023-09-30")) == moment("2023-09-30 16:00")
    for refused in ("0 23-6 * * *", "0 0 * * sat-sun", "@midnight"):
        with pytest.raises(ValueError, match=r"bad|alias"):
            next_match(refused, "UTC", 0)


def test_a_zone_is_not_called_unknown_because_descriptors_ran_out():
    no_descriptors = OSError(errno.EMFILE, "Too many open files")
    with mock.patch("bullwork.brokers.redis.bull.cron.ZoneInfo", side_effect=no_descriptors), pytest.raises(OSError):
        next_match("@daily", "Europe/Berlin", 0)
    with pytest.raises(ValueError, match="no time zone"):
        next_match("@daily", "Europe", 0)
