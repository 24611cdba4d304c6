"""Sets the ledger beside what the store says."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from benchmarks.soak import ledger


@dataclass
class Findings:
    #: Job numbers. Lost: acknowledged, and then gone, failed, or given a result that no run of it returned.
    lost: set[int] = field(default_factory=set)
    stranded: set[int] = field(default_factory=set)
    two_outcomes: set[int] = field(default_factory=set)
    reruns: int = 0
    #: Seconds from a kill to the next run, for each job that it interrupted, less any time that a server was down.
    after_kills: list[float] = field(default_factory=list)
    #: Seconds from a server's return to the next outcome.
    after_restarts: list[float] = field(default_factory=list)


def audit(
    lines: Iterable[tuple[int, int, int, float]],
    stored: Iterable[tuple[int, str | None, int | None]],
    killed: dict[int, float],
    outages: list[tuple[float, float]],
) -> Findings:
    """`stored` has the number, state and result of each job whose enqueue returned."""
    findings = Findings()
    first: dict[int, tuple[float, int]] = {}
    repeated = defaultdict[int, list[tuple[float, int]]](list)
    recorded: dict[int, int] = {}
    recorded_at = []
    for kind, number, run, at in lines:
        if kind == ledger.RECORDED:
            if number in recorded:
                findings.two_outcomes.add(number)
            recorded[number] = run
            recorded_at.append(at)
        elif kind == ledger.STARTED and number in first:
            repeated[number].append((at, run))
        elif kind == ledger.STARTED:
            first[number] = (at, run)

    for number, state, result in stored:
        runs = [first[number], *repeated.get(number, ())] if number in first else []
        if state in ("pending", "scheduled", "retry", "started"):
            findings.stranded.add(number)
        elif state != "success" or result not in [run for _, run in runs]:
            findings.lost.add(number)
        elif recorded.get(number, result) != result:
            findings.two_outcomes.add(number)

    for number, later in repeated.items():
        findings.reruns += len(later)
        runs = sorted([first[number], *later])
        for (_, run), (again_at, _) in zip(runs, runs[1:]):  # noqa: B905, RUF007
            if again_at > (killed_at := killed.get(ledger.pid_of(run), again_at)):
                down = sum(max(min(back_at, again_at) - max(down_at, killed_at), 0) for down_at, back_at in outages)
                findings.after_kills.append(again_at - killed_at - down)
    recorded_at.sort()
    for _, back_at in outages:
        if (index := bisect(recorded_at, back_at)) < len(recorded_at):
            findings.after_restarts.append(recorded_at[index] - back_at)
    return findings
