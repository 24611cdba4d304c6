"""Operating a running system. The command line and the dashboard share this."""

from bullwork.admin.operations import Admin, Backlog
from bullwork.brokers.contracts import KeyBacklog, QueueStatus

__all__ = ["Admin", "Backlog", "KeyBacklog", "QueueStatus"]
