"""The app that is measured. Variables choose its storage, and the interface that its tasks are declared for."""

import functools
import os

from bullwork import App, Backoff, current

INTERFACE = os.environ["BENCH_INTERFACE"]
_storage = {"url": os.environ["BENCH_URL"], "namespace": INTERFACE}
if results := os.environ.get("BENCH_RESULTS_URL"):
    _storage["results"] = results

if INTERFACE == "django":
    import django
    from django.conf import settings

    from bullwork.integrations.django import get_app

    settings.configure(
        INSTALLED_APPS=["bullwork.integrations.django"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
        TASKS={"default": {"BACKEND": "bullwork.integrations.django.Backend", "OPTIONS": _storage}},
    )
    django.setup()
    app = get_app()
else:
    app = App(**_storage)
# Apart, since every worker of an app with a process task starts a pool.
process_app = App(**_storage)


def _styled(function):
    """The function as an `async def`, if that is the interface."""

    @functools.wraps(function)
    async def awaited(*args, **kwargs):
        return function(*args, **kwargs)

    return awaited if INTERFACE == "async" else function


def _echo(x: int) -> int:
    return x


def _fail(x: int) -> int:
    raise ValueError(f"job {x} failed as planned")


def _fail_once(x: int) -> int:
    return x if current().retries else _fail(x)


def _report(x: int) -> None:
    current().progress(50)
    current().log("half way")


def _length(payload: str) -> int:
    return len(payload)


def _total(numbers: list[int]) -> int:
    return sum(numbers)


async def _aplain(x: int) -> int:
    return x


def _one_step(x: int) -> int:
    return _step(x)


async def _aone_step(x: int) -> int:
    return await _step(x)


_step = app.step("step")(_styled(_echo))
plain = app.task("plain")(_aplain if INTERFACE == "async" else _echo)
fails = app.task("fails")(_styled(_fail))
retries = app.task("retries", retries=1, backoff=Backoff.none())(_styled(_fail_once))
reports = app.task("reports")(_styled(_report))
length = app.task("length")(_styled(_length))
total = app.task("total")(_styled(_total))
timed = app.task("timed", time_limit=60)(_styled(_echo))
rated = app.task("rated", rate_limit="100000000/s")(_styled(_echo))
capped = app.task("capped", max_concurrency=1, limit_key="x")(_styled(_echo))
if not _storage["url"].startswith("amqp"):
    fair = app.task("fair", fair_key="x")(_styled(_echo))
ordered = app.task("ordered", order_key="x")(_styled(_echo))
durable = app.task("durable", durable=True)(_aone_step if INTERFACE == "async" else _one_step)
in_process = process_app.task("in_process", executor="process")(_styled(_echo))
