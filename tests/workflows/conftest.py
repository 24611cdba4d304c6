import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from bullwork import Reject
from bullwork.workflow import service, timers


@pytest.fixture
def app(make_app, setup):
    return make_app(**setup)


@pytest.fixture(autouse=True)
def brisk_timers(monkeypatch):
    monkeypatch.setattr(service, "LOOK_INTERVAL", 0.1)
    monkeypatch.setattr(timers, "OVERDUE", 0.3)


@pytest.fixture
def define():
    """Gives an app the tasks that these tests share. `runs` counts the calls of each."""

    def define(app):
        runs, broken, gate = Counter(), {"is": True}, asyncio.Event()

        @app.task(name="add")
        async def add(x: int, y: int) -> int:
            runs["add"] += 1
            return x + y

        @app.task(name="total")
        async def total(numbers: list[int]) -> int:
            runs["total"] += 1
            return sum(numbers)

        @app.task(name="echo")
        async def echo(value):
            runs["echo"] += 1
            return value

        @app.task(name="flaky")
        async def flaky(value):
            runs["flaky"] += 1
            if broken["is"]:
                raise ValueError("out of order")
            return value

        @app.task(name="held")
        async def held(value):
            runs["held"] += 1
            await gate.wait()
            return value

        @app.task(name="refuse")
        async def refuse():
            raise Reject

        return SimpleNamespace(runs=runs, broken=broken, gate=gate, **app.tasks)

    return define


@pytest.fixture
def t(app, define):
    return define(app)
