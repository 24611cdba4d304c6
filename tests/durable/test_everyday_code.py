"""Ordinary Python in a durable handler: thread pools, methods, deadlines and renamed tasks."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from bullwork import App, DurableError, JobFailed, Signal, SignalTimeout, current
from bullwork.testing import Sandbox
from tests.support.processes import WorkerProcess

go = Signal("everyday")

POOLED = """
import os
from concurrent.futures import ThreadPoolExecutor
from bullwork import App

app = App(os.environ["TEST_URL"], namespace=os.environ["TEST_NAMESPACE"])

@app.step
def pay(order: int) -> int:
    return order

def pay_all() -> list[int]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(pay, [1]))

app.task(name="in_thread")(pay_all)
app.task(name="in_process", executor="process")(pay_all)
"""


@pytest.fixture
def sandbox(app):
    with Sandbox(app) as sandbox:
        yield sandbox


def test_a_step_in_a_pool_runs_once_with_the_context_and_is_refused_without(app, sandbox):
    paid = []

    @app.step
    def pay(order: int) -> None:
        paid.append(order)

    @app.task(durable=True)
    def pay_all(with_context: bool) -> None:
        with ThreadPoolExecutor() as pool:
            for order in (1, 2):
                ahead = [contextvars.copy_context().run] if with_context else []
                pool.submit(*ahead, pay.using(key=order), order).result()
        current().sleep(60)

    pay_all.delay(True)
    pay_all.delay(False)
    with pytest.raises(DurableError, match="does not know its job"):
        sandbox.drain()
    with ThreadPoolExecutor() as pool:
        pool.submit(pay, 3).result()
    assert paid == [1, 2, 3]


def test_a_workers_processes_refuse_a_step_in_a_thread_with_no_job(make_app, namespace, tmp_path):
    (tmp_path / "pooled.py").write_text(POOLED)
    app = make_app(url := f"sqlite:///{tmp_path}/jobs.db")
    jobs = [app.send(name, {}) for name in ("in_thread", "in_process")]
    with WorkerProcess("pooled:app", cwd=tmp_path, env={"TEST_URL": url, "TEST_NAMESPACE": namespace}):
        for job in jobs:
            with pytest.raises(JobFailed, match="does not know its job"):
                job.get(60)


def test_a_method_can_be_a_step(app, sandbox):
    class Gateway:
        def __init__(self):
            self.calls = []

        @app.step
        def pay(self, cents: int) -> int:
            self.calls.append(cents)
            return cents

        @app.step
        async def refund(self, cents: int) -> int:
            self.calls.append(-cents)
            return -cents

    gateway = Gateway()

    @app.task(durable=True)
    async def order() -> list[int]:
        return [gateway.pay(1), Gateway.pay(gateway, 2), await gateway.refund.using(key="k")(3)]

    job = order.delay()
    sandbox.drain(replay_steps=True)
    assert job.get() == gateway.calls == [1, 2, -3]
    assert gateway.pay(4) == 4


def test_a_wait_until_a_deadline_is_resumed_after_that_has_passed(app, sandbox):
    left = [timedelta(days=1)]

    @app.task(durable=True)
    def remind() -> None:
        current().sleep(left[0])
        for timeout in (left[0], -1, datetime.now(UTC) + timedelta(days=1)):
            with pytest.raises(SignalTimeout):
                current().receive(go, timeout=timeout)

    job = remind.delay()
    sandbox.drain(advance=0)
    left[0] = timedelta(seconds=-1)
    sandbox.drain(advance=timedelta(hours=25))
    assert job.info().waiting_for.kind == "signal"
    sandbox.drain(advance=timedelta(days=1))
    assert job.info().state == "success"


def test_a_durable_handler_sends_each_signal_once(app, sandbox):
    @app.task(durable=True)
    def count() -> int:
        received = 0
        with suppress(SignalTimeout):
            while True:
                current().receive(go, timeout=600)
                received += 1
        return received

    @app.task(durable=True)
    def nudge(target: str) -> None:
        for _ in range(2):
            app.job(target).signal(go)
            current().sleep(60)

    job = count.delay()
    nudge.delay(job.id)
    sandbox.drain(advance=3600)
    assert job.get() == 2


@pytest.mark.parametrize(("error", "retries"), [(ConnectionResetError, 2), (KeyError, 0)])
def test_a_tasks_retry_on_covers_the_error_of_its_step(app, sandbox, error, retries):
    @app.step
    def fetch() -> None:
        raise error

    @app.task(retries=2, retry_on=ConnectionError)
    def sync() -> None:
        fetch()

    job = sync.delay()
    sandbox.drain(raise_errors=False)
    assert (job.info().retries, job.history()[0].attempts) == (retries, retries + 1)


async def test_a_task_that_is_renamed_with_an_alias_is_not_started_again(make_app, tmp_path):
    shipped = []

    def deploy(**naming) -> App:
        app = make_app(f"sqlite:///{tmp_path}/jobs.db")

        @app.task(**naming)
        def ship(parcel: int) -> int:
            shipped.append(parcel)
            return parcel

        @app.task(name="order", durable=True)
        def order() -> list[int]:
            ship.delay(1)
            first = current().call(ship.si(2))
            current().receive(go)
            return [first, current().call(ship.si(3))]

        return app

    old, new = deploy(name="ship"), deploy(name="dispatch", aliases=["ship"])
    job = old.send("order", {})
    while getattr(job.info().waiting_for, "kind", None) != "signal":
        await old.worker(burst=True).run()
    job.signal(go)
    while not job.info().state.is_final:
        await new.worker(burst=True).run()
    assert (job.get(), sorted(shipped)) == ([2, 3], [1, 2, 3])
