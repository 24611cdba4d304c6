"""One soak of one broker."""

import math
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.soak import durable, faults, ledger
from benchmarks.soak.audit import Findings, audit
from benchmarks.soak.fleet import LEASE, Seat, Site
from bullwork import App, BrokerUnavailable
from bullwork.support.bridge import run_blocking

WORKERS = 4
# How much the spared worker may gain between the second quarter of the run and the last.
MEMORY_SLACK = 10 * 2**20
DESCRIPTOR_SLACK = 6
_DRAIN_PATIENCE = 60.0
# Some jobs are slow, so that a fault finds about this many in progress over all the workers.
_IN_PROGRESS, _SLOW_SECONDS = 30, 0.3


@dataclass(frozen=True)
class Size:
    jobs: int
    seconds: float
    faults: int
    restarts: int
    #: Durable jobs, besides the others.
    durable: int = 0

    def times(self, scale: float) -> "Size":
        """Longer or shorter, with jobs and faults at the same pace."""
        jobs, faults, restarts = (math.ceil(each * scale) for each in (self.jobs, self.faults, self.restarts))
        return Size(jobs, self.seconds * scale, faults, restarts, math.ceil(self.durable * scale))


@dataclass
class Result:
    jobs: int
    seconds: float
    faults: Counter[str]
    findings: Findings
    #: Jobs in the store that are still unfinished, including those whose enqueue raised.
    unfinished: int
    #: Of the worker that is never killed: the second quarter of the run, and the last.
    memory: tuple[float, float]
    descriptors: tuple[float, float]
    crashes: list[str]
    durable: durable.Findings

    @property
    def breaches(self) -> list[str]:
        found = self.findings
        jobs = {"lost": found.lost, "stranded": found.stranded, "with two outcomes": found.two_outcomes}
        jobs |= {f"durable {what}": each for what, each in self.durable.breaches.items()}
        breaches = [f"{len(each)} {what}, such as {sorted(each)[:5]}" for what, each in jobs.items() if each]
        if self.unfinished:
            breaches.append(f"the store still counts {self.unfinished} jobs as unfinished")
        if self.memory[1] - self.memory[0] > MEMORY_SLACK:
            breaches.append("a worker's memory grew")
        if self.descriptors[1] - self.descriptors[0] > DESCRIPTOR_SLACK:
            breaches.append("a worker's connections grew")
        return breaches + self.crashes


def soak(broker: str, size: Size, seed: int, logs: Path | None = None) -> Result:
    dice = random.Random(f"{seed} {broker}")
    with ExitStack() as stack:
        site = Site(broker, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bullwork-soak-"))), stack)
        app = App(**site.settings)
        stack.callback(app.close)
        seats = [_witness(site, app), *(Seat(site) for _ in range(WORKERS - 1))]
        if logs is not None:
            stack.callback(_keep_logs, seats, logs / broker)
        for seat in seats:
            seat.wait_until_ready()
        witness, each = seats[0], -(-size.faults // WORKERS)
        plans = [faults.plan_for_seat(dice, site, each, size.seconds, spared=seat is witness) for seat in seats]
        outages = faults.plan_for_servers(dice, site, size.restarts if site.servers else 0, size.seconds)

        began, samples = time.time(), []
        with ThreadPoolExecutor(WORKERS + 3) as threads:
            hurting = [threads.submit(faults.hurt_seat, site, *pair, began) for pair in zip(seats, plans, strict=True)]
            restarting = threads.submit(faults.hurt_servers, site, outages, began)
            producing = threads.submit(_produce, app, size, began)
            signalling = threads.submit(durable.produce, app, size.durable, began, size.seconds, dice)
            _sample_until_done(witness, samples, [*hurting, restarting, producing, signalling])
        signalling.result()
        inflicted = sum((future.result() for future in hurting), Counter(fault.kind for fault in outages))
        ids, restarts = producing.result(), restarting.result()
        unfinished = _drain(app)
        seconds = time.time() - began

        crashes = _crashes(seats, samples)
        for seat in seats:
            seat.process.signal()
        crashes += [f"a worker exited with {code} at SIGTERM" for seat in seats if (code := seat.process.wait(60))]
        killed = {pid: at for seat in seats for pid, at in seat.killed.items()}
        findings = audit(ledger.read(site.folder), _stored(app, ids), killed, restarts)
        of_durable = durable.audit(ledger.read(site.folder, durable.SUFFIX), durable.stored(app, size.durable))
    _, memory, descriptors = zip(*samples, strict=True)
    return Result(
        len(ids), seconds, inflicted, findings, unfinished, _trend(memory), _trend(descriptors), crashes, of_durable
    )


def _witness(site: Site, app: App) -> Seat:
    """A supervisor loads its client library when it first stands in for its worker, which would pass for a leak."""
    seat = Seat(site)
    app.send("hold_gil", {"seconds": LEASE}).get(180)
    return seat


def _produce(app: App, size: Size, began: float) -> dict[int, str]:
    """Enqueues at an even pace, and returns by number the id of each job whose enqueue returned.

    The numbers of an enqueue that raised are never used again. Those jobs may exist, but then only once.
    """
    ids: dict[int, str] = {}
    batch, number, failing_since = min(max(round(size.jobs / size.seconds / 20), 1), 1000), 0, None
    slow_every = max(round(size.jobs / size.seconds * _SLOW_SECONDS / _IN_PROGRESS), 1)
    while len(ids) < size.jobs:
        time.sleep(max(began + size.seconds * len(ids) / size.jobs - time.time(), 0))
        numbers = range(number, number := number + min(batch, size.jobs - len(ids)))
        options = {"countdown": 0.5} if number // batch % 20 == 0 else {}
        datas = [{"number": each, "seconds": 0 if each % slow_every else _SLOW_SECONDS} for each in numbers]
        is_limited = number // batch % 10 == 5
        if is_limited:
            # Three jobs in a row share a key, and two may run at once.
            datas = [data | {"key": data["number"] // 3 % 100} for data in datas]
        try:
            jobs = app.send_many("limited" if is_limited else "work", datas, **options)
        except BrokerUnavailable:
            failing_since = failing_since or time.time()
            if time.time() > failing_since + 180:
                raise
            time.sleep(0.2)
        else:
            failing_since = None
            ids.update(zip(numbers, (job.id for job in jobs), strict=True))
    return ids


def _sample_until_done(seat: Seat, samples: list[tuple[int, int, int]], futures: list[Future]) -> None:
    while not all(future.done() for future in futures):
        samples.append(seat.vitals())
        time.sleep(0.25)


def _drain(app: App) -> int:
    """Waits for as long as jobs keep finishing, and returns how many never did."""
    fewest, deadline = 2**63, time.time() + _DRAIN_PATIENCE
    while fewest and time.time() < deadline:
        with suppress(BrokerUnavailable):
            left = sum(count for state, count in app.queue().counts().items() if not state.is_final)
            if left < fewest:
                fewest, deadline = left, time.time() + _DRAIN_PATIENCE
        time.sleep(0.2)
    return fewest


def _stored(app: App, ids: dict[int, str]) -> Iterator[tuple[int, str | None, int | None]]:
    numbers = list(ids)
    for start in range(0, len(numbers), 1000):
        some = numbers[start : start + 1000]
        records = run_blocking(app.backend.jobs.get("default", [ids[number] for number in some]))
        for number, record in zip(some, records, strict=True):
            yield number, record and record.state, int(record.value) if record and record.value else None


def _crashes(seats: list[Seat], samples: list[tuple[int, int, int]]) -> list[str]:
    crashes = ["a worker died that was never killed"] if len({pid for pid, _, _ in samples}) > 1 else []
    for seat in seats:
        _, found, rest = seat.output.partition("Traceback (most recent call last)")
        if found:
            crashes.append(f"a worker logged an unexpected error: {found}{rest[:1500]}")
    return crashes


def _trend(values: tuple[int, ...]) -> tuple[float, float]:
    quarter = max(len(values) // 4, 1)
    return statistics.median(values[quarter : 2 * quarter]), statistics.median(values[-quarter:])


def _keep_logs(seats: list[Seat], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, seat in enumerate(seats):
        (folder / f"worker-{index}.log").write_text(seat.output)
