"""Every row, in the order of a full run."""

from benchmarks.workloads import drain, enqueue, footprint, growth, latency, rabbitmq, sqlite

ROWS = {
    row.name: row
    for workload in (drain, enqueue, latency, sqlite, footprint, rabbitmq, growth)
    for row in workload.ROWS
}
