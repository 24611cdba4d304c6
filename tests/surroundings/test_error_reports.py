"""Each failure is one Sentry event and one failed span, with the real SDKs."""

import json
from contextlib import suppress

import pytest

from bullwork import JobFailed, JobRevoked
from tests.support.processes import ROOT

TASKS = "reported_tasks.py"
ENV = {"PAGE": ROOT / "docs/observability.md", "SENTRY_DSN": None, "SENTRY_SPOTLIGHT": None}

everywhere = pytest.mark.parametrize("executor", ["loop", "thread", "process", "async process"])


def reports(site, executor, how, **options):
    """Sentry's events for one job, and the error of each of its spans."""
    events, spans = site.folder / "events", site.folder / "spans"
    events.write_text("")
    job = site.send(executor, {"how": how}, **options)
    with suppress(JobFailed, JobRevoked):
        job.get(60)
    # The worker has logged an outcome by the time that it has finished a later job.
    site.send("loop", {"how": "well"}).get(30)
    errors = [error for id, error in map(json.loads, spans.read_text().splitlines()) if id == job.id]
    return [json.loads(line) for line in events.read_text().splitlines()], errors


@everywhere
@pytest.mark.parametrize(
    ("how", "error"), [("error", "ValueError"), ("unstorable", "InvalidResult"), ("overrun", "TimeLimitExceeded")]
)
def test_a_failure(site, executor, how, error):
    [(reported, functions)], spans = reports(site, executor, how, time_limit=0.3 if how == "overrun" else 60)
    assert (reported, spans) == (error, [error])
    if how == "error" or (how == "overrun" and "process" not in executor):
        assert {"handler", "async_handler"} & set(functions)


@pytest.mark.parametrize("executor", ["process", "async process"])
def test_a_dead_process(site, executor):
    [(reported, _)], spans = reports(site, executor, "die")
    assert (reported, spans) == ("ProcessDied", ["ProcessDied"])


@pytest.mark.parametrize(("how", "error"), [("die", "ProcessDied"), ("overrun", "TimeLimitExceeded")])
def test_each_lost_attempt_enters_middleware_once_and_is_reported_once(site, how, error):
    events, spans = reports(site, "process", how, retries=1, time_limit=0.3 if how == "overrun" else 60)
    assert [type for type, _ in events] == spans == [error] * 2
    *_, first, second, _ = entries = (site.folder / "entries").read_text().splitlines()
    assert (first, entries.count(first)) == (second, 2)


@everywhere
def test_decisions_log_records_and_invalid_data(site, executor):
    for how, expected in (("retry once", []), ("reject", []), ("retry", ["Retry"]), ("log", ["log"]), (5, ["log"])):
        events, _ = reports(site, executor, how, retries=1)
        assert [type for type, _ in events] == expected, how
