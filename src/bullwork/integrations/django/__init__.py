"""A backend for `django.tasks`, which needs Django 6."""

from bullwork.integrations.django.backend import Backend, get_app, signature

__all__ = ["Backend", "get_app", "signature"]
