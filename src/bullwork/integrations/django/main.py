"""The project's app, for the command line: `bullwork dashboard bullwork.integrations.django.main:app`."""

import os

import django
from django.apps import apps

from bullwork.integrations.django.app import get_app

if not apps.ready:
    django.setup()
app = get_app(os.environ.get("BULLWORK_DJANGO_BACKEND", "default"))
app.import_tasks()
