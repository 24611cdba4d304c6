"""The project's app, for the command line: `bullwork dashboard bullwork.integrations.django.main:app`."""

import os

import django

from bullwork.integrations.django.backend import get_app

django.setup()
app = get_app(os.environ.get("BULLWORK_DJANGO_BACKEND", "default"))
