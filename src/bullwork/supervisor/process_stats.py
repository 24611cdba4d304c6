"""What the operating system knows about a worker process. psutil is imported only when first needed."""

from __future__ import annotations

import time
from contextlib import suppress

# This repeats `PROGRAM` of the pool's protocol, because importing that would load the whole pool.
_POOL_PROGRAM = "bullwork.worker.executors.processes.host"
# The share of a core above which a process is busy. A stuck one still uses a little to renew its leases.
_BUSY_SHARE = 0.1
_SAMPLE_TIME = 1.0


def is_stopped(pid: int) -> bool:
    """Whether the process is stopped, by SIGSTOP or a debugger, or has ended."""
    import psutil

    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return True


def memory(pid: int) -> int:
    """The resident size in bytes of the process, or of the largest in its process pool."""
    import psutil

    sizes = [0]
    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        sizes.append(worker.memory_info().rss)
        for child in worker.children():
            with suppress(psutil.Error):
                if _POOL_PROGRAM in child.cmdline():
                    sizes.append(child.memory_info().rss)
    return max(sizes)


class Activity:
    """Tells a process that is computing from one that is stuck."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cpu_time = 0.0
        self._sampled_at = self._busy_at = time.monotonic()

    def last_busy(self) -> float:
        import psutil

        now = time.monotonic()
        if now >= self._sampled_at + _SAMPLE_TIME:
            with suppress(psutil.Error):
                times = psutil.Process(self._pid).cpu_times()
                if times.user + times.system - self._cpu_time > _BUSY_SHARE * (now - self._sampled_at):
                    self._busy_at = now
                self._cpu_time, self._sampled_at = times.user + times.system, now
        return self._busy_at
