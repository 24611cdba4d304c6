"""Keeps one job's changes to its context from reaching another job."""

from __future__ import annotations

import contextvars
import decimal
from operator import attrgetter

_settings = attrgetter("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps")


def own_decimal_context() -> None:
    """Gives this job its own `decimal` settings. Copies of a context share that object, which is changed in place."""
    decimal.setcontext(decimal.getcontext().copy())


class AppContext:
    """The context variables as the app's import and lifespan left them. Each job starts from a copy."""

    def __init__(self) -> None:
        arithmetic = decimal.getcontext()
        self.variables = contextvars.Context()
        for variable, value in contextvars.copy_context().items():
            if value is not arithmetic:
                self.variables.run(variable.set, value)
        #: True if the app has changed the `decimal` settings, and each job must therefore call `own_decimal_context`.
        #: Otherwise `decimal` makes new default settings for any job that needs them.
        self.has_decimal = _settings(arithmetic) != _settings(decimal.DefaultContext)
        if self.has_decimal:
            self.variables.run(decimal.setcontext, arithmetic.copy())
