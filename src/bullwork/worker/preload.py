"""Imports up front what a worker would otherwise import on first use.

An import opens a file. If a handler has used up the process's descriptors by then, it fails in the middle of settling
or stopping a job.
"""

from __future__ import annotations

import importlib

from bullwork.client.runtime import Runtime
from bullwork.worker.executors.executor import has_process_tasks

_MODULES = (
    "concurrent.futures.thread",  # asyncio looks up hosts in it.
    "cronsim",  # For a stored schedule that the app does not declare.
    "ctypes",  # Interrupts a thread at its time limit.
    "difflib",  # Suggests a name for an unknown task or parameter.
    "encodings.idna",  # Encodes a host name.
    "zoneinfo",  # Restores the zone of a datetime argument.
)


def preload(app: Runtime) -> None:
    for name in _MODULES:
        importlib.import_module(name)
    if has_process_tasks(app):
        importlib.import_module("psutil")  # Finds the programs to kill with a job's process.
