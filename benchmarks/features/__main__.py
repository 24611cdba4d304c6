"""Print what each feature costs as a multiple of a plain job, in Markdown. README.md has the method."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from benchmarks.features.rows import INTERFACES, ROWS
from benchmarks.figures import number
from benchmarks.options import names, positive
from tests.support.processes import ROOT
from tests.support.servers import PostgresServer, RabbitServer, RedisServer

BROKERS = {"redis": "Redis", "sqlite": "SQLite", "postgres": "PostgreSQL", "rabbitmq": "RabbitMQ with a Redis store"}
UNIT = ("plain", "async", 10)
HEADINGS = {"async": "Async", "sync": "Sync", "cli": "Command line", "django": "Django"}


def _start(broker, stack):
    """The variables that name the broker, and its servers."""
    if broker == "sqlite":
        return {"BENCH_URL": f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/features.db"}, []
    store = stack.enter_context(
        PostgresServer(stock=True) if broker == "postgres" else RedisServer("--appendonly", "no")
    )
    if broker != "rabbitmq":
        return {"BENCH_URL": store.url}, [store]
    rabbit = stack.enter_context(RabbitServer(erlang_flags=""))
    return {"BENCH_URL": rabbit.url, "BENCH_RESULTS_URL": store.url}, [rabbit, store]


def _measure(interface, rows, scale, variables, servers):
    """Seconds elapsed and of CPU for each item, by row, interface and multiple of the size."""
    request = json.dumps([rows, scale, [server.pid for server in servers]])
    with tempfile.TemporaryFile("w+") as log:
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.features.cell", request],
            cwd=ROOT,
            env={**os.environ, **variables, "BENCH_INTERFACE": interface},
            stdout=subprocess.PIPE,
            stderr=log,
        )
        if done.returncode:
            log.seek(0)
            sys.exit(f"Measuring through the {interface} interface failed:\n{log.read()[-3000:]}")
    lines = map(json.loads, done.stdout.splitlines())
    return {(name, interface, times): cost for name, times, cost in lines}


def _report(broker, options):
    rows = [name for name in ROWS if name in options.only and (broker != "rabbitmq" or ROWS[name].on_rabbitmq)]
    # A job takes several times as long there, and the whole run should stay short.
    scale = options.scale / 4 if broker == "rabbitmq" else options.scale
    costs, kind = {}, "cpu" if options.cpu else "elapsed"
    with ExitStack() as stack:
        variables, servers = _start(broker, stack)
        for interface in INTERFACES:
            chosen = [name for name in rows if interface in ROWS[name].interfaces and interface in options.interfaces]
            if interface == "async" and "plain" not in chosen:
                chosen.insert(0, "plain")
            if chosen:
                costs |= {
                    key: cost[kind] for key, cost in _measure(interface, chosen, scale, variables, servers).items()
                }
        # One slow reading of the unit would flatter every row, so it is the best of three.
        again = [_measure("async", ["plain"], scale, variables, servers)[UNIT][kind] for _ in range(2)]
    plain = costs[UNIT] = min(costs[UNIT], *again)

    def pair(name, interface):
        return ", ".join(number(costs[key] / plain) for times in (1, 10) if (key := (name, interface, times)) in costs)

    print(f"## {BROKERS[broker]}\n\nA plain job takes {plain * 1e6:.1f} µs{' of CPU' if options.cpu else ''}.\n")
    print(f"| Row | Each of | Size | {' | '.join(HEADINGS[each] for each in options.interfaces)} |")
    print("|---|---|--:|" + "--:|" * len(options.interfaces))
    for name in rows:
        size, pairs = ROWS[name].scaled(scale), [pair(name, each) for each in options.interfaces]
        print(f"| `{name}` | {ROWS[name].title} | {size:,} | {' | '.join(pairs)} |")
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    add = parser.add_argument
    add("--only", type=names(ROWS), default=tuple(ROWS), metavar="ROWS", help=f"from {', '.join(ROWS)}")
    add("--brokers", type=names(BROKERS), default=tuple(BROKERS), help=f"from {', '.join(BROKERS)}")
    add("--interfaces", type=names(INTERFACES), default=INTERFACES, help=f"from {', '.join(INTERFACES)}")
    add("--scale", type=positive(float), default=1.0, help="multiplies every size (default: 1)")
    add("--cpu", action="store_true", help="compare the CPU time of all processes and servers, not the time elapsed")
    options = parser.parse_args()
    print("Each pair is the cost at the size given and at ten times that size, in plain jobs.\n")
    for broker in options.brokers:
        _report(broker, options)


if __name__ == "__main__":
    main()
