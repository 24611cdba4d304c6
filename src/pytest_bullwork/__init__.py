"""bullwork's pytest fixtures.

pytest loads this in every project where bullwork is installed. It stands outside the `bullwork` package so
that it imports none of it until a test asks for a fixture.
"""

from __future__ import annotations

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
    """The app under test: the one that the `bullwork_app` setting names, unless you override this fixture."""
    if not (target := pytestconfig.getini("bullwork_app").strip()):
        pytest.fail(
            'Say which app to test: set bullwork_app = "tasks:app" in pytest\'s configuration, '
            "or define a fixture named bullwork_app that returns it.",
            pytrace=False,
        )
    from bullwork.loading import load_app

    return load_app(target)


@pytest.fixture
def bullwork_sandbox(bullwork_app: App) -> Iterator[Sandbox]:
    """The app on an empty queue in memory: assert what was enqueued, and drain() to run it."""
    from bullwork.testing import Sandbox

    with Sandbox(bullwork_app) as sandbox:
        yield sandbox
