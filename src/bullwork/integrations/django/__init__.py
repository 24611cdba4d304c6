"""bullwork in a Django project: `@task` on Django 5.2 and newer, and a backend for Django 6's `django.tasks`."""

from importlib import import_module
from typing import TYPE_CHECKING

from bullwork.integrations.django.app import get_app
from bullwork.integrations.django.decorators import step, task

if TYPE_CHECKING:
    from bullwork.integrations.django.backend import Backend as Backend
    from bullwork.integrations.django.backend import signature as signature
    from bullwork.integrations.django.dashboard import dashboard_urls as dashboard_urls
else:

    def __getattr__(name: str) -> object:
        """These need Django 6 or the dashboard's extra, so they are imported when they are asked for."""
        if module := {"Backend": "backend", "signature": "backend", "dashboard_urls": "dashboard"}.get(name):
            return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["get_app", "step", "task"]
