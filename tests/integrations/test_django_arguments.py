"""Django's own objects as the arguments of a task."""

import subprocess
import sys

PASSES_A_ROW = """
import django, django.conf
django.conf.settings.configure(INSTALLED_APPS=["django.contrib.contenttypes"])
django.setup()
from django.contrib.contenttypes.models import ContentType
from bullwork import App, InvalidArguments

def plain(row): ...
def annotated(row: ContentType): ...
for function in plain, annotated:
    try:
        App("memory://").task(function).delay(ContentType(pk=1))
    except InvalidArguments as error:
        print(error)
"""


def test_a_django_row_is_told_to_be_its_primary_key():
    assert subprocess.check_output([sys.executable, "-c", PASSES_A_ROW], text=True).count("Pass the primary key") == 2
