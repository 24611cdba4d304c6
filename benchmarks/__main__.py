"""Measure bullwork beside other task queues, on servers of its own."""

import argparse
import sys
import time
from pathlib import Path

from benchmarks import report
from benchmarks.catalog import PEERS
from benchmarks.environments import CACHE, find_python
from benchmarks.options import names, positive
from benchmarks.run import Run
from benchmarks.workloads import ROWS


def _options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", type=names(ROWS), default=tuple(ROWS), metavar="ROWS", help=f"from {', '.join(ROWS)}")
    add("--peers", type=names(PEERS), default=tuple(PEERS), help=f"from {', '.join(PEERS)}")
    add("--without-bullwork", action="store_true", help="bullwork is otherwise measured beside any --peers")
    add("--rounds", type=positive(int), default=3, help="turns for each library (default: 3)")
    add("--seconds", type=positive(float), default=1.5, help="work in one drain (default: 1.5)")
    add("--backlog", type=positive(int), default=100_000, help="the smaller growth size (default: 100000)")
    add("--python", help="the interpreter for every Python library, 3.12 or newer (default: one found)")
    add("--output", type=Path, default=CACHE / "results", metavar="FOLDER", help="for the tables and charts")
    add("--install-only", action="store_true", help="make the environments, and measure nothing")
    return parser.parse_args()


def main() -> int:
    options = _options()
    chosen = {*options.peers, "bullwork"} - ({"bullwork"} if options.without_bullwork else set())
    run = Run(
        python=options.python or find_python(),
        chosen=tuple(name for name in PEERS if name in chosen),
        rounds=options.rounds,
        seconds=options.seconds,
        backlog=options.backlog,
    )
    rows = [ROWS[name] for name in options.only]
    run.install(rows)
    if options.install_only:
        return bool(run.failures)
    try:
        for row in rows:
            began = time.monotonic()
            run.measure(row)
            report.print_row(run, row.name)
            print(f"  [{row.name} took {time.monotonic() - began:.0f} s]", flush=True)
            report.write_files(run, options.output)
    except KeyboardInterrupt:
        run.failures.append((row.name, "the run", "interrupted"))
        report.write_files(run, options.output)
    report.print_summary(run)
    print(f"\nTables, charts and raw figures are in {options.output}")
    return bool(run.failures)


if __name__ == "__main__":
    sys.exit(main())
