"""Knows whether Django's tests are running, and which one."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

_started = 0


def is_testing() -> bool:
    """Between `setup_test_environment()` and its teardown, under any runner.

    Django has no public way to ask. The usual sign, `mail.outbox`, is also there in a real server that uses the locmem
    mail backend, and that server would then lose its jobs.
    """
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


def current_test() -> tuple[int, str] | None:
    """Changes as each test starts, and is None outside tests."""
    if not is_testing():
        return None
    _count_tests()
    # pytest-django involves Django only in tests that use the database. The last word is the test's phase.
    return _started, os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]


@functools.cache
def _count_tests() -> None:
    from django.test import SimpleTestCase

    case: Any = SimpleTestCase
    original = case.run

    @functools.wraps(original)
    def run(*args: Any, **kwargs: Any) -> Any:
        global _started
        _started += 1
        return original(*args, **kwargs)

    case.run = run
