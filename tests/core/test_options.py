"""Mistakes in options, names and URLs are named where they are made."""

import functools
import re
from datetime import UTC, datetime, timedelta

import pytest

import bullwork
from bullwork import App, Backoff, BullworkError, InvalidOption, NoCurrentJob, Reject, Retry, Unsupported, current
from bullwork.model.options import Rate


@pytest.fixture
def app(make_app):
    return make_app(url="memory://")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"retires": 3}, "no option 'retires'. Did you mean 'retries'"),
        ({"retries": -1}, "retries must be a whole number from 0"),
        ({"retries": "3"}, "retries must be a whole number"),
        ({"time_limit": 0}, "time_limit must be above 0"),
        ({"time_limit": float("nan")}, "time_limit must be above 0"),
        ({"time_limit": 1, "soft_time_limit": 2}, "soft_time_limit must be shorter"),
        ({"backoff": 5}, r"Backoff.fixed\(delay\)"),
        ({"retry_on": ValueError()}, "exception class"),
        ({"rate_limit": "10 per fortnight"}, "like '10/s'"),
        ({"rate_limit": "0/s"}, "above 0"),
        ({"limit_key": "customer"}, "needs a limit"),
        ({"limit_key": "costumer", "max_concurrency": 1}, "Did you mean 'customer'"),
        ({"executor": "proces"}, "Did you mean 'process'"),
        ({"executor": "async"}, "`def` in a thread"),
        ({"queue": "dead_letter"}, "reserved for dead letters"),
        ({"name": "x" * 201}, "the limit is 200"),
        ({"raw": True}, "exactly one parameter"),
    ],
)
def test_task_options(app, options, complaint):
    with pytest.raises(InvalidOption, match=complaint):
        app.task(**options)(lambda customer, other: None)
    assert app.tasks == {}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"coutndown": 1}, "Did you mean 'countdown'"),
        ({"eta": datetime(2030, 1, 1)}, "naive datetime.*time zone"),  # noqa: DTZ001
        ({"expires": datetime(2030, 1, 1)}, "naive datetime"),  # noqa: DTZ001
        ({"eta": 5}, "aware datetime"),
        ({"countdown": -1}, "0 or more"),
        ({"countdown": "5"}, "seconds or a timedelta"),
        ({"countdown": 1, "eta": datetime(2030, 1, 1, tzinfo=UTC)}, "countdown or eta, not both"),
        ({"id": "a", "numbered": True}, "id or numbered, not both"),
        ({"priority": 0}, "1 is the most urgent"),
        ({"id": "42"}, "'order-42'"),
        *(({"id": id}, "reserved") for id in ("wait", "id", "meta", "5:lock", "de:x", "bw:retry", "x:failed")),
        ({"id": 'a"b'}, "quotes"),
        ({"id": "a\nb"}, "control characters"),
        ({"queue": ""}, "non-empty"),
        ({"queue": "a@b"}, "reserved characters"),
        ({"dedupe_window": 5}, "needs a dedupe_key"),
    ],
)
def test_call_options(app, options, complaint):
    with pytest.raises(InvalidOption, match=complaint):
        app.task(name="t")(lambda: None).using(**options)
    with pytest.raises(InvalidOption, match=complaint):
        app.send("t", **options)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"concurency": 2}, "Did you mean 'concurrency'"),
        ({"concurrency": 0}, "from 1"),
        ({"queues": []}, "at least one"),
        ({"queues": ["default", "dead_letter"]}, "reserved for dead letters"),
        ({"queues": "graveyard", "dead_letter_queue": "graveyard"}, "dead-letter queue"),
    ],
)
def test_worker_options(app, options, complaint):
    with pytest.raises(InvalidOption, match=complaint):
        app.worker(**options)


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("localhost:6379", "not a broker URL"),
        ("jobs.db", "sqlite:///jobs.db"),
        ("reddis://:hunter2@localhost", "Did you mean 'redis'"),
        ("redis+socket:///run/redis.sock", "Did you mean 'unix'"),
        ("user:hunter2@localhost", "not a broker URL"),
        ("sqlite://jobs.db", "three slashes"),
        ("sqlite:///jobs.db?timeout=5", "takes no parameters"),
        ("sqlite:///:memory:", "memory://"),
        ("redis://:hunter2@localhost:port", "not a usable Redis URL"),
        ("mysql://user:hunter2/@#@localhost?password=hunter2", "unknown scheme"),
        ("amqp://user:hunter2@one:5672//;amqp://user:hunter2@two:5672//", "list of URLs"),
        ("redis://:hunter2@one; redis://:hunter2@two", "list of URLs"),
    ],
)
def test_urls(url, complaint):
    with pytest.raises(InvalidOption, match=complaint) as refusal:
        App(url).backend  # noqa: B018
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "url", ["redis://:hunter2@h", "redis://u:hun@ter2/@h/0", "redis://hunter2@h", "unix:///s?db=1&password=hunter2"]
)
def test_no_password_is_shown(url):
    assert not re.search("hun|ter2", repr(App(url)))


def test_a_misspelt_app_option_or_state_is_named(app):
    with pytest.raises(InvalidOption, match="Did you mean 'namespace'"):
        App("memory://", namspace="x")
    with pytest.raises(InvalidOption, match="Did you mean 'failure'"):
        app.queue().jobs("failed")
    assert app.queue().jobs(" Pending ") == []


def test_a_feature_that_the_set_up_lacks_is_refused_with_the_fix(app):
    with pytest.raises(Unsupported, match="Use Redis"):
        app.send("t", bull={"removeOnComplete": True})


@pytest.mark.parametrize(
    ("text", "starts", "period"),
    [("10/s", 10, 1), ("100/min", 100, 60), ("5 / Hour", 5, 3600), (" 2 per DAY ", 2, 86_400), ("20/10s", 20, 10)],
)
def test_rates_as_people_type_them(text, starts, period):
    assert Rate.parse(text) == Rate(starts, period)


def test_backoff_formulas():
    def waits(backoff):
        return [backoff.before(retry) for retry in (1, 2, 3, 4, 5000)]

    assert waits(Backoff.none()) == [0] * 5
    assert waits(Backoff.fixed(timedelta(seconds=3))) == [3] * 5
    assert waits(Backoff.exponential(1, jitter=False)) == [1, 2, 4, 8, 600]
    assert waits(Backoff.exponential(2, cap=5, jitter=False)) == [2, 4, 5, 5, 5]
    jittered = {Backoff.exponential(1).before(3) for _ in range(50)}
    assert len(jittered) > 1
    assert all(2 <= wait <= 4 for wait in jittered)


def test_the_defaults(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    app = App()
    assert (app.namespace, app.default_queue, app.result_ttl) == ("bull", "default", 86_400)
    assert app.backend.label == f"SQLite {tmp_path / 'bullwork.db'}"
    options = app.task(lambda: None).options
    assert (options.retries, options.retry_on, options.backoff) == (0, (Exception,), Backoff.exponential(1))
    worker = app.worker()
    settings = worker.settings
    assert re.fullmatch(r".+:\d+", worker.id)
    assert (settings.queues, settings.concurrency, settings.dead_letter_queue) == (("default",), 1, "dead_letter")
    assert (settings.reserve_timeout, settings.heartbeat_interval, settings.unknown_task_backoff) == (5, 10, 1)
    assert (settings.max_requeues, settings.max_redeliveries) == (10, 5)
    assert list(tmp_path.iterdir()) == [], "nothing connects until it is used"
    monkeypatch.setenv("BULLWORK_URL", " MEMORY:// \r\n")
    assert App().backend.label == "memory"


@pytest.mark.parametrize(("lease", "interval"), [(12, 4), (0.3, 0.1), (0.03, 0.05)])
def test_leases_are_renewed_every_third_but_not_more_often_than_50_ms(app, lease, interval):
    assert app.worker(visibility_timeout=lease).settings.renewal_interval == pytest.approx(interval)


def test_all_errors_have_one_base():
    exported = [getattr(bullwork, name) for name in bullwork.__all__]
    errors = [each for each in exported if isinstance(each, type) and issubclass(each, BaseException)]
    assert {Retry, Reject, InvalidOption} < set(errors)
    assert all(issubclass(error, BullworkError) for error in errors)
    with pytest.raises(NoCurrentJob, match="inside a handler"):
        current()


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda app: app.send_many("other", {"x": 1, "y": 2}), "not a dict"),
        (lambda app: app.send_many("other", "text"), "not a str"),
        (lambda app: app.job(app.send("other")), "the job's id"),
        (lambda app: app.replay_dead_letters([app.send("other")]), "the job's id"),
        (lambda app: app.send("other", headers={"a": "\ud800"}), "headers cannot be stored"),
        (lambda app: app.worker(queues={"a", "b"}), "most urgent first"),
        (lambda app: App("memory://", routes=[("a", "b")]), "routes must map"),
    ],
)
def test_what_would_quietly_do_something_else_is_refused(app, mistake, complaint):
    with pytest.raises(InvalidOption, match=complaint):
        mistake(app)


def test_a_decorated_bound_method_can_be_a_task(make_app):
    class Service:
        def double(self, n: int) -> int:
            return 2 * n

    method = Service().double
    task = make_app("memory://").task(name="double")(functools.wraps(method)(lambda n: method(n)))
    assert task(2) == 4
