"""Knows whether Django's tests are running, and which one. Django has no public way to ask either."""

from __future__ import annotations

import functools
import sys
from typing import Any

_started = 1


def is_testing() -> bool:
    """Between `setup_test_environment()` and its teardown, under any runner.

    The usual sign, `mail.outbox`, is also there in a real server that uses the locmem mail backend.
    """
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


def test_number() -> int:
    """Changes as each test starts, and is 0 outside tests."""
    if not is_testing():
        return 0
    _count_tests()
    return _started


@functools.cache
def _count_tests() -> None:
    """Every runner, pytest-django too, calls this method before a test. It is where Django empties the mail outbox."""
    from django.test import SimpleTestCase

    case: Any = SimpleTestCase
    original = case._pre_setup.__func__

    def pre_setup(cls: type) -> None:
        global _started
        _started += 1
        original(cls)

    case._pre_setup = classmethod(pre_setup)
