"""Test code that enqueues jobs, and the tasks that run them, with no server."""

from bullwork.testing.enqueued import Enqueued
from bullwork.testing.sandbox import Sandbox

__all__ = ["Enqueued", "Sandbox"]
