"""The soak's durable jobs: what they do, who signals them, and what their ledger must show.

Each has four steps, a sleep, a child and two signals. The first signal is often early, and the second races timeouts.
"""

import asyncio
import heapq
import random
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from benchmarks.soak import ledger
from bullwork import App, BrokerUnavailable, JobNotFound, Signal, SignalTimeout, chord, current

SUFFIX = "durable"
#: A handler began a run; a step's function began in that run; a step's call returned a value; a `receive` returned
#: one; a child ran, under the id whose checksum this is. The ledger's number is the job's, times PLACES, plus a place.
RESUMED, STEP_BEGAN, STEP_RETURNED, RECEIVED, CHILD_RAN = range(5)
PLACES, STEPS, SIGNALS = 4, 4, 2

note = Signal("note", int)


def declare(app: App, pen: ledger.Pen, new_run: Callable[[], int]) -> None:
    # Each run has an id, which is the value of the steps that it really runs. It cannot be a step's argument.
    runs: dict[str, int] = {}

    @app.step(name="step")
    async def work(place: int) -> int:
        pen.write(STEP_BEGAN, place, run := runs[current().message.token + current().id])
        await asyncio.sleep(0.2 if place % PLACES == 1 else 0)
        return run

    @app.task("child")
    async def child(place: int) -> int:
        pen.write(CHILD_RAN, place, zlib.crc32(current().id.encode()))
        return place

    @app.task("durable", durable=True)
    async def durable(number: int) -> list[int]:
        job, first, values = current(), number * PLACES, []

        async def step() -> None:
            values.append(await work(place := first + len(values)))
            pen.write(STEP_RETURNED, place, values[-1])

        async def receive(place: int, timeout: float | None) -> bool:
            with suppress(SignalTimeout):
                pen.write(RECEIVED, first + place, await job.areceive(note, timeout))
                return True
            return False

        runs[key := job.message.token + job.id] = run = new_run()
        pen.write(RESUMED, first, run)
        try:
            await step()
            await receive(0, None)
            await step()
            await job.asleep(0.3)
            while not await receive(1, 0.4):
                pass
            await step()
            last = child.si(first)
            if (
                await job.acall(chord([child.si(first + 1), child.si(first + 2)], last) if number % 2 else last)
                != first
            ):
                raise ValueError("The child's result is wrong.")
            # Each signal was sent twice, and no third may come of that.
            await receive(2, 0.01)
            await step()
        finally:
            del runs[key]
        return values


def produce(app: App, count: int, began: float, seconds: float, dice: random.Random) -> None:
    """Enqueues at an even pace, and signals. Every call has an id, and is repeated until it is confirmed."""
    plan: list[tuple[float, int, int]] = []
    for number in range(count):
        at = began + seconds * number / count
        first = at + dice.choice([0, dice.uniform(0, 0.5)])
        plan += [(at, number, 0), (first, number, 1), (first + dice.uniform(0, 1.5), number, 2)]
    heapq.heapify(plan)
    while plan:
        at, number, value = heapq.heappop(plan)
        time.sleep(max(at - time.time(), 0))
        if value:
            for _ in range(2):
                _confirm(partial(app.job(id_of(number), "default").signal, note, value, id=value))
        else:
            _confirm(partial(app.send, "durable", {"number": number}, id=id_of(number)))


def id_of(number: int) -> str:
    return f"durable-{number}"


def _confirm(call: Callable[[], object]) -> None:
    deadline = time.time() + 180
    while True:
        try:
            call()
            return
        except BrokerUnavailable:
            if time.time() > deadline:
                raise
            time.sleep(0.2)


def stored(app: App, count: int) -> Iterable[tuple[int, str | None, list[int] | None]]:
    for number in range(count):
        try:
            info = app.job(id_of(number), "default").info()
            yield number, info.state, info.value
        except JobNotFound:
            yield number, None, None


@dataclass
class Findings:
    jobs: int = 0
    #: Job numbers, by what went wrong.
    breaches: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    resumes: int = 0
    #: Steps that a fault interrupted, and that rightly ran again.
    reruns: int = 0


def audit(
    lines: Iterable[tuple[int, int, int, float]], jobs: Iterable[tuple[int, str | None, list[int] | None]]
) -> Findings:
    """A step has finished once its call has returned. No run that begins after that may call its function.

    A run that began earlier may: it is that of a frozen worker, which does not know yet that it has lost the job.
    """
    found, began_at = Findings(), {}
    seen = defaultdict[tuple[int, int], list[tuple[int, float]]](list)
    for kind, place, value, at in lines:
        if kind == RESUMED:
            began_at[value] = at
        else:
            seen[kind, place].append((value, at))

    def values(kind: int, place: int) -> set[int]:
        return {value for value, _ in seen[kind, place]}

    for number, state, result in jobs:
        found.jobs += 1
        places = range(number * PLACES, (number + 1) * PLACES)
        problems = {
            "stranded": state in ("pending", "scheduled", "retry", "started"),
            "lost": state in (None, "failure", "revoked"),
            "with a child that was started twice": any(len(values(CHILD_RAN, place)) > 1 for place in places),
        }
        for place in places[:STEPS]:
            finished_at = min((at for _, at in seen[STEP_RETURNED, place]), default=float("inf"))
            found.reruns += max(len(seen[STEP_BEGAN, place]) - 1, 0)
            if any(began_at[run] > finished_at for run in values(STEP_BEGAN, place)):
                problems["with a finished step run again"] = True
        if state == "success":
            problems["with a step whose value changed"] = any(
                values(STEP_RETURNED, place) != {value} for place, value in zip(places, result, strict=True)
            )
            received = [values(RECEIVED, place) for place in places[: SIGNALS + 1]]
            problems["with a signal lost or received twice"] = received != [{1}, {2}, set()]
        for problem in filter(problems.get, problems):
            found.breaches[problem].add(number)
    found.resumes = len(began_at) - found.jobs
    return found
