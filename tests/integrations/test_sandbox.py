import asyncio
import functools
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from unittest.mock import ANY

import pytest

import bullwork
from bullwork import Backoff, InvalidArguments, InvalidOption, JobFailed, Unsupported, current
from bullwork.testing import Sandbox


@dataclass
class Order:
    id: int
    placed: datetime


@pytest.fixture
def app(make_app, tmp_path):
    return make_app(f"sqlite:///{tmp_path / 'real.db'}")


@pytest.fixture
def bullwork_app(app):
    return app


@pytest.fixture
def sandbox(bullwork_sandbox):
    return bullwork_sandbox


@pytest.fixture
def mail(app):
    @app.task(name="mail", queue="emails")
    def mail(to: str, subject: str = "Hello") -> str:
        return f"{subject}, {to}"

    return mail


def failure_of(assertion, *args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        assertion(*args, **kwargs)
    return str(caught.value)


def test_the_real_store_is_untouched_and_comes_back(app, mail, tmp_path):
    with Sandbox(app) as sandbox:
        mail.delay("a")
        assert [info.value for info in sandbox.drain()] == ["Hello, a"]
    assert list(tmp_path.iterdir()) == []
    real = mail.delay("real")
    with Sandbox(app) as sandbox:
        assert sandbox.enqueued() == sandbox.drain() == []
    for touch in (sandbox.drain, sandbox.clear):
        with pytest.raises(InvalidOption, match="real queues"):
            touch()
    assert real.info().state == "pending"


def test_matching_what_was_enqueued(sandbox, app, mail):
    job = mail.using(countdown=30, priority=2).delay("ann")
    mail.delay(subject="Bye", to="bob")
    app.send("node.resize", {"width": 3})
    found = sandbox.assert_enqueued_once(mail, to="ann", subject="Hello")
    assert (found.job, found.queue, found.countdown, found.priority) == (job, "emails", 30, 2)
    assert sandbox.assert_enqueued("mail", ANY, "Bye").arguments == {"to": "bob", "subject": "Bye"}
    assert sandbox.assert_enqueued("node.resize", width=3).data == {"width": 3}
    sandbox.assert_not_enqueued(mail, "eve")
    assert [each.task for each in sandbox.enqueued()] == ["mail", "mail", "node.resize"]
    sandbox.clear()
    assert sandbox.enqueued() == sandbox.drain() == []


def test_failed_assertions_say_what_was_there(sandbox, app, mail):
    assert failure_of(sandbox.assert_enqueued, mail) == "Expected a job of mail, found 0.\nNothing was enqueued."
    app.send("other")
    mail.using(countdown=5).delay("ann")
    assert failure_of(sandbox.assert_enqueued, mail, "anne").splitlines() == [
        "Expected a job of mail(to='anne'), found 0.",
        "Enqueued:",
        "  mail(to='ann', subject='Hello') on 'emails', due in 5 s",
        "    to is 'ann', not 'anne'",
        "  other() on 'default'",
    ]
    mail.delay("ann")
    assert "exactly one job of mail, found 2" in failure_of(sandbox.assert_enqueued_once, mail)
    assert "no job of mail, found 2" in failure_of(sandbox.assert_not_enqueued, mail)


def test_an_assertion_that_could_never_fail_is_refused(sandbox, mail, make_app):
    with pytest.raises(InvalidArguments, match="Did you mean 'subject'"):
        sandbox.assert_not_enqueued(mail, subjcet="Hello")
    with pytest.raises(InvalidOption, match="another app"):
        sandbox.assert_not_enqueued(make_app("memory://").task(name="t")(lambda: None))
    with pytest.raises(InvalidOption, match="a task or a task's name"):
        sandbox.assert_not_enqueued(mail.function)


def test_duplicates_that_the_broker_drops_are_not_counted(sandbox, mail):
    for _ in range(2):
        mail.using(dedupe_key="k").delay("ann")
        mail.using(id="one").delay("bob")
    assert len(sandbox.enqueued(mail)) == 2


def test_arguments_and_results_go_through_the_codec(sandbox, app):
    @app.task
    async def echo(order: Order) -> Order:
        return order

    order = Order(1, datetime(2030, 1, 1, tzinfo=UTC))
    job = echo.delay(order)
    sandbox.assert_enqueued(echo, order)
    sandbox.drain()
    assert job.get(0) == order and job.get(0) is not order
    app.task(name="nan")(lambda: float("nan")).delay()
    with pytest.raises(bullwork.InvalidResult):
        sandbox.drain()


def test_a_failure_skips_the_backoff_and_raises_the_real_error(sandbox, app, mail):
    raised = []

    @app.task(name="boom", retries=3, backoff=Backoff.fixed(3600))
    def boom() -> None:
        raised.append(KeyError("gone"))
        raise raised[-1]

    job, other = boom.delay(), mail.using(countdown=86_400).delay("ann")
    with pytest.raises(KeyError) as caught:
        sandbox.drain()
    assert len(raised) == 4 and caught.value is raised[-1]
    assert caught.traceback[-1].name == "boom"
    assert caught.value.__notes__ == [f"In job {job.id} of boom, after 3 retries."]
    assert other.get(0) == "Hello, ann"
    app.replay_dead_letters()
    assert [(info.state, info.error.type) for info in sandbox.drain(raise_errors=False)] == [("failure", "KeyError")]


def test_delayed_jobs_run_in_the_order_they_are_due(sandbox, mail):
    for countdown in (3000, 0, 1000, 2000):
        mail.using(countdown=countdown, queue=f"q{countdown}").delay(str(countdown))
    stale = mail.using(countdown=500, expires=datetime.now(UTC) + timedelta(seconds=100)).delay("stale")
    assert [info.data["to"] for info in sandbox.drain()] == ["0", "1000", "2000", "3000"]
    assert stale.info().state == "revoked"


def test_limits_do_not_wait_and_process_tasks_stay_in_the_sandbox(sandbox, app):
    @app.task(rate_limit="1/day", max_concurrency=1, executor="process")
    def pid() -> int:
        return os.getpid()

    options = pid.options
    pid.delay_many([()] * 5)
    assert [info.value for info in sandbox.drain(concurrency=3)] == [os.getpid()] * 5
    assert pid.options is options


@pytest.mark.parametrize("concurrency", [1, 8, 40])
def test_a_backlog_under_keyed_limits_drains_in_order_and_within_max_runs(sandbox, app, concurrency):
    running, seen = set(), []

    @app.task(max_concurrency=1, rate_limit="1/day", limit_key="key")
    async def keyed(key: int, number: int) -> None:
        assert key not in running
        running.add(key)
        await asyncio.sleep(0)
        running.remove(key)
        seen.append((key, number))

    calls = [(key, number) for key in range(3) for number in range(20)]
    keyed.delay_many(calls)
    assert len(sandbox.drain(concurrency=concurrency, max_runs=60)) == 60
    assert sorted(seen, key=lambda call: call[0]) == calls


def test_jobs_on_new_queues_run_under_one_lifespan(make_app):
    entered = []

    @asynccontextmanager
    async def lifespan():
        entered.append(1)
        yield "pool"

    app = make_app("memory://", lifespan=lifespan)

    @app.task
    def hop(left: int) -> str:
        if left:
            hop.using(queue=f"q{left}", countdown=60).delay(left - 1)
        return current().resources

    with Sandbox(app) as sandbox:
        hop.delay(2)
        assert [info.value for info in sandbox.drain()] == ["pool"] * 3
        sandbox.assert_enqueued(hop, 0)
    assert (entered, app.lifespan) == ([1], lifespan)


def test_unknown_tasks_other_queues_and_pauses(sandbox, app, mail):
    mail.using(queue="held", countdown=5).delay("bob")
    app.queue("held").pause()
    app.send("mial")
    mail.delay("ann")
    assert len(sandbox.drain(queues="emails")) == 1
    with pytest.raises(JobFailed, match="Did you mean 'mail'"):
        sandbox.drain()
    assert app.queue("held").counts()["success"] == 0


def test_a_task_that_never_stops_enqueueing_fails_the_test(sandbox, app):
    @app.task(name="poll")
    def poll() -> None:
        poll.using(countdown=60).delay()

    poll.delay()
    assert "after 20 runs, 21 of them of poll" in failure_of(sandbox.drain, max_runs=20)


def test_workflows_run_to_their_end_and_schedules_do_not_fire(sandbox, app):
    @app.task(rate_limit="1/hour")
    def invert(x: float) -> float:
        return 1 / x

    @app.task(queue="sums")
    async def total(values: list[float]) -> float:
        return sum(values)

    app.schedule("tick", invert.s(0.0), every=1)
    parts = [invert.s(2.0), bullwork.chain(invert.s(4.0), invert.using(countdown=600).s())]
    flow = bullwork.chord(parts, total.s()).delay()
    assert len(sandbox.drain()) == 4
    assert flow.get(1) == 4.5
    sandbox.assert_enqueued_once(total, [0.5, 4.0])
    bullwork.chain(invert.s(0.0), invert.s()).delay()
    with pytest.raises(ZeroDivisionError):
        sandbox.drain()


async def test_async_tests_can_use_both_forms(sandbox, app):
    loops = []

    @app.task
    async def note() -> None:
        loops.append(asyncio.get_running_loop())

    await note.adelay()
    await sandbox.adrain()
    await note.adelay()
    sandbox.drain()
    assert [loop is asyncio.get_running_loop() for loop in loops] == [True, False]


def test_what_the_real_set_up_refuses_is_refused(make_app):
    app = make_app("memory://", results=False)
    with Sandbox(app) as sandbox:
        job = app.task(name="t")(lambda: 1).delay()
        assert [info.value for info in sandbox.drain()] == [1]
        with pytest.raises(Unsupported):
            job.get(0)


def test_the_plugin_in_another_project(tmp_path):
    (tmp_path / "tasks.py").write_text(
        "import bullwork\napp = bullwork.App()\n@app.task\ndef add(x: int, y: int) -> int:\n    return x + y\n"
    )
    (tmp_path / "test_it.py").write_text("""
import sys
import pytest

def test_it_costs_nothing_until_used():
    assert "bullwork" not in sys.modules

@pytest.mark.parametrize("round", [1, 2])
def test_each_test_starts_empty(bullwork_sandbox, round):
    from tasks import add
    add.delay(round, 3)
    assert [info.value for info in bullwork_sandbox.drain()] == [round + 3]
""")

    def run(*options):
        command = [sys.executable, "-m", "pytest", "-q", "-W", "error", "-p", "bullwork", *options]
        env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    assert "3 passed" in run("-o", "bullwork_app=tasks:app")
    assert not (tmp_path / "bullwork.db").exists()
    assert "Say which app to test" in run()


def test_a_step_whose_data_fits_no_call_is_still_listed(app, sandbox):
    @app.task
    def word() -> str:
        return "one"

    @app.task
    def double(number: int) -> int: ...

    (word.s() | double.s()).delay()
    sandbox.drain(raise_errors=False)
    step = sandbox.assert_enqueued_once(double)
    assert (step.arguments, step.data) == ({}, {"number": "one"})


def test_a_step_that_fails_before_it_has_a_job_fails_the_drain(app, sandbox):
    @app.task
    def large() -> str:
        return "x" * 9_000_000

    @app.task
    def join(parts: list[str]): ...

    bullwork.chord([large.s(), large.s()], join.s()).delay()
    with pytest.raises(JobFailed, match="16 MiB"):
        sandbox.drain()


def test_the_arguments_of_a_decorated_task_include_its_defaults(make_app):
    def greet(name: str, language: str = "en", **extra: int) -> None:
        pass

    app = make_app("memory://")
    task = app.task(functools.wraps(greet)(lambda *args, **kwargs: greet(*args, **kwargs)))
    with Sandbox(app) as sandbox:
        task.delay("Ann", age=7)
        assert sandbox.assert_enqueued(task, "Ann", language="en").arguments == {
            "name": "Ann",
            "language": "en",
            "age": 7,
        }
