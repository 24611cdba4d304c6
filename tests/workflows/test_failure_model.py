"""Random workflows with failing steps end as a plain evaluation of them says, wherever a follow-up is cut short."""

import asyncio
import itertools
import random
from collections import Counter

import pytest

from bullwork import Failure, JobFailed, State, chain, group
from bullwork.workflow import timers
from bullwork.workflow.progress import follow_up
from tests.workflows.test_crashes import dying, stalled  # noqa: F401

FAILED = "failed"


class Shapes:
    """Builds a part, and works out what it gives, which steps run, and which handlers."""

    def __init__(self, app, seed):
        self.dice, self.numbers = random.Random(seed), itertools.count()
        self.ran, self.expected = Counter(), Counter()

        @app.task(name="step")
        async def step(number: int, fails: bool) -> int:
            self.ran["step", number] += 1
            return 1 // 0 if fails else number

        @app.task(name="handler")
        async def handler(failure: Failure, number: int) -> None:
            self.ran["handler", number] += 1

        self.step, self.handler = step, handler

    def part(self, depth, is_reached=True):
        number, dice = next(self.numbers), self.dice
        kind = dice.choice(["step", "chain", "group", "allowing"]) if 0 < depth < 3 else "step" if depth else "chain"
        if kind == "step":
            fails = dice.random() < 0.25
            part, result = self.step.si(number, fails), FAILED if fails else number
            self.expected["step", number] += is_reached
        elif kind == "chain":
            parts, result = [], None
            for _ in range(dice.randint(1, 3)):
                member, given = self.part(depth + 1, is_reached and result != FAILED)
                parts, result = [*parts, member], FAILED if result == FAILED else given
            part = chain(parts)
        else:
            parts, results = zip(*(self.part(depth + 1, is_reached) for _ in range(dice.randint(1, 3))), strict=True)
            part = group(parts, allow_failures=kind == "allowing")
            result = FAILED if kind == "group" and FAILED in results else list(results)
        if dice.random() < 0.4:
            part = part.on_error(self.handler.s(number))
            self.expected["handler", number] += is_reached and result == FAILED
        return part, result


def plain(result):
    return list(map(plain, result)) if isinstance(result, list) else FAILED if isinstance(result, Failure) else result


@pytest.mark.usefixtures("stalled")
async def test_random_workflows(make_app, monkeypatch, start_worker):
    monkeypatch.setattr(timers, "OVERDUE", 3600)
    app = make_app("memory://")
    shapes = Shapes(app, seed=1)
    cases = [shapes.part(0) for _ in range(25)]
    workflows = [await part.adelay() for part, _ in cases]
    await start_worker(app, concurrency=8)

    while True:
        await asyncio.sleep(0.001)
        is_idle = not any(count for state, count in app.queue().counts().items() if not state.is_final)
        if not (records := await app.backend.jobs.follow_ups("default", 0, 5)) and is_idle:
            break
        for after in itertools.count():
            with dying(app, after) as died:
                await follow_up(app, records)
            if not died:
                break

    assert shapes.ran == +shapes.expected
    for workflow, (_, expected) in zip(workflows, cases, strict=True):
        info = await workflow.ainfo()
        assert info.state is (State.FAILURE if expected == FAILED else State.SUCCESS)
        assert info.done + info.failed + info.skipped == info.total
        try:
            assert plain(await workflow.aget(0)) == expected
        except JobFailed:
            assert expected == FAILED
