"""Jobs that were stored damaged, or by another program, put before a real worker.

Whatever they hold, the jobs beside them run, each of them leaves the line, and all can still be looked at.
"""

import asyncio
import itertools
import json
import logging
import sqlite3
import threading
import time
from contextlib import closing, suppress

import aio_pika
import psycopg
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from bullwork import JobNotFound, State, current
from bullwork.brokers.rabbitmq import layout
from bullwork.support.bridge import on_io_loop, run_blocking
from tests.chaos.rig import sized
from tests.properties.strategies import any_bytes, as_json, json_values, objects_with, own_options, scalars
from tests.support.waiting import auntil, until

# A worker that a job has stalled would fail every smaller example too, so there is no shrinking.
through_a_worker = settings(
    max_examples=sized(400, 40), phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
pytestmark = [
    pytest.mark.timeout(sized(1800, 180)),
    # It is the worker's thread that uses it, for jitter, while an example is being drawn.
    pytest.mark.filterwarnings("ignore:Do not use the `random` module"),
]


class Trial:
    def __init__(self, app, errors):
        self.app, self._errors = app, errors
        self.ids = (f"id{number}" for number in itertools.count())
        self._ran = set()

        @app.task("works")
        async def works(name: str = ""):
            self._ran.add(name)

        @app.task("fails")
        async def fails(name: str = ""):
            current().log("a line")
            # Only once, since its options may allow retries without end.
            if current().id not in self._ran:
                self._ran.add(current().id)
                raise ValueError(name)

    def check(self, ids=()):
        """Call it once the damaged jobs are in line."""
        app = self.app
        app.send("works", {"name": (last := next(self.ids))})
        until(lambda: last in self._ran or self._errors, 20, interval=0.002)
        until(lambda: self._errors or not app.queue().counts().get(State.STARTED), 20, interval=0.002)
        assert not self._errors, self._errors[0]
        for id in ids:
            with suppress(JobNotFound):
                app.job(id, "default").info()
        app.dead_letters()
        app.delete_dead_letters()
        app.queue().purge()


@pytest.fixture
def trial(make_app, setup):
    class Errors(logging.Handler):
        def emit(self, record):
            if "will keep trying" in record.msg or record.exc_info:
                errors.append(self.format(record))

    errors = []
    trial = Trial(make_app(**setup, visibility_timeout=600), errors)
    worker, ended = trial.app.worker(concurrency=20, max_requeues=0, reserve_timeout=0.05), threading.Event()

    async def work():
        running = asyncio.create_task(worker.run())
        await auntil(lambda: ended.is_set() or running.done(), 3600)
        await worker.stop(timeout=0)
        await running

    thread = threading.Thread(target=asyncio.run, args=[work()], daemon=True)
    logger, handler = logging.getLogger("bullwork"), Errors()
    logger.addHandler(handler)
    logger.propagate = False
    thread.start()
    until(lambda: worker.is_ready)
    yield trial
    assert thread.is_alive()
    ended.set()
    thread.join(30)
    logger.removeHandler(handler)
    logger.propagate = True


def only(*names):
    return pytest.mark.parametrize("setup", names, indirect=True)


def batches(jobs):
    return st.lists(st.tuples(st.sampled_from(["works", "fails"]), jobs), min_size=4, max_size=8)


bull_options = objects_with(
    "attempts", "backoff", "delay", "timeout", "priority", "lifo", "removeOnComplete", "removeOnFail", "repeat",
    "debounce", "stackTraceLimit", "jobId", "foreign",
    values=scalars | objects_with("type", "delay", "count", "age", "every", "cron", "tz", "id", "ttl", values=scalars),
)  # fmt: skip
HASH_FIELDS = [
    "name", "data", "opts", "timestamp", "delay", "priority", "attemptsMade", "stalledCounter", "stacktrace",
    "progress", "returnvalue", "failedReason", "finishedOn", "processedOn", "retriedOn", "attempts", "backoff",
    "backoffDelay", "deid", "bw", "bw:by", "bw:end", "bw:ended", "bw:requeues", "bw:due", "bw:attempts", "bw:until",
    "bw:revoke", "foreign",
]  # fmt: skip
hashes = st.one_of(
    st.dictionaries(st.sampled_from(HASH_FIELDS), any_bytes | as_json(scalars), min_size=1, max_size=4),
    st.fixed_dictionaries({"opts": as_json(bull_options)}),
    st.fixed_dictionaries({"bw": as_json(own_options.map(lambda options: {"v": 1, **options}))}),
    st.sampled_from(["SET", "LPUSH", "SADD"]),
)


@only("redis")
@through_a_worker
@given(jobs=batches(hashes), prefix=st.sampled_from([b"", b"repeat:a:", b"\xff", b"a b\n"]))
def test_any_redis_job_hash(trial, redis_server, jobs, prefix):
    base, ids = f"{trial.app.namespace}:default:".encode(), [prefix + next(trial.ids).encode() for _ in jobs]
    with redis_server.client() as client, client.pipeline() as pipeline:
        for id, (task, damage) in zip(ids, jobs, strict=True):
            if isinstance(damage, str):
                pipeline.execute_command(damage, base + id, "not a hash")
            else:
                sound = {"name": task, "data": "{}", "opts": "{}", "timestamp": int(time.time() * 1000)}
                pipeline.hset(base + id, mapping=sound | damage)
        pipeline.lpush(base + b"wait", *ids).execute()
    trial.check([id.decode("utf-8", "surrogateescape") for id in ids])


COLUMNS = [
    "task", "data", "options", "history", "ending", "progress", "value", "enqueued_at", "eta", "started_at",
    "retries", "redeliveries", "requeues", "revoked", "token", "priority", "fair_key",
]  # fmt: skip
cells = st.one_of(
    any_bytes, st.text(max_size=8), st.integers(-(2**63), 2**63 - 1), st.just(2**63 - 1), st.floats(allow_nan=False)
)
rows = st.dictionaries(st.sampled_from(COLUMNS), cells, min_size=1, max_size=2) | st.fixed_dictionaries(
    {"options": as_json(own_options)}
)


@only("sqlite")
@through_a_worker
@given(jobs=batches(rows), written_as=st.sampled_from(["?", "?", "CAST(? AS TEXT)"]))
def test_any_sqlite_row(trial, setup, jobs, written_as):
    app = trial.app
    ids = [app.send(task, {}, countdown=3600).id for task, _ in jobs]
    with closing(sqlite3.connect(setup["url"].removeprefix("sqlite:///"), timeout=30)) as db, db:
        for id, (_, damage) in zip(ids, jobs, strict=True):
            for column, cell in damage.items():
                db.execute(f"UPDATE bullwork_jobs SET {column} = {written_as} WHERE id = ?", (cell, id))
    run_blocking(app.backend.jobs.run_now("default", ids))
    trial.check(ids)


@only("sqlite")
@pytest.mark.parametrize("fair_key", [None, "a"])
@pytest.mark.parametrize("priority", [b"high", 2**63 - 1])
def test_a_damaged_sqlite_priority(trial, setup, fair_key, priority):
    ids = [trial.app.send("works", {}, countdown=3600, fair_key=key).id for key in (fair_key, None, "b")]
    with closing(sqlite3.connect(setup["url"].removeprefix("sqlite:///"), timeout=30)) as db, db:
        db.execute("UPDATE bullwork_jobs SET priority = ? WHERE id = ?", (priority, ids[0]))
    run_blocking(trial.app.backend.jobs.run_now("default", ids))
    assert [trial.app.job(id, "default").get(30) for id in ids] == [None] * 3


counts = st.integers(-(2**31), 2**31 - 1) | st.just(2**31 - 1)
typed_cells = {
    **dict.fromkeys(["jobs.data", "active.history", "active.progress"], any_bytes),
    **dict.fromkeys(["jobs.enqueued_at", "active.eta", "active.started_at"], st.floats()),
    **dict.fromkeys(["active.retries", "active.redeliveries", "active.requeues"], counts),
    **dict.fromkeys(["jobs.task", "active.wait"], st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=8)),
    "jobs.options": any_bytes | as_json(own_options),
}
typed_rows = st.one_of(st.tuples(st.just(column), cell) for column, cell in typed_cells.items())


@only("postgres")
@through_a_worker
@given(jobs=batches(typed_rows))
def test_any_postgres_row(trial, setup, jobs):
    app = trial.app
    ids = [app.send(task, {}, countdown=3600, id=f"{app.namespace}-{next(trial.ids)}").id for task, _ in jobs]
    with psycopg.connect(setup["url"]) as db:
        for id, (_, (place, cell)) in zip(ids, jobs, strict=True):
            table, column = place.split(".")
            db.execute(f"UPDATE bullwork.{table} SET {column} = %s WHERE substr(key, 17) = %s", (cell, id))
    run_blocking(app.backend.jobs.run_now("default", ids))
    trial.check(ids)


heads = objects_with(
    "v", "id", "task", "enqueued_at", "eta", "retries", "redeliveries", "requeues", "history", "dead", "foreign",
    values=scalars | json_values,
) | st.fixed_dictionaries({"options": own_options})  # fmt: skip


def message_body(id, task, damage):
    if isinstance(damage, bytes):
        return damage
    return json.dumps({"v": 1, "id": id, "task": task, "enqueued_at": time.time()} | damage).encode() + b"\n{}"


@settings(max_examples=300)
@given(damage=any_bytes | heads)
def test_any_rabbitmq_message_is_read_and_can_be_written_again(damage):
    body = message_body("id", "works", damage)
    message = layout.decode("q", body)
    assert message.data in (body, b"{}")
    assert layout.decode("q", layout.encode(message)).data == message.data
    assert layout.decode_dead("q", body).state is State.FAILURE


@only("rabbitmq")
@pytest.mark.parametrize("has_store", [True, False])
@settings(through_a_worker, max_examples=sized(100, 10))
@given(jobs=batches(any_bytes | heads))
def test_any_rabbitmq_message(request, setup, has_store, jobs):
    if not has_store:
        setup.pop("results", None)
    trial = request.getfixturevalue("trial")

    async def publish():
        async with await aio_pika.connect(setup["url"]) as connection:
            exchange = (await connection.channel()).default_exchange
            for task, damage in jobs:
                body = message_body(next(trial.ids), task, damage)
                await exchange.publish(aio_pika.Message(body), layout.Layout(setup["namespace"]).main("default").name)

    run_blocking(on_io_loop(publish()))
    trial.check()
