"""A run's figures for the terminal, and as Markdown, SVG and JSON files."""

import json
import os
import platform
import re
import subprocess
from dataclasses import asdict
from pathlib import Path

import psutil

from benchmarks.catalog import PEERS, label
from benchmarks.chart import svg
from benchmarks.figures import Figures, number
from benchmarks.run import Run
from tests.support.servers import RedisServer

BAR = 36


def print_row(run: Run, name: str) -> None:
    for figures in run.figures.get(name, {}).values():
        medians = figures.medians
        print(f"\n{figures.measure.title} ({figures.measure.unit})")
        for entrant, value in medians.items():
            bar = "█" * round(BAR * value / (max(medians.values()) or 1)) or "▏"
            notes = f"{_spread(figures, entrant):<19} {_advantage(figures, entrant)}"
            print(f"  {label(entrant):<20} {bar:<{BAR}} {number(value):>8}  {notes}".rstrip())
        for verdict in figures.verdicts:
            print(f"  {'met' if verdict.met else 'MISSED':<6} {verdict.target}: {verdict.found}")


def print_summary(run: Run) -> None:
    print("\nTargets")
    for figures in _all(run):
        for verdict in figures.verdicts:
            status = "met" if verdict.met else "MISSED"
            print(f"  {status:<6} {figures.measure.title}: {verdict.found}, against {verdict.target}")
    for row, name, error in run.failures:
        print(f"  FAILED {name} in {row}: {error.splitlines()[0]}")


def write_files(run: Run, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    setup = _setup(run)
    raw = {
        "setup": setup,
        "versions": {name: environment.versions for name, environment in run.environments.items()},
        "rows": {row: [_raw(each) for each in measures.values()] for row, measures in run.figures.items()},
        "failures": run.failures,
    }
    (folder / "results.json").write_text(json.dumps(raw, indent=1), encoding="utf-8")
    (folder / "results.md").write_text(_markdown(run, setup), encoding="utf-8")
    charts = [figures for figures in _all(run) if len(figures.rounds) > 1]
    (folder / "all.svg").write_text(svg(charts), encoding="utf-8")
    if "drain" in run.figures:
        (folder / "drain.svg").write_text(svg([*run.figures["drain"].values()][:1]), encoding="utf-8")


def _all(run):
    return [figures for measures in run.figures.values() for figures in measures.values()]


def _raw(figures: Figures):
    about = {"title": figures.measure.title, "unit": figures.measure.unit}
    return {**about, "rounds": figures.rounds, "targets": [asdict(each) for each in figures.verdicts]}


def _spread(figures, name):
    values = figures.rounds[name]
    return f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else ""


def _advantage(figures, name):
    medians = figures.medians
    if "bullwork" not in medians or name not in PEERS or name == "bullwork":
        return ""
    return f"{figures.measure.advantage(medians['bullwork'], medians[name]):.2f}x"


def _setup(run):
    redis = subprocess.check_output([RedisServer().binary, "--version"], text=True)
    runtimes = {environment.versions["runtime"] for environment in run.environments.values()}
    libraries = (
        f"{environment.peer.label} {environment.versions[name.removesuffix('-py')]}"
        for name, environment in run.environments.items()
    )
    memory = psutil.virtual_memory().total / 2**30
    return {
        "Machine": f"{os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()} on {platform.machine()}",
        "Software": ", ".join(
            [*sorted(runtimes, reverse=True), "Redis " + re.search(r"v=(\S+)", redis)[1], *sorted(run.software)]
        ),
        "Libraries": ", ".join(libraries),
        "Options": f"`--rounds {run.rounds} --seconds {run.seconds:g} --backlog {run.backlog}`",
    }


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _markdown(run, setup):
    targets = [
        [figures.measure.title, verdict.target, verdict.found, "yes" if verdict.met else "no"]
        for figures in _all(run)
        for verdict in figures.verdicts
    ]
    parts = [
        "\n".join(f"- {name}: {value}" for name, value in setup.items()),
        "## Targets",
        _table(["Measure", "Target", "Measured", "Met"], targets),
        "## Figures",
        "Each is the median of the rounds. A ratio above 1 means that bullwork is ahead.",
    ]
    for figures in _all(run):
        rows = [
            [label(name), number(value), _spread(figures, name), _advantage(figures, name)]
            for name, value in figures.medians.items()
        ]
        header = ["", figures.measure.unit, "Range", "bullwork's ratio"]
        used = [column for column in range(len(header)) if any(row[column] for row in rows)]
        header, *rows = ([cells[column] for column in used] for cells in (header, *rows))
        parts += [f"### {figures.measure.title}", _table(header, rows)]
    if run.failures:
        parts += [
            "## Not measured",
            "\n".join(f"- {name} failed in `{row}`" for row, name, _ in run.failures),
        ]
    return "\n\n".join(parts) + "\n"
