"""Without a store, durations go by RabbitMQ's clock."""

import time

import pytest

from tests.support.waiting import auntil

true_time = time.time


@pytest.mark.parametrize("skew", [-30, 30])
async def test_a_producer_whose_clock_is_off(make_app, rabbit_server, start_worker, monkeypatch, skew):
    producer, app, ran = make_app(rabbit_server.url), make_app(rabbit_server.url), {}

    @app.task(name="note")
    async def note(what: str):
        ran[what] = true_time()

    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: true_time() + skew)
        await producer.asend("note", {"what": "stale"}, expires=0.001)
        await producer.asend("note", {"what": "fresh"}, expires=20)
        await producer.asend("note", {"what": "far"}, countdown=25)
        due = true_time() + 1.5
        await producer.asend("note", {"what": "near"}, countdown=1.5)
        ahead = producer.backend.broker.clock.estimate() - true_time()
    assert abs(ahead) < 1
    await auntil(lambda: true_time() > due - 0.5)
    await start_worker(app)
    await auntil(lambda: "near" in ran, 20)
    assert ran.keys() == {"fresh", "near"}
    assert ran["near"] >= due + ahead - 0.01


async def test_a_clock_that_agrees_with_rabbitmqs_is_left_alone(make_app, rabbit_server):
    before = time.time()
    clock = make_app(rabbit_server.url).backend.broker.clock
    assert before <= await clock.now() <= time.time()
