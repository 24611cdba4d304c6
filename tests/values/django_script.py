"""Run by test_django_values.py, with an interpreter that has Django 6. It fails by raising."""

import functools
import sys
from typing import TYPE_CHECKING

import django
from django.conf import settings

settings.configure(
    TASKS={"default": {"BACKEND": "bullwork.integrations.django.Backend", "OPTIONS": {"url": "memory://"}}}
)
django.setup()

from django.db import models  # noqa: E402
from django.tasks import task  # noqa: E402
from django.utils.safestring import mark_safe  # noqa: E402
from django.utils.translation import gettext_lazy  # noqa: E402

from bullwork import InvalidArguments  # noqa: E402
from bullwork.errors import UnknownParameter  # noqa: E402
from bullwork.integrations.django import get_app  # noqa: E402
from bullwork.testing import Sandbox  # noqa: E402

if TYPE_CHECKING:
    from decimal import Context


class Status(models.TextChoices):
    PAID = "paid"


def show(first, second=None, *, third=None):
    return [repr(first), repr(second), repr(third)], mark_safe("<b>")


if sys.version_info >= (3, 14):

    def show(first: Context, second: Context | None = None, *, third: Context | None = None) -> Context:
        return [repr(first), repr(second), repr(third)], mark_safe("<b>")


show = task(show)


def with_session(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("opened", *args, **kwargs)

    return wrapper


@task
@with_session
def log_in(session, user, password):
    return [session, user, password]


def raises(kind, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except kind as error:
        return str(error)
    raise AssertionError(f"{function} did not raise {kind}")


with Sandbox(get_app()) as sandbox:
    result = show.enqueue(mark_safe("<p>"), Status.PAID, third=[gettext_lazy("Later")])
    assert "Did you mean 'third'" in raises(InvalidArguments, show.enqueue, 1, thrid=3)
    assert "missing a required argument: 'first'" in raises(InvalidArguments, show.enqueue)
    assert len(sandbox.enqueued()) == 1
    sandbox.drain()
    result.refresh()
    assert result.return_value == [["'<p>'", "Status.PAID", "['Later']"], "<b>"], result
    result = log_in.enqueue("ann", "hunter2")
    # Secrets are masked by these names.
    assert get_app().job(result.id).info().data["args"] == {"user": "ann", "password": "hunter2"}
    sandbox.drain()
    result.refresh()
    assert result.return_value == ["opened", "ann", "hunter2"], result
decode = get_app().tasks[show.module_path].parameters.decode
raises(UnknownParameter, decode, b'{"args": {"first": 1}, "kwargs": {"added": 1}}')
raises(UnknownParameter, decode, b'{"args": {"first": 1, "second": 2, "added": 3}, "kwargs": {}}')
