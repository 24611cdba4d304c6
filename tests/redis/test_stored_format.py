"""Version 1 of what bullwork stores in Redis, spelt out. Stored jobs outlive the code that wrote them, so a
change here needs a new version. docs/internals/redis.md describes the same."""

import json
import zlib

import pytest

from bullwork import Backoff, JobFailed
from bullwork.brokers.contracts import Report, Subscriber, Write
from bullwork.model.message import ErrorInfo, FailedAttempt, Message, Options, Reason, State
from bullwork.model.transitions import Delay, Finish

NOW = 1_700_000_000


@pytest.fixture
def redis(redis_server):
    with redis_server.client(decode_responses=True, protocol=2) as client:
        yield client


@pytest.fixture
def app(app_at, redis_server):
    return app_at(redis_server.url)


@pytest.fixture
async def consumer(app):
    consumer = app.backend.broker.consumer(Subscriber(("q",), "me", 60))
    yield consumer
    await consumer.close()


@pytest.fixture
def keys(redis, namespace):
    return lambda: {key.removeprefix(f"{namespace}:"): redis.type(key) for key in redis.keys(f"{namespace}:*")}


@pytest.fixture
def job(redis, namespace):
    return lambda id: redis.hgetall(f"{namespace}:q:{id}")


async def test_a_plain_job_from_added_to_completed(app, consumer, redis, namespace, keys, job):
    await app.backend.broker.enqueue([Message("j", "work", "q", b'{"x":1}', NOW)])
    added = {
        "name": "work", "data": '{"x":1}', "opts": "{}", "timestamp": "1700000000000", "delay": "0", "priority": "0",
        "bw": '{"v":1}',
    }  # fmt: skip
    assert job("j") == added
    always = {"@bullwork:queues": "set", "q:id": "string", "q:j": "hash", "q:bw:ttl:producers": "string"}
    assert keys() == always | {"q:wait": "list"}

    [message] = (await consumer.exchange([], 1)).deliveries
    await app.backend.jobs.report([Report(message, b"50", ["a line"])])
    assert keys() == always | {"q:active": "list", "q:j:lock": "string", "q:j:logs": "list"}
    assert redis.get(f"{namespace}:q:j:lock") == "me:0"

    await consumer.exchange([Finish(message, State.SUCCESS, b"[1]")], 0)
    promised = {"q:bw:promises": "hash", "q:bw:promise:86400000": "zset"}
    assert keys() == always | promised | {"q:completed": "zset", "q:j:logs": "list"}
    stored = job("j")
    finished = int(stored["finishedOn"])
    assert redis.zrange(f"{namespace}:q:bw:promise:86400000", 0, -1, withscores=True) == [("me", finished)]
    assert redis.hgetall(f"{namespace}:q:bw:promises") == {"86400000": str(finished - 1)}
    assert int(stored.pop("processedOn")) <= int(stored.pop("finishedOn"))
    assert stored == added | {"bw:by": "me:0", "progress": "50", "returnvalue": "[1]"}


async def test_every_option(app, redis, namespace, keys, job):
    options = Options(
        max_retries=2, backoff=Backoff.exponential(1.5, cap=60), time_limit=3, expires_at=NOW + 9.0, priority=4,
        lifo=True, dedupe_key="key", dedupe_window=5.0, follow_up="flow", headers={"h": "v"},
        native={"removeOnFail": 7},
    )  # fmt: skip
    await app.backend.broker.enqueue([Message("j", "work", "q", b"{}", NOW, options, eta=NOW + 2)])
    stored = job("j")
    assert json.loads(stored.pop("opts")) == {
        "attempts": 3, "backoff": {"type": "exponential", "delay": 1500}, "timeout": 3000, "priority": 4,
        "lifo": True, "delay": 2000, "removeOnFail": 7,
    }  # fmt: skip
    assert json.loads(stored.pop("bw")) == {
        "v": 1, "backoff": {"kind": "exponential", "delay": 1.5, "cap": 60}, "expires_at": NOW + 9,
        "dedupe_key": "key", "dedupe_window": 5, "follow_up": "flow", "headers": {"h": "v"},
    }  # fmt: skip
    assert stored == {
        "name": "work", "data": "{}", "timestamp": "1700000000000", "delay": "2000", "priority": "4", "deid": "key",
        "bw:until": "1700000005000",
    }  # fmt: skip
    assert redis.zscore(f"{namespace}:q:delayed", "j") == 1_700_000_002_000 * 4096
    assert redis.get(f"{namespace}:q:de:key") == "j"
    [record] = await app.backend.jobs.get("q", ["j"])
    assert record.message.options == options


async def test_retries_and_endings(app, consumer, redis, namespace, keys, job):
    ids = ["retry", "dead", "dropped", "running", "revoked"]
    await app.backend.broker.enqueue([Message(id, "work", "q", b"{}", NOW) for id in ids])
    retry, dead, dropped, _ = (await consumer.exchange([], 4)).deliveries
    error = ErrorInfo("KeyError", "'k'", "a trace")
    retry.retries, retry.requeues = 1, 2
    retry.history = dead.history = (FailedAttempt(error, 1.0, 2.0, "host:1"),)
    await consumer.exchange(
        [
            Delay(retry, State.RETRY, error=error, delay=60),
            Finish(dead, State.FAILURE, error=error, reason=Reason.ERROR, dead_letter="dead_letter"),
            Finish(dropped, State.FAILURE, error=error, reason=Reason.INVALID_DATA),
        ],
        0,
    )
    for id in ("running", "revoked"):
        await app.backend.jobs.revoke("q", id)
    await app.backend.broker.jobs.sweep("q", 60)
    await app.backend.ledger.write([Write("group", {"key": b"value"})])

    failed_once = {
        "attemptsMade": "1", "failedReason": "'k'", "stacktrace": '["a trace"]', "bw:by": "-me:0",
        "bw:attempts": f'[[{zlib.crc32(b"a trace")},"KeyError","\'k\'",1.0,2.0,"host:1"]]',
    }  # fmt: skip
    due = redis.zscore(f"{namespace}:q:bw:retry", "retry")
    assert job("retry").items() >= (failed_once | {"bw:requeues": "2", "bw:due": f"{due:.0f}"}).items()
    end = '{"type":"KeyError","reason":"error","dead_letter":"dead_letter","attempted":true}'
    assert job("dead").items() >= (failed_once | {"bw:end": end, "bw:ended": job("dead")["finishedOn"]}).items()
    assert job("revoked")["bw:end"] == '{"type":"JobRevoked","reason":"revoked"}'
    assert [job(id).get("bw:keep") for id in ("revoked", "dropped", "dead")] == ["86400000", "86400000", None]
    assert job("running")["bw:revoke"] == "0"
    for name, members in {"failed": ["dead", "dropped", "revoked"], "bw:dropped": ["dropped"]}.items():
        assert sorted(redis.zrange(f"{namespace}:q:{name}", 0, -1)) == members
    assert {name: kind for name, kind in keys().items() if "bw:" in name or "@" in name} == {
        "q:bw:retry": "zset", "q:bw:dropped": "zset", "q:bw:revoked": "zset", "q:bw:revoking": "set",
        "q:bw:ttl": "string", "q:bw:ttl:producers": "string", "q:bw:promises": "hash", "q:bw:promise:86400000": "zset",
        "@bullwork:queues": "set", "@bullwork:group:ledger": "hash",
    }  # fmt: skip


async def test_a_job_in_a_newer_format_is_kept_and_not_run(app, start_worker, redis, namespace, runs):
    job = await app.asend("work")
    redis.hset(f"{namespace}:default:{job.id}", "bw", '{"v":2}')
    await start_worker(app)
    with pytest.raises(JobFailed, match="format 2"):
        await job.aget(20)
    assert (runs, [dead.id for dead in await app.adead_letters()]) == ([], [job.id])


def test_a_waiting_job_stays_in_the_compact_encoding(app, redis, namespace):
    plain, retried = (app.send("work", {"value": 12345}, retries=retries) for retries in (None, 3))
    assert redis.memory_usage(f"{namespace}:default:{plain.id}") < 300
    assert redis.object("encoding", f"{namespace}:default:{retried.id}") in ("listpack", "ziplist")


def test_a_page_of_large_jobs_is_cut_short(app):
    jobs = app.send_many("large", ["x" * 1_500_000] * 3)
    first = app.queue().jobs("pending")
    rest = app.queue().jobs("pending", cursor=first.cursor)
    assert (len(first), [each.id for each in first + rest]) == (2, [job.id for job in jobs])
