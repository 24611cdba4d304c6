"""One job at a time through an idle worker on Redis, from the enqueue call to the result in hand."""

from statistics import median, quantiles

from benchmarks.catalog import ON_REDIS, PYTHON_PEERS
from benchmarks.figures import Beat, Measure, Row

_LEVEL = (Beat(1, ("ardiq",), "ardiq"), Beat(1, PYTHON_PEERS, "the best Python peer"))
P50 = Measure("Idle worker, enqueue to result, p50", "ms", _LEVEL)
P99 = Measure("Idle worker, enqueue to result, p99", "ms", _LEVEL)


def round_trips(run, peer):
    with run.trial(peer, goal="latency") as trial:
        trial.start_redis()
        trial.start_worker()
        times = trial.start_producer().request("round_trips", seconds=run.seconds * 2 / 3, pause=0.002)
        return {P50: median(times), P99: quantiles(times, n=100, method="inclusive")[-1]}


ROWS = (Row("latency", ON_REDIS, lambda run: run.interleave(round_trips)),)
