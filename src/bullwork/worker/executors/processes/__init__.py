"""`executor="process"`: handlers that run in processes of their own, where they can be killed."""

from bullwork.worker.executors.processes.pool import ProcessPool

__all__ = ["ProcessPool"]
