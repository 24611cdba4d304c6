"""bullwork's pytest fixtures.

pytest loads this in every project where bullwork is installed. It stands outside the `bullwork` package so
that it imports none of it until a test asks for a fixture.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from bullwork import App
    from bullwork.testing import Sandbox


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("bullwork_app", "The app that the bullwork_sandbox fixture uses, as in tasks:app.")


@pytest.fixture
def bullwork_app(pytestconfig: pytest.Config) -> App:
    """The app under test: the one that the `bullwork_app` setting names, or else a Django project's."""
    if not (target := pytestconfig.getini("bullwork_app").strip() or _django_app()):
        pytest.fail(
            'Say which app to test: set bullwork_app = "tasks:app" in pytest\'s configuration, '
            "or define a fixture named bullwork_app that returns it.",
            pytrace=False,
        )
    from bullwork.loading import load_app

    return load_app(target)


def _django_app() -> str | None:
    apps = getattr(sys.modules.get("django.apps"), "apps", None)
    is_installed = apps is not None and apps.ready and apps.is_installed("bullwork.integrations.django")
    return "bullwork.integrations.django.main:app" if is_installed else None


@pytest.fixture
def bullwork_sandbox(bullwork_app: App) -> Iterator[Sandbox]:
    """The app on an empty queue in memory: assert what was enqueued, and drain() to run it."""
    from bullwork.testing import Sandbox

    with Sandbox(bullwork_app) as sandbox:
        yield sandbox
