"""The worker. A job passes through `pump` (claim), `dispatch` and `policy` (admit), `limits`, `execute`,
and `pump` again (settle). `leases` and `upkeep` run beside that, on the background loop."""

from bullwork.worker.observers.hooks import HookMessage, HookResult
from bullwork.worker.settings import WorkerKeywords
from bullwork.worker.worker import Worker

__all__ = ["HookMessage", "HookResult", "Worker", "WorkerKeywords"]
