"""One run of the benchmarks: takes the libraries in turn, and collects figures and failures."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from benchmarks.catalog import PEERS, Peer
from benchmarks.environments import Environment
from benchmarks.figures import Figures, Measure, Row
from benchmarks.trial import Trial


@dataclass
class Run:
    python: str
    chosen: tuple[str, ...]
    rounds: int
    seconds: float
    backlog: int
    row: Row = field(init=False)
    figures: dict[str, dict[Measure, Figures]] = field(default_factory=dict)
    failures: list[tuple[str, str, str]] = field(default_factory=list)
    environments: dict[str, Environment] = field(default_factory=dict)
    #: Names and versions of the servers that only some rows start.
    software: set[str] = field(default_factory=set)
    _rates: dict[tuple[str, str], float] = field(default_factory=dict)

    def install(self, rows: list[Row]) -> None:
        for name in self.chosen:
            if any(name in row.peers for row in rows):
                with self.reporting("install", name):
                    self.environments[name] = Environment(PEERS[name], self.python)

    def measure(self, row: Row) -> None:
        self.row = row
        if self.peers:
            with self.reporting(row.name, "the row"):
                row.measure(self)

    @property
    def peers(self) -> list[Peer]:
        """Those in the current row. One that has failed in it takes no further turn."""
        failed = {name for row, name, _ in self.failures if row == self.row.name}
        return [PEERS[name] for name in self.row.peers if name in self.environments and name not in failed]

    def interleave(self, measure: Callable[["Run", Peer], dict[Measure, float]]) -> None:
        """Give every library a turn in each round, so that a change in the machine's load touches all."""
        for round_number in range(self.rounds):
            for peer in self.peers[:: -1 if round_number % 2 else 1]:
                with self.reporting(self.row.name, peer.name):
                    for measured, value in measure(self, peer).items():
                        self.record(measured, peer.name, value)

    def record(self, measure: Measure, name: str, value: float) -> None:
        figures = self.figures.setdefault(self.row.name, {}).setdefault(measure, Figures(measure))
        figures.rounds.setdefault(name, []).append(value)

    def trial(self, peer: Peer, **settings) -> Trial:
        return Trial(self.environments[peer.name], **settings)

    def job_count(self, peer: Peer, share: float = 1) -> int:
        """Enough jobs to keep `peer` busy for that share of the time of a trial."""
        rate = self._rates.get((self.row.name, peer.name)) or peer.first_guess[self.row.name]
        return max(200, int(rate * self.seconds * share))

    def note_rate(self, peer: Peer, rate: float) -> None:
        self._rates[self.row.name, peer.name] = rate

    @contextmanager
    def reporting(self, row: str, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append((row, name, f"{type(error).__name__}: {error}"))
            print(f"FAILED: {name} in {row}: {self.failures[-1][2]}", file=sys.stderr)
