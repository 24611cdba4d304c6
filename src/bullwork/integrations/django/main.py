"""The project's app, for the command line: `bullwork dashboard bullwork.integrations.django.main:app`."""

import os

import django

from bullwork.integrations.django.backend import get_backend

django.setup()
_project = get_backend(os.environ.get("BULLWORK_DJANGO_BACKEND", "default")).project
_project.discover()
app = _project.app
