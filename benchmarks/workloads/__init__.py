"""Every row, in the order of a full run."""

from benchmarks.workloads import (
    concurrent,
    drain,
    enqueue,
    footprint,
    growth,
    latency,
    postgres,
    rabbitmq,
    saturated,
    sqlite,
)

_WORKLOADS = (drain, saturated, enqueue, concurrent, latency, sqlite, footprint, rabbitmq, postgres, growth)
_WITH_TARGETS = [row for workload in _WORKLOADS for row in workload.ROWS]

ROWS = {row.name: row for row in (*_WITH_TARGETS, *drain.REPORTED_ROWS)}
