"""Runs jobs while workers are killed, frozen and cut off and servers restart, then checks that none was lost,
stranded or given two outcomes, and that no durable job repeated a finished step or lost a signal.
Exits with 1 on any breach."""

import argparse
import statistics
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.soak.fleet import LEASE
from benchmarks.soak.run import WORKERS, Result, Size, soak

FULL = {
    "sqlite": Size(jobs=100_000, seconds=150, faults=100, restarts=0, durable=2000),
    "postgres": Size(jobs=500_000, seconds=140, faults=100, restarts=6, durable=2000),
    "redis": Size(jobs=1_000_000, seconds=130, faults=100, restarts=3, durable=2000),
    "rabbitmq": Size(jobs=100_000, seconds=140, faults=100, restarts=4, durable=2000),
}
QUICK = {
    "sqlite": Size(jobs=5_000, seconds=8, faults=12, restarts=0, durable=40),
    "postgres": Size(jobs=8_000, seconds=10, faults=12, restarts=3),
    "redis": Size(jobs=20_000, seconds=8, faults=12, restarts=1),
    "rabbitmq": Size(jobs=3_000, seconds=8, faults=12, restarts=2),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("brokers", nargs="*", type=str.lower, metavar="BROKER", help=f"of {', '.join(FULL)}; else all")
    parser.add_argument("--quick", action="store_true", help="about 20 s for each broker, not three minutes")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the time, jobs and faults (default: 1)")
    parser.add_argument(
        "--durable", type=int, metavar="JOBS", help="how many durable jobs (default: 2,000 unless --quick)"
    )
    parser.add_argument("--seed", type=int, default=1, help="decides the faults (default: 1)")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep the workers' output here")
    given = parser.parse_args()
    if unknown := set(given.brokers) - set(FULL):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(FULL)}")
    if not given.scale > 0:
        parser.error("--scale must be more than 0")
    failed = False
    for broker in given.brokers or FULL:
        print(f"{broker}: seed {given.seed}, {WORKERS} workers, {LEASE:g} s leases", flush=True)
        size = (QUICK if given.quick else FULL)[broker].times(given.scale)
        size = size if given.durable is None else replace(size, durable=given.durable)
        result = soak(broker, size, given.seed, given.logs)
        print(report(result), flush=True)
        failed |= bool(result.breaches)
    return int(failed)


def report(result: Result) -> str:
    found, steps = result.findings, result.durable
    kinds = ", ".join(f"{count} {kind}" for kind, count in result.faults.most_common())
    rows = [
        ("jobs", f"{result.jobs:,} in {result.seconds:.0f} s"),
        ("faults", f"{result.faults.total()}: {kinds}"),
        ("lost", len(found.lost)),
        ("stranded", len(found.stranded)),
        ("two outcomes", len(found.two_outcomes)),
        ("re-runs", f"{found.reruns:,}"),
        ("durable jobs", f"{steps.jobs:,}, with {steps.resumes:,} resumes and {steps.reruns:,} interrupted steps"),
        ("durable jobs with a breach", len(set().union(*steps.breaches.values()))),
        ("kill to re-run, servers up", _spread(found.after_kills)),
        ("server back to next outcome", _spread(found.after_restarts)),
        ("worker and supervisor memory", "{:.1f} MiB, then {:.1f}".format(*(size / 2**20 for size in result.memory))),
        ("their sockets and files", "{:.0f}, then {:.0f}".format(*result.descriptors)),
        *(("BREACH", breach) for breach in result.breaches),
    ]
    return "\n".join(f"  {name:<30}{value}" for name, value in rows)


def _spread(seconds: list[float]) -> str:
    return f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s" if seconds else "none"


if __name__ == "__main__":
    sys.exit(main())
