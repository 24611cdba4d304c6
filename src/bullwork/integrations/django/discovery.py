"""Imports the project's tasks when a worker starts, so that no job ever decides what is imported."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from django.apps import AppConfig, apps
from django.conf import settings
from django.urls import get_resolver
from django.utils.module_loading import autodiscover_modules

_IMPORTS_TASKS = re.compile(
    rb"^(?:from|import) (?:django\.tasks|django import .*\btasks|bullwork\.integrations(?:\.| import )django)\b",
    re.MULTILINE,
)
_DECORATES = re.compile(rb"^@[\w.()]*task\b|^(?:from .*| *)\btask as \w", re.MULTILINE)
_NOT_FOR_WORKERS = re.compile(r"tests?|test_.*|.*_tests?|conftest|migrations|node_modules|site-packages|__main__")


def import_tasks() -> None:
    """Imports each app's `tasks` module, any other module of an app that declares a task, and the URLs."""
    autodiscover_modules("tasks")
    if getattr(settings, "ROOT_URLCONF", None):
        get_resolver().url_patterns  # noqa: B018
    for config in apps.get_app_configs():
        if not config.name.startswith(("django.", "bullwork.")):
            for name in _modules_with_tasks(config):
                import_module(name)


def register_django_tasks(alias: str) -> None:
    """Registers every imported Django task, even another backend's, since `using(backend=...)` can send it here."""
    from django.tasks import Task, task_backends

    backend: Any = task_backends[alias]
    namespaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    # isinstance() would evaluate Django's lazy objects.
    for task in [value for names in namespaces for value in list(names.values()) if issubclass(type(value), Task)]:
        backend.registry.register(task)


def _modules_with_tasks(config: AppConfig) -> Iterator[str]:
    for path in sorted(Path(config.path).rglob("*.py")):
        parts = path.relative_to(config.path).with_suffix("").parts
        if all(part.isidentifier() and not _NOT_FOR_WORKERS.fullmatch(part) for part in parts):
            source = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
            if _IMPORTS_TASKS.search(source) and _DECORATES.search(source):
                yield ".".join([config.name, *parts]).removesuffix(".__init__")
