"""What a row measures, what bullwork must reach, and the figures it gave."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import TYPE_CHECKING

from benchmarks.catalog import label

if TYPE_CHECKING:
    from benchmarks.run import Run


@dataclass(frozen=True)
class Verdict:
    target: str
    found: str
    met: bool


@dataclass(frozen=True)
class Beat:
    """`subject` must be `factor` times as good as the best of `rivals`."""

    factor: float
    rivals: tuple[str, ...]
    called: str
    subject: str = "bullwork"

    def judge(self, measure: "Measure", medians: dict[str, float]) -> Verdict | None:
        present = [name for name in self.rivals if name in medians]
        if self.subject not in medians or not present:
            return None
        best = (min if measure.lower_is_better else max)(present, key=medians.__getitem__)
        ratio = measure.advantage(medians[self.subject], medians[best])
        target = f"{self.factor:g}x {self.called}"
        return Verdict(target, f"{ratio:.2f}x ({label(best)})", ratio >= self.factor)


@dataclass(frozen=True)
class AtMost:
    limit: float
    subject: str = "bullwork"

    def judge(self, measure: "Measure", medians: dict[str, float]) -> Verdict | None:
        if self.subject not in medians:
            return None
        value = medians[self.subject]
        whose = "" if self.subject == "bullwork" else f" ({self.subject})"
        target = f"{self.limit:g} {measure.unit} or less{whose}"
        return Verdict(target, f"{number(value)} {measure.unit}", value <= self.limit)


@dataclass(frozen=True)
class Measure:
    title: str
    unit: str
    targets: tuple[Beat | AtMost, ...] = ()

    @property
    def lower_is_better(self) -> bool:
        return self.unit != "jobs/s"

    def advantage(self, ours: float, theirs: float) -> float:
        top, bottom = (theirs, ours) if self.lower_is_better else (ours, theirs)
        return top / bottom if bottom else float("inf")


@dataclass(frozen=True)
class Row:
    name: str
    peers: tuple[str, ...]
    measure: "Callable[[Run], None]"


@dataclass
class Figures:
    """Every round's value of one measure, by library (or, in a growth check, by size)."""

    measure: Measure
    rounds: dict[str, list[float]] = field(default_factory=dict)

    @property
    def medians(self) -> dict[str, float]:
        """Best first."""
        pairs = ((name, median(values)) for name, values in self.rounds.items())
        return dict(sorted(pairs, key=lambda pair: pair[1], reverse=not self.measure.lower_is_better))

    @property
    def verdicts(self) -> list[Verdict]:
        judged = (target.judge(self.measure, self.medians) for target in self.measure.targets)
        return [verdict for verdict in judged if verdict]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
